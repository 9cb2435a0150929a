"""Finds the transforms of a dataset, and puts a watcher around them."""
from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, NamedTuple

# Called as around(name, path, call, *args, **kwargs), and returns the result of `call`.
Around = Callable[..., Any]


def nested_datasets(dataset: Any) -> Iterator[Any]:
    yield dataset
    fields = getattr(dataset, '__dict__', {})
    inner = fields.get('datasets')
    for child in (fields.get('dataset'), fields.get('_dataset'),
                  *(inner if isinstance(inner, (list, tuple)) else ())):
        if child is not None:
            yield from nested_datasets(child)


class _Slot(NamedTuple):
    path: str  # as in pipeline[2][0]
    transform: Any
    put: Callable[[Any], None]


def _slots_in(value: Any, path: str, put: Callable[[Any], None]) -> Iterator[_Slot]:
    if isinstance(value, (list, tuple)):
        items = value if isinstance(value, list) else list(value)

        def put_item(index: int, item: Any) -> None:
            items[index] = item
            if items is not value:
                put(tuple(items))

        for index, item in enumerate(items):
            yield from _slots_in(item, f'{path}[{index}]', functools.partial(put_item, index))
    elif value is not None:
        yield _Slot(path, value, put)
        yield from _slots_in(getattr(value, 'transforms', None), path,
                             functools.partial(setattr, value, 'transforms'))


def _slots(dataset: Any) -> Iterator[_Slot]:
    for part in nested_datasets(dataset):
        yield from _slots_in(getattr(part, '__dict__', {}).get('pipeline'), 'pipeline',
                             functools.partial(setattr, part, 'pipeline'))


def transforms(dataset: Any) -> Iterator[Any]:
    return (slot.transform for slot in _slots(dataset))


class _Watched:
    """Passes for its transform, because hooks look for transforms by class and edit them."""

    def __init__(self, transform: Callable[..., Any], path: str, around: Around) -> None:
        vars(self)['_watched'] = transform, path, around

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._watched[0].__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watched[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._watched[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._watched[0], name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), self._watched

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        transform, path, around = self._watched
        name = getattr(transform, '__name__', transform.__class__.__name__)
        return around(name, path, transform, *args, **kwargs)


class _WatchedWrapper(_Watched):
    """mmcv finds the transforms inside another by iterating over it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self._watched[0])


def _is_watched(transform: Any, around: Around) -> bool:
    return issubclass(type(transform), _Watched) and transform._watched[2] == around


def watch(dataset: Any, around: Around) -> None:
    """Watches in this process, and in workers started later. A second call is harmless."""
    for path, transform, put in _slots(dataset):
        if (callable(transform) and transform.__class__.__name__ != 'Compose'
                and not _is_watched(transform, around)):
            kind = _WatchedWrapper if hasattr(type(transform), '__iter__') else _Watched
            put(kind(transform, path, around))


def unwatch(dataset: Any, around: Around) -> None:
    for _, transform, put in _slots(dataset):
        if _is_watched(transform, around):
            put(transform._watched[0])

"""Finds pretrained weights of which next to nothing has reached the model.

The file is read again, and its values are looked for in the model. So it does not matter which
code has loaded it, or how that code renames keys.
"""
from __future__ import annotations

import os
from collections import Counter, defaultdict
from typing import Any, Iterator, Mapping, NamedTuple

import torch

from ..base.contents import has_values
from ..checkpoints.weights import unwrapped_modules
from .check import Check, sample_of
from .recipe import Recipe

_NEXT_TO_NOTHING = 0.05  # of the tensors in the file or in the module, whichever has fewer
_MOST_VOTERS = 200


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    values: bytes | None  # None for a constant, which any two models may have in common


class _Request(NamedTuple):
    file: str
    prefix: str = ''
    path: str = ''  # of the module that asks
    setting: str = 'load_from'


def _summarise(weights: Mapping[Any, Any]) -> dict[str, _Tensor]:
    summary = {}
    for key, tensor in weights.items():
        if (isinstance(tensor, torch.Tensor) and has_values(tensor) and tensor.is_floating_point()
                and not tensor.is_sparse):
            # Rounded, because either side may be in half precision.
            values = sample_of(tensor, 16).cpu().float().half().numpy()
            summary[str(key)] = _Tensor(tuple(tensor.shape),
                                        values.tobytes() if len(set(values)) > 1 else None)
    return summary


def _values(tensors: Mapping[str, _Tensor]) -> set[Any]:
    return {tensor.values for tensor in tensors.values()} - {None}


def _is_trained(module: torch.nn.Module) -> bool | None:
    """Normalisation layers start from a constant. Returns None if the module has none."""
    scales = [layer.weight for layer in module.modules() if 'Norm' in type(layer).__name__
              and isinstance(getattr(layer, 'weight', None), torch.Tensor)]
    return bool(_values(_summarise(dict(enumerate(scales))))) if scales else None


def _best_renaming(saved: Mapping[str, _Tensor], own: Mapping[str, _Tensor]
                   ) -> tuple[str, str] | None:
    """Returns the prefix in the file and the prefix in the model under which most keys fit."""
    alike = defaultdict(list)
    for key, tensor in own.items():
        alike[tensor.shape, key.rpartition('.')[2]].append(key.split('.')[::-1])
    votes: Counter[tuple[str, ...]] = Counter()
    voters = list(saved.items())[::len(saved) // _MOST_VOTERS + 1]
    for key, tensor in voters:
        parts = key.split('.')[::-1]
        for other in alike[tensor.shape, parts[0]]:
            common = len(os.path.commonprefix([parts, other]))
            votes[tuple(''.join(f'{part}.' for part in each[common:][::-1])
                        for each in (parts, other))] += 1
    (old, new), count = votes.most_common(1)[0] if votes else (('', ''), 0)
    return (old, new) if count > max(1, _NEXT_TO_NOTHING * len(voters)) else None


class Pretrained(Check):
    name = 'pretrained'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._modules = unwrapped_modules(self.run.model)
        self.found = {} if self.run.resumed else dict(self._faults())

    @property
    def is_sure(self) -> bool:
        """A resumed run keeps the weights that it began with, whatever the config now says."""
        return not self.run.resumed

    def _requests(self) -> Iterator[_Request]:
        for path, module in self._modules.items():
            given = vars(module).get('init_cfg')
            entries = [each for each in (given if isinstance(given, (list, tuple)) else [given])
                       if isinstance(each, Mapping) and 'Pretrained' in str(each.get('type'))
                       and each.get('checkpoint')]
            for each in entries:
                yield _Request(str(each['checkpoint']), each.get('prefix') or '', path, 'init_cfg')
            if not entries and isinstance(vars(module).get('pretrained'), (str, os.PathLike)):
                yield _Request(str(module.pretrained), '', path, 'pretrained')
        if self.run.load_from:
            yield _Request(self.run.load_from)

    def _read(self, name: str) -> dict[str, dict[str, _Tensor]]:
        """Returns each dict of tensors in the file, by its key. The top level has the key ''."""
        path = self.run.shared(Recipe).local_file(name)
        try:
            saved = self.run.read_checkpoint(str(path), verify=False) if path else {}
        except Exception as error:
            self.run.say(f'SanityCheckHook cannot tell whether {name} was loaded: {error}')
            return {}
        sections = {str(key): _summarise(value) for key, value in [('', saved), *saved.items()]
                    if isinstance(value, Mapping)}
        return {key: section for key, section in sections.items() if _values(section)}

    def _faults(self) -> Iterator[tuple[str, str]]:
        requests = list(self._requests())
        files = {name: self._read(name) for name in {request.file for request in requests}}
        initial = {value for request in requests if request.setting != 'load_from'
                   for section in files[request.file].values() for value in _values(section)}
        # A teacher is often a copy that only later gets the weights, so one load is enough.
        faults: dict[tuple[str, str, bool], list[str | None]] = defaultdict(list)
        for request in (each for each in requests if files[each.file]):
            whole = request.setting == 'load_from'
            # A backbone's frozen layers are in both files, and say nothing about `load_from`.
            faults[request.file, request.prefix, whole].append(
                self._fault(request, files[request.file], initial if whole else set()))
        for (file, prefix, _), messages in faults.items():
            if all(messages):
                yield f'{file} {prefix}'.strip(), str(messages[0])

    def _fault(self, request: _Request, sections: dict[str, dict[str, _Tensor]],
               uninformative: set[Any]) -> str | None:
        module = self._modules[request.path]
        own = _summarise({f'{path}.{name}'.lstrip('.'): tensor
                          for path, layer in unwrapped_modules(module).items()
                          for name, tensor in (*layer.named_parameters(recurse=False),
                                               *layer.named_buffers(recurse=False))})
        in_model = _values(own) - uninformative
        for section in sections.values():
            in_file = _values(section) - uninformative
            if len(in_file & in_model) >= _NEXT_TO_NOTHING * min(len(in_file), len(in_model)):
                return None
        trained = _is_trained(module)
        if trained and request.setting != 'load_from':
            return None  # other weights have replaced these
        where = 'state_dict' if 'state_dict' in sections else max(
            sections, key=lambda key: len(sections[key]))
        fix = self._fix(request, where, sections[where], own, trained)
        return fix and (f'Next to nothing of {request.file} is in {request.path or "the model"}, '
                        f'although {request.setting} names that file. So training starts without '
                        f'these weights. {fix}')

    def _fix(self, request: _Request, where: str, saved: dict[str, _Tensor],
             own: dict[str, _Tensor], trained: bool | None) -> str | None:
        """Returns None if the file fits, and the weights may have been trained since."""
        renaming = _best_renaming(saved, own)
        if renaming is None:
            return (f'The file has keys such as {next(iter(saved))!r} and the module has '
                    f'{next(iter(own))!r}, and no prefix makes their names and shapes fit. Use a '
                    'file of this architecture, or convert it.')
        old, new = renaming
        keys = "The file's keys would fit " + (
            f'with the prefix {new!r} in place of {old!r}' if old and new else
            f'without the prefix {old!r}' if old else f'with the prefix {new!r}')
        if where not in ('', 'state_dict'):
            return (f"The file keeps its weights under {where!r}, and only 'state_dict' is read. "
                    f'Save checkpoint[{where!r}] as a file of its own.'
                    + f' {keys}.' * (old != new))
        if not new and old.rstrip('.') in (request.prefix.rstrip('.'),
                                           'module' * (not request.prefix)):
            return None if trained is not False else (
                'The keys fit, so the file was never loaded, or the layers were initialised again '
                'afterwards. Check that init_weights() is called, and that your own init_weights '
                'methods call super().init_weights() last.')
        if request.setting == 'load_from':
            return (f"{keys}. Add dict(type='mm_trainhooks.CheckpointLoader', keywords={old!r}, "
                    f'replacement={new!r}) to custom_hooks.')
        target = f'{request.path}.{new}'.strip('.') or 'the model'
        return (f"{keys}. Give {target} init_cfg=dict(type='Pretrained', "
                f'checkpoint={request.file!r}{f", prefix={old!r}" * bool(old)}).')

"""Finds the methods by which a model's parts are called, and routes those calls."""
from __future__ import annotations

import functools
import inspect
import types
from typing import Any, Callable, Iterator

import torch
from torch import nn

from ...base.patching import Patches, class_names

# Called as around(owner, its name, the method's name, call, args, kwargs).
Around = Callable[..., Any]

_HELPER_METHODS = ('assign', 'sample')  # of assigners and samplers, which are no modules
_DEEPEST_LAYER = 2  # torch's own layers are many, and further down they count with their block
_NOT_CALLS = {*dir(nn.Module), 'init_weights'}


def is_compiled(*models: nn.Module) -> bool:
    """Watching would split its graphs, which can change the weights. No public call tells."""
    return any('OptimizedModule' in class_names(module)
               or any(hasattr(value, '_torchdynamo_orig_callable')
                      and not hasattr(value, '_torchdynamo_disable')
                      for value in vars(module).values() if callable(value))
               for model in models for module in model.modules())


def is_helper(owner: Any, path: str) -> bool:
    """An assigner or a sampler. mmyolo's assigners are modules, called by `forward`."""
    return not isinstance(owner, nn.Module) or any(
        'assigner' in name.lower() for name in (path.rpartition('.')[2], type(owner).__name__))


@functools.lru_cache(maxsize=None)
def _methods(kind: Any) -> list[str]:
    """Gives more than `forward`, because OpenMMLab calls a head by `loss` or `forward_train`."""
    return ['forward', *(name for name in dir(kind) if name[0] != '_' and name not in _NOT_CALLS
                         and inspect.isfunction(inspect.getattr_static(kind, name, None)))]


def _helpers(name: str, module: nn.Module) -> Iterator[tuple[Any, str, str]]:
    for field, value in vars(module).items():
        for helper in value[:16] if type(value) in (list, tuple) else [value]:
            if not isinstance(helper, nn.Module) and hasattr(helper, '__dict__'):
                yield from ((helper, f'{name}.{field}'.lstrip('.'), method)
                            for method in _HELPER_METHODS
                            if inspect.isfunction(getattr(type(helper), method, None)))


def _callables(model: nn.Module) -> Iterator[tuple[Any, str, str]]:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or name.startswith('data_preprocessor'):
            continue
        yield from _helpers(name, module)
        plain = type(module).__module__.startswith('torch.') and not any(
            True for _ in module.children())
        if name and not (plain and name.count('.') >= _DEEPEST_LAYER):
            kind: Any = type(module)
            yield from ((module, name, method) for method in _methods(kind))


def route(model: nn.Module, patches: Patches, around: Around) -> None:
    for owner, name, method in list(_callables(model)):
        if callable(getattr(owner, method)):
            patches.set(owner, method, _routed(owner, name, method, around))


def _routed(target: Any, name: str, method: str, around: Around) -> Any:
    """A true bound method, so that a copy of the model made meanwhile calls its own."""
    original = getattr(target, method)
    unbound = original.__func__ if getattr(original, '__self__', None) is target else None

    def routed(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if owner is target:
            return around(owner, name, method, original, args, kwargs)
        return unbound(owner, *args, **kwargs) if unbound else original(*args, **kwargs)

    functools.update_wrapper(routed, unbound or original)
    routed.__name__ = method
    return types.MethodType(routed, target)

"""Keys of the weights that came, went or changed their shape after the model was built."""
from __future__ import annotations

from typing import Any, Dict, Optional, Tuple

import torch
from torch.nn.parameter import is_lazy

from ..base.torch_internals import module_tensors

Shapes = Dict[str, Optional[Tuple[int, ...]]]  # None for a key that is not there
_BUILT = '_mm_trainhooks_built'  # on the runner, which may train again in this process


def _shapes(model: torch.nn.Module) -> Shapes:
    shapes = {plain_key(key): () if is_lazy(value) else tuple(getattr(value, 'shape', ()))
              for key, value in model.state_dict().items()}
    return {**dict.fromkeys(transient_keys(model), ()), **shapes}


def transient_keys(model: torch.nn.Module) -> set[str]:
    """The buffers that are not persistent. MMCV 1.x writes them into its files all the same."""
    return {plain_key(f'{prefix}.{name}'.lstrip('.'))
            for prefix, module in model.named_modules(remove_duplicate=False)
            for name in module_tensors(module, with_weights=False)}


def plain_key(key: str) -> str:
    """Inner wrappers come and go with the number of ranks."""
    return key.replace('.module.', '.')


class LateKeys:
    """Build it after `before_run`, and before any weights are loaded."""

    def __init__(self, runner: Any, model: torch.nn.Module) -> None:
        self._built: Shapes = vars(runner).setdefault(_BUILT, _shapes(model))

    def note(self, model: torch.nn.Module) -> Shapes:
        """Each such key, as it was built."""
        built, now = self._built, _shapes(model)
        return {key: built.get(key) for key in {**built, **now} if built.get(key) != now.get(key)}

    def built_alike(self, note: Shapes) -> set[str]:
        """The keys of another launch's note that this launch has built as that one did."""
        return {key for key, shape in note.items() if self._built.get(key) == shape}

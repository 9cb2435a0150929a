from __future__ import annotations

from collections import OrderedDict
from pathlib import Path
from typing import Any, Mapping

from ..base import arguments
from ..base.text import name_some
from ..checkpoints.catalog import Catalog
from ..checkpoints.weights import Mismatch
from ..resume.choosing import Chooser
from ..run.events import Listener
from ..run.protocol import Run
from ..run.state import Checkpoint

_WRAPPER_PREFIX = 'module.'


class CheckpointLoader(Listener):
    """Loads the initial weights from ``load_from``, renaming keys, and reports what didn't fit.

    Args:
        keywords: Text to replace, once in each key that has it.
        replacement: What to put there; None leaves keys as they are.
        strict: Raise on any missing, unexpected or mis-shaped key.
    """

    def __init__(self, keywords: str = '', replacement: str | None = None,
                 strict: bool = False) -> None:
        self.keywords = arguments.text('keywords', keywords, 'backbone.')
        self.replacement = (self.keywords if replacement is None
                            else arguments.text('replacement', replacement, 'img_backbone.'))
        self.strict = arguments.flag('strict', strict)

    def on_setup(self, run: Run) -> None:
        run.weight_loader = lambda path: self._load(run, path)

    def on_weights(self, run: Run) -> None:
        if not run.load_from and not run.resumed:
            run.say('CheckpointLoader loads nothing, because load_from is not set.')

    def _load(self, run: Run, given: str) -> Checkpoint:
        path, checkpoint = _read(run, given)
        saved = next((checkpoint[key] for key in ('state_dict', 'model')
                      if isinstance(checkpoint.get(key), Mapping)), checkpoint)
        own = run.model.state_dict()
        weights: Any = OrderedDict((self._rename(str(key), own), value)
                                   for key, value in saved.items())
        weights._metadata = {self._rename(f'{key}.', own)[:-1]: value
                             for key, value in getattr(saved, '_metadata', {}).items()}
        mismatch = Mismatch.between(run.model, weights)
        for key in (*(weights.keys() - own.keys()), *mismatch.misshapen):
            del weights[key]
        if not weights:
            raise ValueError(
                f'No key of {path} fits the model. The file has {name_some(map(str, saved), 4)}; '
                f'the model has {name_some(own, 4)}. Check keywords={self.keywords!r} and '
                f'replacement={self.replacement!r}.')
        if mismatch and self.strict:
            raise ValueError(f'{path} does not fit the model, and strict=True: {mismatch}.')
        run.say(f'CheckpointLoader loads {len(weights)} of {len(own)} tensors from {path}.')
        if mismatch:
            run.warn(f'Keys that were not loaded: {mismatch}.')
        # The model's own values fill the gaps, so that the stack doesn't report them again.
        weights.update({key: value for key, value in own.items() if key not in weights})
        return {'state_dict': weights}

    def _rename(self, key: str, own: Mapping[str, Any]) -> str:
        def bare(name: str) -> str:
            wrapped = name.startswith(_WRAPPER_PREFIX) and name not in own
            return name[len(_WRAPPER_PREFIX):] if wrapped else name

        # People write keywords with the prefix or without, whatever the file has.
        if self.keywords.startswith(_WRAPPER_PREFIX):
            return bare((_WRAPPER_PREFIX + bare(key)).replace(self.keywords, self.replacement, 1))
        return bare(key).replace(self.keywords, self.replacement, 1)


def _read(run: Run, given: str) -> tuple[str, Checkpoint]:
    path = Path(given).expanduser()
    if arguments.is_url(given):
        return given, run.read_checkpoint(given)
    if not path.exists():
        raise FileNotFoundError(f'load_from={given!r} does not exist')
    if path.is_dir():
        catalog = Catalog({path: ()})
        if catalog:
            return Chooser(catalog, path, run.read_checkpoint, run.warn).newest_in(path)
        found = [*path.glob('model/model_last.pth')] or [*path.glob('model_last.pth')] or sorted(
            [*path.glob('*.pth'), *path.glob('*.pt')])
        if len(found) != 1:
            raise FileNotFoundError(f'load_from={given!r} holds {len(found)} weight files and no '
                                    'run; name the file to load')
        path = found[0]
    return str(path), run.read_checkpoint(str(path))

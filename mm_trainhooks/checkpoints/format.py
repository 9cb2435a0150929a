"""Names and `meta` fields of checkpoint formats 1 to 3, which docs/formats.md describes."""
from __future__ import annotations

import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Sequence

from ..run import ResumeError
from ..run.events import Position

FORMAT = 3
KEY = 'mm_trainhooks'
LATEST_LINK = 'latest_iter.pth'
# These are CheckpointSaver's.
MODEL_FOLDER, LAST_MODEL, BEST_MODEL = 'model', 'model_last.pth', 'model_best.pth'
RESUME_NAME = re.compile(r'iter_(\d+)_epoch_(\d+)_inneriter_(\d+)\.pth')


def file_name(position: Position) -> str:
    return (f'iter_{position.iter:010d}_epoch_{position.epoch:04d}'
            f'_inneriter_{position.inner_iter:08d}.pth')


def fingerprint(meta: dict[str, Any]) -> str:
    """Tells checkpoints apart by content, so that it survives a move or a copy."""
    parts = [meta.get(key) for key in ('iter', 'epoch', 'time', 'seed')]
    stamp = ResumeMeta.of(meta, 'the checkpoint')
    parts += [stamp.run, stamp.line.number] if stamp and stamp.run else []
    return '/'.join(map(str, parts))


@dataclass
class Branch:
    """Checkpoints of which each follows from the one before. Stored files call it a `line`.

    Choosing and pruning stay within the branch with the highest number.
    """

    number: int = 0
    # The explicit checkpoint that it began from: the path as given, and its fingerprint.
    start_path: str | None = None
    start_fingerprint: str | None = None
    # Fingerprints of files in the same folders that belong to some other history.
    ignored: list[str] = field(default_factory=list)
    # How often iterations were renumbered for another epoch length; later ones may be lower.
    renumbered: int = 0
    # Its `load_from`, with a digest of that file: '' for none, and None where that is not known.
    weights_path: str | None = None
    weights_digest: str | None = None


@dataclass(frozen=True)
class ResumeMeta:
    """What the plugin adds to a file's `meta`. A debug file's has only a few of these."""

    writer: str | None = None  # KEY, or 'stock'
    position: Position = Position()  # in a stock file it may differ from `meta`'s counters
    line: Branch = field(default_factory=Branch)
    seed: int | None = None
    steps_differ_by_rank: bool = False
    exact: bool = False
    by_epoch: bool = True
    max_epochs: int | None = None
    max_iters: int | None = None
    # The learning rate and weight decay that each parameter group was built with.
    base_rates: list[tuple[float, float]] | None = None
    # `world_size`, `batch_size`, `dataset_length` and `pass_length`.
    geometry: dict[str, int | None] = field(default_factory=dict)
    gradients_pending: bool = False
    validation_pending: bool | None = None  # a stock file cannot tell
    ended: str | None = None  # 'finished' or 'cancelled'
    stopgap: bool = False  # this stock file lacks state, and one of ours was to stand in for it
    passed_over: Sequence[tuple[int, int]] = ()  # as `recovery.json` had them in that launch
    conversions: Sequence[Any] = ()  # of arrays, sets and the like to plain values; see plain.py
    # Each rank's own state, as named parts. Other ranks have only what differs from rank 0's, as
    # the bytes of a `torch.save`. In stock files and on MMCV 1.x, the whole list is in base64.
    ranks: Any = ()
    format: int = FORMAT
    # Of the keys that hooks added: which tensors were on the model's device.
    on_device: dict[str, list[int]] | None = None
    # 'apart' under the file's own key, 'in ranks', 'left out' of a stock file, or None.
    observed: str | None = None
    gpu: str | None = None  # rank 0's, by name
    run: str | None = None  # the id of the run
    launch_seed: int | None = None  # under which the launch that wrote it built its model
    launch: str | None = None  # an id of that launch, under which it recorded the next steps
    sample_order: dict[str, list[str]] = field(default_factory=dict)  # see data/sample_order.py

    @classmethod
    def of(cls, meta: Any, path: object) -> ResumeMeta | None:
        """None for a file written without the plugin."""
        stored = meta.get(KEY) if isinstance(meta, dict) else None
        if not stored:
            return None
        if stored.get('format') not in range(1, FORMAT + 1):
            raise ResumeError(f'{path} has checkpoint format {stored.get("format")!r}, and this '
                              f'mm_trainhooks reads formats up to {FORMAT}. Upgrade mm_trainhooks.')
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        if 'position' in stored:
            # MMCV 1.x without our hooks copies a resumed file's `meta` into all that it writes
            # later. A stamp of the file's own is ahead of `iter` by one at most.
            if stored['position'][0] - meta.get('iter', 0) not in (0, 1):
                return None
            values['position'] = Position(*stored['position'])
        if 'line' in stored:
            values['line'] = Branch(**stored['line'])
        return cls(**values)

    def stored(self) -> dict[str, Any]:
        return {**vars(self), 'position': tuple(self.position), 'line': asdict(self.line)}

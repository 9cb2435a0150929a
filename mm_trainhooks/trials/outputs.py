"""Points what a config's hooks and metrics write at a scratch folder."""
from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterable

from ..base import files

# Sections whose hooks and metrics write files, and the keys that say where.
_WRITERS = ('default_hooks', 'custom_hooks', 'checkpoint_config', 'evaluation', 'val_evaluator',
            'visualizer')
_OUTPUT_KEYS = ('out_dir', 'output_dir', 'save_dir', 'log_dir', 'work_dir', 'tmpdir',
                'jsonfile_prefix', 'outfile_prefix', 'pklfile_prefix', 'submission_prefix')
# Any other path there that leads into the real work dir is an output too, except for these.
_INPUT_KEYS = ('ann_file', 'data_root')
_WEIGHT_SUFFIXES = ('.pth', '.pt')  # may be either


def redirect(cfg: Any, work_dir: Path, real_work_dirs: Iterable[str]) -> None:
    # With work_dir='.', every path in the project would count as an output.
    real = [folder for folder in real_work_dirs if not files.is_inside(os.curdir, folder)]
    for section in _WRITERS:
        if section in cfg:
            cfg[section] = _redirected(cfg[section], work_dir / 'outputs', real)
    cfg['work_dir'] = str(work_dir)


def _redirected(value: Any, scratch: Path, real: list[str], key: Any = None) -> Any:
    if isinstance(value, dict):
        return {name: _redirected(item, scratch, real, name) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_redirected(item, scratch, real) for item in value)
    if key == 'resume_from':  # MMCV 1.x's EMA hooks resume by themselves
        return None
    if isinstance(value, (str, Path)) and (key in _OUTPUT_KEYS or (
            Path(value).suffix != '.py' and key not in _INPUT_KEYS
            and any(files.is_inside(value, folder) for folder in real))):
        if Path(value).suffix in _WEIGHT_SUFFIXES:
            return str(_copy_of(Path(value).resolve(), scratch))
        scratch.mkdir(parents=True, exist_ok=True)
        return str(scratch / Path(value).name)
    return value


def _copy_of(path: Path, scratch: Path) -> Path:
    copy = scratch / 'weights' / path.relative_to(path.anchor)
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and not copy.exists():
        files.copy(path, copy, durable=False)  # not a link, since a hook may rewrite it
    return copy

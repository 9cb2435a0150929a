"""Decides which checkpoint a launch goes on from. """
from __future__ import annotations

import functools
import os
import sys
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable

from ..base import files
from ..base.arguments import is_url
from ..base.text import name_some
from ..checkpoints import config_diff, format
from ..checkpoints.catalog import Catalog, Entry
from ..checkpoints.format import Branch
from ..checkpoints.reading import UntrustedCheckpointError, UnusableCheckpointError
from ..checkpoints.weights import buffer_slots, nonfinite, nonfinite_in
from ..run import ResumeError
from ..run.protocol import Run
from ..run.state import Checkpoint
from .folders import Claim
from .settings import Settings

IN_MEMORY = 'the state in memory'
_BY_DESIGN = '_mm_trainhooks_infinite'
_RESTART_COUNTS = ('SLURM_RESTART_COUNT', 'TORCHELASTIC_RESTART_COUNT')
_DIGESTED_BYTES = 2**20
_LARGEST_TYPED_SEED = 10**5  # a seed that a script draws is below this once in 20,000 times
_MOVING_LINKS = ('latest.pth', format.LATEST_LINK)


@dataclass
class Choice:
    line: Branch
    path: str | None = None
    reason: str = ''
    explicit: bool = False
    new_line: bool = False
    checkpoint: Checkpoint | None = None
    branches: bool = False  # this launch is the first from a file that was named
    # Only rank 0 needs these: the files that the user has named, those that failed a check, and
    # the fingerprints of those with no stamp.
    named: list[Path] = field(default_factory=list)
    damaged: set[Path] = field(default_factory=set)
    unstamped: list[str] = field(default_factory=list)


def choose(run: Run, settings: Settings, claim: Claim) -> Choice:
    """Every rank calls. Rank 0 decides and checks the file; then each reads it for itself."""
    loaded = run.state.already_loaded()
    read: list[Checkpoint | None] = []

    def decide() -> Choice:
        # SamplerSkipIterationHook's `out_dir` is only read, and names the run to go on from.
        named_folder = not settings.automatic and settings.folder != run.work_dir
        catalog = Catalog(claim.searched, settings.rewind,
                          None if named_folder else claim.identity.run)
        chooser = Chooser(catalog, run.work_dir, functools.partial(_read_resumable, run), run.warn,
                          run.config_text, typed_seed(run))
        choice = _as_asked(run, chooser, loaded, settings.automatic)
        if catalog.of_other_runs and not (choice.path or run.load_from):
            run.warn(f'{catalog.of_other_runs[0].path} belongs to another run, so it is left '
                     'alone. To go on from it, resume from it by name.')
        claim.identity.line = choice.line.number
        claim.identity.write(run.work_dir)
        read.append(choice.checkpoint)
        named = (choice.line.start_path, choice.line.weights_path)
        return replace(choice, checkpoint=None, damaged=chooser.damaged,
                       named=[(run.work_dir / each).resolve() for each in named if each],
                       unstamped=catalog.unstamped())

    choice = run.ranks.decide(decide)
    if choice.path == IN_MEMORY:
        choice.checkpoint = loaded
    elif choice.path:
        choice.checkpoint = read[0] if read else run.read_checkpoint(choice.path, verify=False)
    return choice


def typed_seed(run: Run) -> int | None:
    """This launch's seed, if the user chose it. A script that draws one does not say so."""
    written = str(run.seed) in ' '.join([run.config_text, *sys.argv])
    return run.seed if written or run.seed < _LARGEST_TYPED_SEED else None


def infinite_by_design(run: Run) -> set[str]:
    """Masks and the like, as they were before this runner first trained."""
    if _BY_DESIGN not in vars(run.runner):
        weights, parameters = run.model.state_dict(), dict(run.model.named_parameters())
        setattr(run.runner, _BY_DESIGN, {name for name in nonfinite(weights) if not (
            name in parameters and weights[name].isnan().any())})
    return getattr(run.runner, _BY_DESIGN)


def _as_asked(run: Run, chooser: Chooser, loaded: Checkpoint | None, automatic: bool) -> Choice:
    asked, path = run.state.requested
    if run.left_off == 'suspended' or (run.left_off and automatic):
        choice = chooser.newest()
        if choice.path is None:
            raise ResumeError('Training failed earlier, which may have left this runner half '
                              'updated, and there is no checkpoint. Build a new runner.')
        return choice
    if loaded is not None:
        names = _diverged(run, loaded)
        if names:
            raise ResumeError(f'This runner has diverged, so it cannot train on. Not finite: '
                              f'{name_some(names)}. Build a new runner, which goes on from the '
                              'last sound checkpoint, and lower the learning rate.')
        if run.left_off:
            run.warn('Training failed earlier, perhaps after an update that is now repeated.')
        return chooser.already_loaded(loaded['meta'])
    if asked and path:
        return chooser.named(path)
    if asked:
        return chooser.newest()
    return chooser.for_weights(run.load_from, automatic)


def _diverged(run: Run, checkpoint: Checkpoint) -> list[str]:
    """A buffer, such as BatchNorm's mean, can hold a NaN while training goes on well."""
    return nonfinite_in(checkpoint, {*infinite_by_design(run), *buffer_slots(run.model)})


def _digest_of_file(path: Path) -> str | None:
    """Hashes its size, its middle and its end, where a zip archive keeps its checksums."""
    if not path.is_file():
        return None
    size, total = path.stat().st_size, 0
    with open(path, 'rb') as file:
        for start in (size // 2, size - _DIGESTED_BYTES):
            file.seek(max(start, 0))
            total = zlib.crc32(file.read(_DIGESTED_BYTES), total)
    return f'{size}/{total}'


def _config_of(meta: dict[str, Any]) -> str:
    return str(meta.get('cfg') or meta.get('config') or '')


def _read_resumable(run: Run, path: str) -> Checkpoint:
    checkpoint = run.read_checkpoint(path)
    if 'iter' not in (checkpoint.get('meta') or {}) or 'state_dict' not in checkpoint:
        raise UnusableCheckpointError(path, 'it holds no position; use it as load_from')
    if 'optimizer' not in checkpoint and run.optimizers:
        raise UnusableCheckpointError(path, 'it has no optimizer state')
    names = _diverged(run, checkpoint)
    if names:
        raise UnusableCheckpointError(path, f'its weights are not finite: {name_some(names)}')
    return checkpoint


class Chooser:
    """`read(path)` gives a checkpoint fit to resume from, or raises UnusableCheckpointError."""

    def __init__(self, catalog: Catalog, work_dir: Path, read: Callable[[str], Checkpoint],
                 warn: Callable[[str], None], config: str = '',
                 typed_seed: int | None = None) -> None:
        self._config, self._typed_seed = config, typed_seed
        self._catalog = catalog
        self._work_dir = work_dir
        self._read = read
        self._warn = warn
        self.damaged = {Path(problem.args[0]) for problem in catalog.unreadable}

    def _key(self, given: str) -> str:
        """A path in a form that lasts when the work dir moves."""
        return given if is_url(given) else files.relative(
            Path(os.path.abspath(os.path.expanduser(given))), self._work_dir)

    def for_weights(self, load_from: str | None, automatic: bool) -> Choice:
        """Chooses for a launch without `--resume`. The run goes on unless `load_from` changed."""
        line, key = self._catalog.current_line(), self._key(load_from) if load_from else ''
        digest = _digest_of_file(self._work_dir / key) if key else None
        if not automatic or not self._catalog:
            choice = Choice(self._catalog.next_line())
        elif not key:
            if line.number and line.weights_path and self._edits_since(line, requeued_too=True):
                raise ResumeError(
                    f'The newest checkpoints here began with load_from={line.weights_path!r}, and '
                    'this config has no load_from and trains otherwise. To go on from them, put '
                    'that load_from back. Give each stage of a training its own work dir.')
            return self.newest()
        elif self._began_with(line, key, digest):
            choice = self.newest()
            if None not in (digest, line.weights_digest) and digest != line.weights_digest and (
                    os.path.isabs(key)):
                self._warn(f'{load_from} has changed since this run started from it. To start '
                           'from the new file, give it another name.')
            digest = line.weights_digest or digest
        else:
            choice = Choice(self._catalog.next_line(), new_line=True, reason=(
                'load_from is not what the checkpoints here began with. They are kept, and to go '
                'on from one, resume from it by name'))
        choice.line = replace(choice.line, weights_path=key, weights_digest=digest)
        return choice

    def _began_with(self, line: Branch, key: str, digest: str | None) -> bool:
        entries = self._catalog.along(line)
        # The stacks and earlier releases have it only in the config, until a `--resume` drops it.
        config = config_diff.flatten(_config_of(entries[0].meta)) if entries else {}
        old = '' if config.get('resume') == 'True' else config.get('load_from', '').strip('\'"')
        if key in (line.weights_path, old and self._key(old)) or (
                digest and digest == (line.weights_digest or _digest_of_file(Path(old)))):
            return True
        if line.weights_path is not None or (not line.start_fingerprint and (
                old == 'None' or is_url(old) or os.path.exists(old))):
            return False
        return not any(entry.path == self._work_dir / key for entry in entries[:1])

    def newest(self) -> Choice:
        line = self._catalog.current_line()
        if not self._catalog:
            return Choice(line)
        paths = [str(entry.path) for entry in self._catalog.along(line)]
        if line.start_path and (self._work_dir / line.start_path).is_file():
            paths.append(str(self._work_dir / line.start_path))
        if not paths and any(entry.is_outdated(self._catalog.rewind)
                             for entry in self._catalog.entries):
            raise ResumeError('Every checkpoint has trained an iteration that recovery.json passes '
                              'over. Remove that entry, or copy the file to a new work dir.')
        path, checkpoint = self._first_usable(self._catalog, paths)
        return Choice(line, path, 'it is the newest usable checkpoint of this run',
                      checkpoint=checkpoint)

    def named(self, given: str) -> Choice:
        """Chooses for `--resume PATH`."""
        line = self._catalog.current_line()
        key = self._key(given)
        local = None if is_url(given) else self._work_dir / key
        folders = [folder.resolve() for folder in self._catalog.folders]
        if local is not None and (local.resolve() in folders or (
                local.name in _MOVING_LINKS and local.parent.resolve() in folders)):
            if not self._catalog:
                raise ResumeError(f'Asked to resume from {given}, where there is no checkpoint.')
            # Trainers' --auto-resume passes latest.pth, which nobody has asked for by name.
            return replace(self.newest(), explicit=local.name != 'latest.pth')
        edited = self._edits_since(line)
        if key == line.start_path and not edited:
            return self._past_start(given)

        if local is not None and local.is_dir():
            path, checkpoint = self.newest_in(local)
        elif local is not None and not local.exists():
            raise ResumeError(f'Asked to resume from {given}, which does not exist.')
        else:
            path = str(local or given)
            checkpoint = self._read(path)
        fingerprint = format.fingerprint(checkpoint['meta'])
        again = fingerprint == line.start_fingerprint
        if again and not edited:
            return self._past_start(given)
        stamp = format.ResumeMeta.of(checkpoint['meta'], path)
        new_line = bool(edited) or not self._is_tip(line, fingerprint)
        if new_line:
            line = self._catalog.next_line()
            if stamp:
                line.weights_path, line.weights_digest = (stamp.line.weights_path,
                                                          stamp.line.weights_digest)
        reason = 'it was asked for' + (
            f', with {name_some(edited, 3)} edited since the last start from it' * again)
        return Choice(replace(line, start_path=key, start_fingerprint=fingerprint), path, reason,
                      True, new_line, checkpoint, branches=True)

    def _edits_since(self, line: Branch, requeued_too: bool = False) -> list[str]:
        """The keys in which this launch trains otherwise than the line did. A requeue has none."""
        entries = self._catalog.along(line)
        requeued = any(os.environ.get(name, '0') != '0' for name in _RESTART_COUNTS)
        if not entries or (requeued and not requeued_too):
            return []
        seed = entries[0].stamp and entries[0].stamp.launch_seed
        return list(config_diff.edits(_config_of(entries[0].meta), self._config)) or (
            ['the seed'] * (None not in (seed, self._typed_seed) and seed != self._typed_seed))

    def newest_in(self, folder: Path) -> tuple[str, Checkpoint]:
        catalog = Catalog({folder: ()})
        return self._first_usable(
            catalog, [str(entry.path) for entry in catalog.along(catalog.current_line())])

    def already_loaded(self, meta: dict[str, Any]) -> Choice:
        """Chooses for a runner that was resumed by hand, from a path that we never saw."""
        line = self._catalog.current_line()
        for entry in (*self._catalog.along(line), *self._catalog.entries):
            if entry.meta.get('iter') == meta['iter'] and not entry.path.name.startswith('best_'):
                return self.named(str(entry.path))
        start = f'the state loaded at iteration {meta["iter"]}'
        if start == line.start_fingerprint:
            return self._past_start(start)
        return Choice(self._catalog.next_line(None, start), IN_MEMORY,
                      'it was loaded before training began', True, True, branches=True)

    def _is_tip(self, line: Branch, fingerprint: str) -> bool:
        entries: list[Entry] = self._catalog.along(line)
        return bool(entries) and entries[0].fingerprint == fingerprint

    def _past_start(self, given: str) -> Choice:
        return replace(self.newest(), explicit=True,
                       reason=f'this run started from {given} and has got this far since')

    def _first_usable(self, catalog: Catalog, paths: Iterable[str]) -> tuple[str, Checkpoint]:
        problems = list(catalog.unreadable)
        for problem in problems:
            self._warn(f'Skipping a checkpoint, and leaving it in place. {problem}')
        refusals = []
        for path in paths:
            try:
                return path, self._read(path)
            except UnusableCheckpointError as problem:
                problems.append(problem)
                self.damaged.add(Path(path))
                self._warn(f'Skipping a checkpoint, and leaving it in place. {problem}')
            except UntrustedCheckpointError as refusal:
                if not any(str(entry.path) == path and entry.stamp and not entry.ours
                           for entry in catalog.entries):
                    raise
                refusals.append(refusal)  # the stack pickled some object in this very run
                self._warn(f'Skipping a checkpoint, and leaving it in place. {refusal}')
        if refusals:
            raise refusals[0]
        where = ' or '.join(map(str, catalog.folders))
        if not catalog:
            raise ResumeError(f'There is no checkpoint in {where}.')
        raise ResumeError('\n  '.join([
            f'No checkpoint in {where} is usable. To start over, move these files away.',
            *map(str, problems)]))

"""What each rank is working on, kept where the next launch can read it after any kind of end.

Each launch has a folder in the work dir. Each rank maps one small file there, so that noting its
place is a write to memory, which the kernel keeps when the process is killed.
"""
from __future__ import annotations

import contextlib
import faulthandler
import json
import mmap
import os
import re
import shutil
import signal
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Iterator, NamedTuple

from ..base import side_files
from ..data import sample_notes
from ..data.sample_notes import SampleNotes
from ..run.events import Listener, Step
from ..run.probe import PARTS
from ..run.protocol import Run
from ..stopping import status
from .casebook import Failure
from .ledger import VALIDATION, Incident, parse

_PREFIX = '.mm_trainhooks.trail.'
_ACCOUNT = 'failure.json'
# The iteration, the place in it, how the rank ended, whether it has trained a step, a hook.
_FIELDS = struct.Struct('<qBB?80s')
_PLACE, _END, _TRAINED, _HOOK = 8, 9, 10, 11
# Places, in the order in which an iteration passes them.
_DATA, _BEFORE_STEP, _STEP, _AFTER_STEP, _ELSEWHERE, _VALIDATION = range(1, 7)
_PLACES = {'data': _DATA, **dict.fromkeys(('step', *PARTS), _STEP)}
_SILENT, _TOLD_TO_STOP, _LOST_PEER, _CLOSED = range(4)


def _catches_crashes() -> bool:
    """A user's own faulthandler must keep its output, and a Java runtime needs SIGSEGV itself."""
    caught = re.search(rb'SigCgt:\s*(\w+)', _content(Path('/proc/self/status')))
    mask = int(caught[1], 16) if caught else 0
    return faulthandler.is_enabled() or bool(mask & 1 << signal.SIGSEGV - 1)


class Trail(Listener):
    """Every rank constructs one, once the trail of the launch before has been read."""

    def __init__(self, run: Run, launch_id: str) -> None:
        self.folder = run.work_dir / f'{_PREFIX}{launch_id}'
        self._memory = mmap.mmap(-1, _FIELDS.size)
        self._crash_file: IO[bytes] | None = None
        name = self.folder / str(run.ranks.rank)
        try:
            self.folder.mkdir(exist_ok=True)
            with open(name.with_suffix('.place'), 'w+b', buffering=0) as file:
                file.write(bytes(_FIELDS.size))
                self._memory = mmap.mmap(file.fileno(), _FIELDS.size)
            if not _catches_crashes():
                self._crash_file = open(name.with_suffix('.crash'), 'wb')  # noqa: SIM115
                faulthandler.enable(self._crash_file, all_threads=False)
        except (OSError, ValueError) as error:
            run.logger.warning(f'RecoveryHook cannot keep its notes in {self.folder}, so it will '
                               f'not get past a step that kills the process: {error}')
        self._memory[_PLACE] = _ELSEWHERE
        run.batches.notes = SampleNotes.create(name.with_suffix('.samples'))

    def on_phase(self, run: Run, phase: str) -> None:
        step = run.step
        if step is None:
            place = _ELSEWHERE
        elif phase == 'hooks':
            place = _BEFORE_STEP if run.position.iter == step.position.iter else _AFTER_STEP
        else:
            place = _PLACES.get(phase, _ELSEWHERE)
            if place == _DATA:
                struct.pack_into('<q', self._memory, 0, step.position.iter + 1)
        self._memory[_PLACE] = place

    def on_step_outputs(self, run: Run, step: Step) -> None:
        self._memory[_PLACE] = _AFTER_STEP

    def on_step_end(self, run: Run, step: Step) -> None:
        self._memory[_PLACE] = _ELSEWHERE

    def on_validation_begin(self, run: Run) -> None:
        struct.pack_into('<qB', self._memory, 0, run.position.iter, _VALIDATION)

    def note_trained(self) -> None:
        self._memory[_TRAINED] = True

    def note_hook(self, name: str) -> None:
        struct.pack_into('80s', self._memory, _HOOK, name.encode())

    def note_stop_request(self) -> None:
        """A kill that follows is the end of a grace period, and says nothing about the step."""
        self._memory[_END] = self._memory[_END] or _TOLD_TO_STOP

    def note_lost_peer(self) -> None:
        self._memory[_END] = _LOST_PEER

    def give_account(self, incident: Incident | None) -> bool:
        """Notes this rank's error, or None if no batch is to blame. Returns whether it is first."""
        try:
            with open(self.folder / _ACCOUNT, 'x') as file:
                json.dump({'incident': incident and incident.stored()}, file)
        except OSError:
            return False
        return True

    def on_close(self, run: Run) -> None:
        if self._memory[_END] != _LOST_PEER:
            self._memory[_END] = _CLOSED
        if self._crash_file is not None:
            faulthandler.disable()
            self._crash_file.close()


class _Rank(NamedTuple):
    iteration: int
    place: int
    number: int
    end: int
    trained: bool
    hook: str
    crash: str
    samples: bytes


@dataclass
class Ending:
    """How a launch ended."""

    reached: int  # every iteration before this one was finished
    trained: bool
    failure: Failure | None


def _content(path: Path) -> bytes:
    with contextlib.suppress(OSError), open(path, 'rb') as file:
        return file.read(1 << 20)
    return b''


def _crash(text: str) -> str:
    """Returns the gist of what faulthandler wrote: the signal and the innermost frames."""
    found = re.search(r'Fatal Python error: (.*)', text)
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', text)[:4]
    return f'the process crashed: {found[1]}' + ''.join(
        f', in {name} ({path}:{line})' for path, line, name in frames) if found else ''


def _ranks(folder: Path) -> Iterator[_Rank]:
    for path in folder.glob('*.place'):
        with contextlib.suppress(struct.error, ValueError):
            iteration, place, end, trained, hook = _FIELDS.unpack(_content(path))
            yield _Rank(iteration, place or _ELSEWHERE, int(path.stem), end, trained,
                        hook.rstrip(b'\0').decode(errors='replace'),
                        _crash(_content(path.with_suffix('.crash')).decode(errors='replace')),
                        _content(path.with_suffix('.samples')))


def endings(work_dir: Path) -> Iterator[Ending]:
    """Reads and removes what earlier launches left. Only for the holder of the work dir's lock."""
    for folder in sorted(work_dir.glob(f'{_PREFIX}*'), key=os.path.getmtime):
        ranks = sorted(_ranks(folder))
        if ranks:
            first = status.first_failure(work_dir, folder.name[len(_PREFIX):])
            trained = any(rank.trained for rank in ranks)
            yield Ending(ranks[0].iteration, trained, _failure(folder, ranks, first, trained))
        remove(folder)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _failure(folder: Path, ranks: list[_Rank], first: dict[str, Any],
             trained: bool) -> Failure | None:
    """`ranks` begins with the one that is furthest behind, for which the others have to wait."""
    def failure(incident: Incident | None, witnessed: bool) -> Failure | None:
        if incident is None:
            return None
        loaded = witnessed and incident.kind == 'sample' and any(
            sample_notes.any_loaded(rank.samples) for rank in ranks)
        return Failure(incident, witnessed, trained or loaded)

    account = side_files.read_or_empty(folder / _ACCOUNT)
    if first.get('hung'):
        return failure(_incident(ranks[0], first['reason']), True)
    if account:
        with contextlib.suppress(ValueError):
            return failure(parse(account.get('incident')), True)
        return None
    # If every rank blames a peer, they have fallen out of step with each other.
    out_of_step = all(rank.end == _LOST_PEER for rank in ranks)
    culprits = ranks if out_of_step else [rank for rank in ranks if rank.end == _SILENT]
    if not culprits:
        return None
    incident = _incident(culprits[0], culprits[0].crash or (
        'the ranks lost each other' if out_of_step
        else 'the process ended without a word, as after a kill for lack of memory'))
    return failure(incident, all(rank.crash for rank in culprits))


def _incident(rank: _Rank, error: str) -> Incident | None:
    """Returns the entry that would avoid the place where this rank ended, if any would."""
    incident = Incident('step', [(rank.iteration, rank.iteration)], rank.number, error=error)
    if rank.place == _VALIDATION and rank.iteration:
        return replace(incident, kind='metric', action='', source=VALIDATION)
    if rank.place == _DATA:
        return next((replace(incident, kind='sample', action='', samples=[each.sample], fatal=True,
                             iterations=[(each.iteration, each.iteration)])
                     for each in sample_notes.under_way(rank.samples)), None)
    if rank.place in (_BEFORE_STEP, _AFTER_STEP):
        return replace(incident, source=rank.hook or Failure.SOME_HOOK)
    return incident if rank.place == _STEP and rank.iteration else None

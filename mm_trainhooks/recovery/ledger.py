"""`recovery.json`: the incidents of a run, which people read and edit. Imports no torch."""
from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

from ..base import files, shapes, side_files
from ..base.arguments import UsageError
from ..base.text import name_some

NAME = 'recovery.json'
PREVIOUS_NAME = 'recovery.previous.json'
FORMAT = 2
_LOCK_NAME = '.mm_trainhooks.recovery.lock'
# Each kind with its response. An entry with one of the other actions is only a record.
ACTIONS = {'sample': 'replaced', 'update': 'dropped', 'step': 'passed over',
           'divergence': 'rolled back', 'metric': 'no score'}
VALIDATION = 'validation'  # as the source of a 'metric': the whole validation is skipped
STOPPED, UNDONE = 'stopped', 'undone'
ACCEPTED = 'accepted'  # of a rise that the data causes, so that no later launch goes back for it
_SPAN = re.compile(r'([0-9]+)(?:\s*(?:-|\u2013|\.\.|to)\s*([0-9]+))?')


class LedgerError(UsageError):
    """`recovery.json` has a mistake."""


@dataclass
class Incident:
    kind: str
    iterations: list[tuple[int, int]]  # each the first and the last, counted from 1 as in logs
    rank: int | None = None
    samples: list[Any] = field(default_factory=list)  # dataset indices
    files: list[str] = field(default_factory=list)
    source: str | None = None  # the transform, hook or metric that raised
    error: str | None = None
    action: str = ''
    comment: str | None = None  # a person's
    drawn: bool | None = None  # the file is not the sample's own: a mosaic's partner, for one
    fatal: bool | None = None  # the sample killed the process that loaded it, or never returned
    large: dict[str, float] | None = None  # fields of the batch, as multiples of their usual size
    found_by: str | None = None  # the id of the work dir in which the hook noted it

    def __post_init__(self) -> None:
        self.action = self.action or ACTIONS[self.kind]

    @property
    def in_force(self) -> bool:
        return self.action == ACTIONS[self.kind]

    @property
    def is_failure(self) -> bool:
        """Whether it is the failure of one step, update or score. Other entries are decisions."""
        return bool(self.error) and self.first == self.last

    @property
    def first(self) -> int:
        return min(self.iterations)[0]

    @property
    def last(self) -> int:
        return max(last for _, last in self.iterations)

    @property
    def first_line(self) -> str:
        line = (self.error or '').partition('\n')[0]
        return f'{line[:160]} [...]' if len(line) > 160 else line

    @property
    def gist(self) -> str:
        return gist(self.error or '')

    def covers(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self.iterations)

    def stored(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if value not in (None, [])},
                'iterations': [first if first == last else f'{first}-{last}'
                               for first, last in self.iterations]}

    def __str__(self) -> str:
        numbers = name_some(map(str, self.stored()['iterations']), 3)
        about = ', '.join(filter(None, [
            f'{self.kind} at iteration{"s" * (self.first < self.last)} {numbers}',
            name_some(self.files, 2), self.source]))
        return f'{about}: {self.action}' + (f' ({self.first_line})' if self.first_line else '')


def gist(error: str) -> str:
    """Returns an error's start without its numbers, which may be addresses, sizes or times."""
    return re.sub(r'0x[0-9a-f]+|\d[\d.]*', '#', error)[:60]


def in_force(incidents: Iterable[Incident], *kinds: str) -> list[Incident]:
    return [each for each in incidents if each.kind in kinds and each.in_force]


def summary(incidents: Iterable[Incident]) -> str:
    groups: dict[tuple[str, str], list[Incident]] = {}
    for each in incidents:
        groups.setdefault((each.kind, each.action), []).append(each)
    return ', '.join(f'{len(group)} {kind}{"s" * (len(group) > 1)}{_from_files(group)} ({action})'
                     for (kind, action), group in groups.items())


def _from_files(group: list[Incident]) -> str:
    """One broken file is met again in every epoch, and must not read as many."""
    count = len({name for each in group for name in each.files})
    if count < len(group) and all(each.files for each in group):
        return f' from {count} file{"s" * (count > 1)}'
    return ''


def _word(value: Any) -> Any:
    return ' '.join(value.lower().replace('_', ' ').split()) if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _samples(value: Any) -> list[Any]:
    if isinstance(value, str) and re.fullmatch(r'[0-9,\s]+', value):
        return list(map(int, re.findall('[0-9]+', value)))
    return _listed(value)


def _spans(value: Any) -> list[tuple[int, int]]:
    spans = []
    for item in _listed(value) or [value]:
        found = _SPAN.fullmatch(str(item).strip())
        if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
            raise ValueError(f'"iterations" has {json.dumps(item)}; give numbers from 1 and rising '
                             'ranges, as in [17, "90-120"]')
        spans.append((int(found[1]), int(found[2] or found[1])))
    return spans


def _flag(name: str, value: Any) -> bool | None:
    if _word(value) not in (None, True, False, 'true', 'false'):
        raise ValueError(f'"{name}" is {json.dumps(value)}; give true or false')
    return _word(value) in (True, 'true') or None


def _key(name: str) -> str:
    return _word(name).replace(' ', '_')


def _with_plain_keys(given: dict[str, Any]) -> dict[str, Any]:
    for name, count in Counter(map(_key, given)).items():
        if count > 1:
            raise ValueError(f'the key "{name}" is given twice')
    return {_key(name): value for name, value in given.items()}


def parse(entry: Any) -> Incident:
    """Raises a ValueError that says what is wrong with the entry."""
    if not isinstance(entry, dict):
        raise ValueError('it is no object; write {"kind": "step", "iterations": [17]}')
    entry = _with_plain_keys(entry)
    known = [each.name for each in fields(Incident)]
    for name in entry:
        if name not in known:
            raise ValueError(f'"{name}" is unknown; an entry may have {", ".join(known)}')
    kind, action, rank = _word(entry.get('kind')), _word(entry.get('action')), entry.get('rank')
    if kind not in list(ACTIONS):
        raise ValueError(f'"kind" is {json.dumps(kind)}; use one of {", ".join(ACTIONS)}')
    if action not in (None, ACTIONS[kind], STOPPED, UNDONE, *[ACCEPTED] * (kind == 'divergence')):
        raise ValueError(f'"action" is {json.dumps(action)}; use "{ACTIONS[kind]}", or "{UNDONE}" '
                         'to lift the entry')
    if rank is not None and not str(rank).strip().isdecimal():
        raise ValueError(f'"rank" is {json.dumps(rank)}; give a whole number, or leave it out')
    if entry.get('large') is not None and shapes.fault(entry['large'], {str: shapes.number}):
        raise ValueError('"large" must give a number for each name; you can leave it out')
    texts = {name: None if entry.get(name) is None else str(entry[name])
             for name in ('source', 'error', 'comment', 'found_by')}
    incident = Incident(kind, _spans(entry.get('iterations')), None if rank is None else int(rank),
                        _samples(entry.get('samples')), list(map(str, _listed(entry.get('files')))),
                        texts['source'] and texts['source'].strip(), texts['error'], action or '',
                        texts['comment'], _flag('drawn', entry.get('drawn')),
                        _flag('fatal', entry.get('fatal')), entry.get('large'), texts['found_by'])
    if kind == 'sample' and incident.in_force and not incident.samples:
        raise ValueError('"samples" is missing; give the dataset indices to replace')
    return incident


def _entries(content: dict[str, Any]) -> list[Any]:
    content = _with_plain_keys(content)
    version = str(content.pop('format', FORMAT)).strip()
    if not version.isdecimal() or not int(version):
        raise ValueError(f'"format" must be a whole number; write "format": {FORMAT}')
    if int(version) > FORMAT:
        raise ValueError(f'it has format {version}, and this mm_trainhooks reads formats up to '
                         f'{FORMAT}. Upgrade mm_trainhooks')
    entries = content.pop('incidents', None)
    if not isinstance(entries, list):
        raise ValueError(f'it must have the form {{"format": {FORMAT}, "incidents": [...]}}')
    of_entries = {each.name for each in fields(Incident)} - {'comment'}
    for name, value in content.items():  # a remark does no harm
        if name in of_entries or isinstance(value, (list, dict)):
            raise ValueError(f'"{name}" stands outside "incidents", where it would have no effect; '
                             'move it into an entry of that list')
    return entries


def read(work_dir: Path) -> list[Incident]:
    path = work_dir / NAME
    try:
        content = side_files.read(path)
        entries = [] if content is None else _entries(content)
    except side_files.DamagedFileError as error:
        raise LedgerError(f'{path}: {error.why}.') from None
    except ValueError as error:
        raise LedgerError(f'{path}: {error}.') from None
    incidents = []
    for number, entry in enumerate(entries, 1):
        try:
            incidents.append(parse(entry))
        except ValueError as error:
            shown = json.dumps(entry, ensure_ascii=False)
            raise LedgerError(f'{path}, incident {number}, {shown[:100]}'
                              f'{"..." * (len(shown) > 100)}: {error}.') from None
    return incidents


def _text(incidents: list[Incident]) -> str:
    stored = {'format': FORMAT, 'incidents': [each.stored() for each in incidents]}
    return json.dumps(stored, indent=2, ensure_ascii=False) + '\n'


class Ledger:
    """A launch acts on the incidents that it found, and any of its ranks may add more."""

    def __init__(self, work_dir: Path, found: list[Incident], warn: Callable[[str], None]) -> None:
        self.path = work_dir / NAME
        self.owner: str | None = None  # goes into new entries as `found_by`
        self._warn = warn
        self.follow(found)

    def follow(self, found: list[Incident]) -> None:
        """Every rank must be given the same."""
        self._latest = _text(found)
        self._index(found)

    def follow_also(self, incident: Incident) -> None:
        self._index([*self.found, incident])

    def _index(self, found: list[Incident]) -> None:
        self.found = found
        # Asked in every step, while a bad sample adds an iteration in every epoch.
        self._single = {first for each in found for first, last in each.iterations if first == last}
        self._ranges = [span for each in found for span in each.iterations if span[0] < span[1]]

    def at(self, iteration: int, *kinds: str) -> list[Incident]:
        if iteration in self._single or any(low <= iteration <= high for low, high in self._ranges):
            return [each for each in in_force(self.found, *kinds) if each.covers(iteration)]
        return []

    def require_numbered_samples(self, size: int, trained: int) -> None:
        """Call this if the sampler gives numbers, since any other entry would match nothing."""
        for number, each in enumerate(self.found, 1):
            ahead = each.kind == 'sample' and each.in_force and each.last > trained
            for index in each.samples if ahead else ():
                if not str(index).strip().isdecimal() or (int(index) >= size and not each.error):
                    raise LedgerError(
                        f'{self.path}, incident {number}: "samples" has '
                        f"{json.dumps(index, ensure_ascii=False)}; give the sample's number in "
                        f'the dataset, from 0 to {size - 1}.')

    def out_of_reach(self, ranks: int, max_iters: int) -> Iterator[str]:
        """Yields a sentence on each entry that cannot apply to a run of this size."""
        for number, each in enumerate(self.found, 1):
            if each.in_force and each.first > max_iters:
                why = f'the run has only {max_iters} iterations'
            elif each.in_force and each.kind == 'sample' and (each.rank or 0) >= ranks:
                why = f'the run has no rank {each.rank}'
            else:
                continue
            yield f'{self.path}, incident {number}, has no effect, because {why}.'

    def forget_own(self, after: int | None) -> list[Incident]:
        """Removes what this work dir's launches noted and may not hold now; returns the rest.

        With None that is everything. Otherwise it is what no checkpoint has trained on, since it
        lies `after` this iteration, and costs no launch to find again.
        """
        with self.editing() as incidents:
            if after is None and any(each.found_by == self.owner for each in incidents):
                files.copy(self.path, self.path.with_name(PREVIOUS_NAME))
            for each in incidents:
                if each.found_by == self.owner and (after is None or (
                        each.kind in ('sample', 'update', 'metric') and not each.fatal
                        and each.action != UNDONE)):
                    each.iterations = [span for span in each.iterations if span[0] <= (after or 0)]
            incidents[:] = [each for each in incidents if each.iterations]
        return incidents

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[Incident]]:
        """The incidents as they now are. Changes to them are durable when the block ends."""
        with open(self.path.with_name(_LOCK_NAME), 'a') as lock:
            # Without locks, one of two ranks may lose an entry; its failure then brings it back.
            with contextlib.suppress(OSError):
                fcntl.lockf(lock, fcntl.LOCK_EX)
            incidents = self._read_again()
            before, earlier = _text(incidents), list(incidents)
            yield incidents
            known = set(map(id, earlier))
            for each in incidents:
                each.found_by = each.found_by if id(each) in known else self.owner
            self._latest = _text(incidents)
            if self._latest != before:
                self._write()

    def _read_again(self) -> list[Incident]:
        try:
            return read(self.path.parent)
        except LedgerError as error:  # a slip of the pen must not end a running job
            aside = self.path.with_name(f'{NAME}.invalid')
            os.replace(self.path, aside)
            self._write()
            self._warn(f'{error} That file is now {aside}, and the last sound one is in its place.')
            return read(self.path.parent)

    def _write(self) -> None:
        # JSON's own escapes for file names that are not UTF-8.
        files.write_text(self.path, self._latest.encode('utf-8', 'backslashreplace').decode(),
                         durable=True)

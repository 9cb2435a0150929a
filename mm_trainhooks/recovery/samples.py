"""Puts another sample in the place of one that raises while it is loaded."""
from __future__ import annotations

import contextlib
import errno
import itertools
import numbers
import time
from collections import deque
from typing import Any, Callable, Iterator, NoReturn

from ..base.arguments import describe_duration
from ..checkpoints.plain import DROP, to_plain
from ..data import owned_generators
from ..data.feed import Fetched
from ..data.sample_files import files_of, transform_of
from ..data.sample_notes import as_stored
from ..data.seeding import generator_states, generators_kept, reseed_for_sample, restore_generators
from ..run.protocol import Run
from ..stopping.requests import SUSPENSIONS
from ..stopping.supervisor import Supervisor
from . import ledger
from .blame import describe, tell
from .budgets import Budgets, RecoveryError, identity
from .ledger import Incident, Ledger

_PAUSES = (0.1, 0.5)  # in seconds, before each further try
_NEIGHBOURS = 8  # samples that may stand in, beside those of the batch itself
_OTHER_DRAWS = 3
_WITNESSES = 16  # samples that have just loaded, and show by failing now that storage is away
_OUTAGE_SECONDS = 60  # the longest that one batch waits for storage
_OUTAGE_PAUSE = 1
_STORAGE_ERRORS = {errno.ESTALE, errno.EIO, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN,
                   errno.EHOSTUNREACH, errno.ECONNREFUSED, errno.ECONNRESET, errno.ECONNABORTED}
_MOST_FLUKES = 10  # and a tenth of all batches


class LoadingError(RuntimeError):
    """The trouble is with loading as such, and with no sample in particular."""


class BadBatch(Exception):
    """A batch whose samples load, but cannot be collated."""


class _Failure(Fetched):
    """A batch that did not load: `batch` is the error."""


def _name(index: Any) -> str:
    name = str(as_stored(index))
    return str(int(name)) if name.strip().isdecimal() else name  # a person may write "0007"


def _load(run: Run, index: Any, key: str | None) -> Any:
    """Loads one sample in this process, under the seeds of `key`."""
    assert run.batches.notes is not None
    with contextlib.closing(run.batches.notes.noting(run.position.iter + 1, [index])) as noted:
        next(noted)
        if key is not None:
            reseed_for_sample(key)
        sample = run.loader.dataset[index]
        next(noted, None)
    return sample


def _loads(run: Run, index: Any, key: str | None) -> bool:
    with contextlib.suppress(Exception):
        _load(run, index, key)
        return True
    return False


class _Reloading:
    """One batch, loaded again in this process, sample by sample under its seeds."""

    def __init__(self, run: Run, indices: list[Any], refused: set[str]) -> None:
        self._run, self._loader, self._key = run, run.loader, run.batches.order.key(back=0)
        owned_generators.also_load_in_this_process(run.loader.dataset)
        self._refused = refused
        self._indices, self._size = indices, len(indices)
        self._samples: dict[int, tuple[str, Any]] = {}  # by slot, with the name of the index
        self._generators: Any = None
        self.errors: dict[str, tuple[Any, Exception]] = {}  # by name, with the index

    @property
    def missing(self) -> list[int]:
        """An index that failed in one slot serves in none, as when the ledger refuses it."""
        return [slot for slot in range(self._size)
                if slot not in self._samples or self._samples[slot][0] in self.errors]

    def _draw(self, index: Any, purpose: str) -> Any:
        return _load(self._run, index, self._key and f'{self._key}/{purpose}')

    def load_own(self) -> None:
        slots, self.errors = self.missing, {}
        for slot in slots:
            self._load(slot, self._indices[slot], str(slot))  # the seeds that a worker has

    def load_substitute(self, slot: int, index: Any) -> bool:
        """Under seeds of its own, or a mosaic would draw the same bad partner for each."""
        return _name(index) not in self.errors and self._load(slot, index, f'{slot}/{_name(index)}')

    def _load(self, slot: int, index: Any, purpose: str) -> bool:
        if _name(index) in self._refused:
            return False
        try:
            self._samples[slot] = _name(index), self._draw(index, purpose)
        except Exception as error:
            self.errors[_name(index)] = index, error
            return False
        if slot == self._size - 1:
            self._generators = generator_states()
        return True

    def drew(self, index: Any, files: list[str]) -> bool:
        """Whether the file at fault is one that the sample's pipeline picked at random."""
        if len(files) != 1 or any(files[0].endswith(own)
                                  for own in files_of(self._loader.dataset, index) if own):
            return False
        for number in range(_OTHER_DRAWS):
            with contextlib.suppress(Exception):
                self._draw(index, f'other/{number}')
                return True
        return False

    def collate(self) -> Any:
        restore_generators(self._generators)  # where a worker's would stand
        samples = [self._samples[slot][1] for slot in range(self._size)]
        return self._loader.collate_fn(
            samples[0] if self._loader.batch_sampler is None else samples)


class SampleReplacer:
    """The last of the filters on training's batches. Each rank fixes its own.

    A substitute is the next sample of the batch that loads, or else of the batches nearby. So it
    is an index that the sampler gave, of whatever kind, and follows from the position.
    """

    def __init__(self, run: Run, record: Ledger, budgets: Budgets,
                 is_passed_over: Callable[[int], bool]) -> None:
        self._run, self._ledger, self._budgets = run, record, budgets
        self._is_passed_over = is_passed_over
        self._source: Iterator[Fetched] = iter(())
        self._ahead: deque[Fetched | None] = deque()
        self._behind: deque[Any] = deque(maxlen=_NEIGHBOURS)
        self._known: set[str] = set()
        self._batches = self._flukes = 0
        # The indices and the seeds' key of the last few batches that loaded whole.
        self._recent: deque[tuple[list[Any], str | None]] = deque(maxlen=_WITNESSES)
        self._away: set[str] = set()  # samples that were replaced while storage was away
        self._unmatched: dict[int, set[str]] = {}  # by the id of a person's entry
        self._earlier: set[object] = set()  # the identities of earlier launches' entries

    def begin(self) -> None:
        """The ledger is as this launch follows it."""
        run, entries = self._run, ledger.in_force(self._ledger.found, 'sample')
        self._known = {_name(index) for each in entries for index in each.samples}
        self._earlier = set(map(identity, entries))
        # On several ranks, an entry without one may have matched on another.
        self._unmatched = {
            id(each): set(map(_name, each.samples)) for each in entries
            if not each.error and each.first > run.position.iter
            and each.rank in (run.ranks.rank, *[None] * (run.ranks.size == 1))}
        run.batches.filters.append(self.filter)
        run.batches.withholds = self._withholds

    def _refused(self, iteration: int) -> set[str]:
        """They are replaced even if they load by now, so that the run can be reproduced."""
        return {_name(index) for each in self._ledger.at(iteration, 'sample')
                if each.rank in (None, self._run.ranks.rank) for index in each.samples}

    def _withholds(self, iteration: int, indices: list[Any]) -> bool:
        refused = self._refused(iteration) if self._ledger.found else set()
        return bool(refused) and not refused.isdisjoint(map(_name, indices))

    def filter(self, source: Iterator[Fetched]) -> Iterator[Fetched]:
        self._source = source
        self._ahead.clear()
        return self

    def __iter__(self) -> SampleReplacer:
        return self

    def __next__(self) -> Fetched:
        fetched = self._ahead.popleft() if self._ahead else self._fetch()
        if fetched is None:
            raise StopIteration
        self._batches += 1
        if fetched.indices is None:
            return fetched
        run = self._run
        if self._batches == 1 and isinstance(fetched.indices[0], numbers.Integral):
            self._ledger.require_numbered_samples(self._budgets.dataset_size(), run.position.iter)
        iteration = run.position.iter + 1
        if self._unmatched:
            self._name_unmatched(iteration, fetched.indices)
        if isinstance(fetched, _Failure) or self._withholds(iteration, fetched.indices):
            with generators_kept():
                fetched = Fetched(self._mend(fetched, self._refused(iteration)), fetched.indices)
        else:
            self._recent.append((fetched.indices, run.batches.order.key(back=0)))
        self._behind.extend(fetched.indices)
        return fetched

    def _name_unmatched(self, iteration: int, indices: list[Any]) -> None:
        for each in self._ledger.at(iteration, 'sample'):
            left = self._unmatched.get(id(each), set())
            left -= set(map(_name, indices))
            if left and iteration == min(each.last, self._run.max_iters):
                tell(self._run, f'{ledger.NAME} has "{each}", but no batch of those iterations '
                                f'had sample {", ".join(sorted(left))}, so it was not replaced.')

    def _fetch(self) -> Fetched | None:
        try:
            return next(self._source, None)
        except Exception as error:
            loader = self._run.loader
            indices = self._run.batches.feeds[id(loader)].indices_awaited
            # torch goes on after an error that a worker sent, but not after a worker's death.
            if indices is None or (
                    loader.num_workers and 'in DataLoader worker process' not in str(error)):
                raise
            return _Failure(error, indices)

    def _mend(self, fetched: Fetched, refused: set[str]) -> Any:
        indices = fetched.indices
        batch = _Reloading(self._run, indices, refused)
        for pause in (0, *_PAUSES):
            if not batch.errors.keys() <= self._known:
                time.sleep(pause)
            batch.load_own()
        if not batch.errors.keys() <= self._known and self._storage_is_away(batch, refused):
            self._wait_for_storage(batch)
        whole = not batch.missing
        while batch.missing:
            slot = batch.missing[0]
            if not any(batch.load_substitute(slot, each)
                       for each in self._substitutes(indices, slot)):
                self._fail_wholly(batch)
        self._record(batch)
        try:
            collated = batch.collate()
        except Exception as error:
            if self._is_passed_over(self._run.position.iter + 1):
                return None
            raise BadBatch(f'The batch cannot be collated. {describe(error)}') from error
        if whole:
            self._note_fluke(fetched.batch)
        return collated

    def _storage_is_away(self, batch: _Reloading, refused: set[str]) -> bool:
        """The error's number is a hint. A sample that has just loaded and fails now is evidence."""
        if any(isinstance(error, OSError) and error.errno in _STORAGE_ERRORS
               for _, error in batch.errors.values()):
            return True
        witnesses = ((index, key and f'{key}/{slot}') for indices, key in reversed(self._recent)
                     for slot, index in enumerate(indices) if _name(index) not in refused)
        # Without seeds, a sample that fails by chance would look like an outage.
        return not all(_loads(self._run, index, key)
                       for index, key in itertools.islice(witnesses, _WITNESSES) if key)

    def _wait_for_storage(self, batch: _Reloading) -> None:
        run, (_, error) = self._run, next(iter(batch.errors.values()))
        tell(run, f'RecoveryHook waits up to {describe_duration(_OUTAGE_SECONDS)} for the batch of '
                  f'iteration {run.position.iter + 1}, on rank {run.ranks.rank}, because storage '
                  f'seems to be away: {describe(error)}')
        requests = run.shared(Supervisor).requests
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while (batch.errors and time.monotonic() < deadline
               and all(requests.reason(each) is None for each in SUSPENSIONS)):
            time.sleep(_OUTAGE_PAUSE)
            batch.load_own()
        self._away.update(batch.errors)

    def _is_healed(self, incident: Incident) -> bool:
        """Whether the entry's sample loads again, so that it need not count against the budget.

        That is asked only after an outage or a relaunch, or random failures would have no limit.
        """
        return bool(
            incident.kind == 'sample' and incident.in_force and incident.error
            and not incident.fatal and not incident.drawn
            and (identity(incident) in self._earlier or _name(incident.samples[0]) in self._away)
            and all(_loads(self._run, index, None) for index in incident.samples))

    def _substitutes(self, indices: list[Any], slot: int) -> Iterator[Any]:
        yield from (*indices[slot + 1:], *indices[:slot])
        # Ahead first: if storage is gone, what was trained may still be in some cache.
        count = 0
        for number in itertools.count():
            if number == len(self._ahead):
                self._ahead.append(self._fetch())
            following = self._ahead[number]
            if following is None:
                yield from reversed(self._behind)
                return
            yield from following.indices
            count += len(following.indices)
            if count >= _NEIGHBOURS:
                return

    def _fail_wholly(self, batch: _Reloading) -> NoReturn:
        if not batch.errors:
            raise RecoveryError(f'{ledger.NAME} leaves iteration {self._run.position.iter + 1} no '
                                'sample to train on; list it as a "step" instead.')
        _, error = next(iter(batch.errors.values()))
        raise LoadingError(
            f'None of {len(batch.errors)} samples in a row could be loaded, so nothing is replaced '
            'and no budget is spent. Most likely the storage is gone, or data_root or the '
            f'pipeline is wrong. The first: {describe(error)}') from error

    def _note_fluke(self, error: Exception) -> None:
        self._flukes += 1
        if self._flukes > max(_MOST_FLUKES, self._batches / 10):
            raise LoadingError(
                f'{self._flukes} of {self._batches} batches loaded only at a second try. Most '
                'likely the storage is failing, or the workers lack shared memory or a sound '
                'worker_init_fn.') from error
        tell(
            self._run, f'RecoveryHook: the batch of iteration {self._run.position.iter + 1} loaded '
            f'at a second try, on rank {self._run.ranks.rank}. The first: {describe(error)}')

    def _record(self, batch: _Reloading) -> None:
        if not batch.errors:
            return
        run, iteration = self._run, self._run.position.iter + 1
        dataset, failures, news = run.loader.dataset, [], []
        for index, error in batch.errors.values():
            files = files_of(dataset, index, error)
            failures.append(Incident(
                'sample', [(iteration, iteration)], run.ranks.rank, [as_stored(index)],
                files, transform_of(dataset, error), describe(error),
                drawn=batch.drew(index, files) or None))
        with self._ledger.editing() as incidents:
            earlier = ledger.in_force(incidents, 'sample')
            fresh: list[Incident] = []
            for incident in failures:
                same = [each for each in (*earlier, *fresh)
                        if (each.files or each.samples) == (incident.files or incident.samples)]
                own = next((each for each in same if each.rank == incident.rank and not each.fatal
                            and each.samples == incident.samples), None)
                if own is None:
                    fresh.append(incident)
                elif not own.covers(iteration):
                    own.iterations += incident.iterations
                news += [] if same else [incident]
            if fresh and self._away.intersection(batch.errors) and self._budgets.used_up(
                    [each for each in incidents if not self._is_healed(each)], *fresh):
                raise LoadingError(
                    'Storage is still away, so no more samples are replaced. Run the same command '
                    f'when it is back. The last error: {fresh[-1].error}')
            stop = fresh and self._budgets.admit(incidents, *fresh, forgiven=self._is_healed)
        if stop:
            raise RecoveryError(stop)
        self._known.update(batch.errors)
        for each in news:
            tell(
                run, f'RecoveryHook puts another sample in the place of {each.samples[0]}'
                + (f' ({", ".join(each.files)})' if each.files else '') + ', which raised'
                + (f' in {each.source}' if each.source else '')
                + f' at iteration {iteration} on rank {each.rank}: {each.error}')

    def state_dict(self) -> list[Any]:
        unknown: list[Any] = []
        to_plain(self._behind, lambda *place: unknown.append(place) or DROP)  # type: ignore[func-returns-value]
        return [] if unknown else list(self._behind)

    def load_state_dict(self, behind: list[Any]) -> None:
        self._behind = deque(behind, _NEIGHBOURS)

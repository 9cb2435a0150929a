"""Puts another sample in the place of one that raises while it is loaded."""
from __future__ import annotations

import contextlib
import itertools
import numbers
import time
from collections import deque
from typing import Any, Callable, Iterator, NoReturn

from ..checkpoints.plain import DROP, to_plain
from ..data import owned_generators
from ..data.feed import Fetched
from ..data.sample_files import files_of, transform_of
from ..data.seeding import generator_states, generators_kept, reseed_for_sample, restore_generators
from ..run.protocol import Run
from . import ledger
from .blame import describe, tell
from .budgets import Budgets, RecoveryError
from .ledger import Incident, Ledger

_PAUSES = (0.1, 0.5)  # in seconds, before each further try
_NEIGHBOURS = 8  # samples that may stand in, beside those of the batch itself
_OTHER_DRAWS = 3
_MOST_FLUKES = 10  # and a tenth of all batches


class LoadingError(RuntimeError):
    """The trouble is with loading as such, and with no sample in particular."""


class BadBatch(Exception):
    """Its samples load, and cannot be collated."""


class _Failure(Fetched):
    """A batch that did not load: `batch` is the error."""


def _name(index: Any) -> str:
    return str(ledger.as_stored(index))


class _Reloading:
    """One batch, loaded again in this process, sample by sample under its seeds."""

    def __init__(self, run: Run, indices: list[Any], refused: set[str]) -> None:
        self._loader, self._key = run.loader, run.batches.order.key(back=0)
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
        if self._key is not None:
            reseed_for_sample(f'{self._key}/{purpose}')
        return self._loader.dataset[index]

    def load_own(self) -> None:
        slots, self.errors = self.missing, {}
        for slot in slots:
            self._load(slot, self._indices[slot], str(slot))  # the seeds that a worker has

    def load_stand_in(self, slot: int, index: Any) -> bool:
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


class SampleMender:
    """The last of the filters on training's batches. Each rank mends its own.

    A stand-in is the next sample of the batch that loads, or else of the batches around it. So it
    is an index that the sampler gave, of whatever kind, and follows from the position.
    """

    def __init__(self, run: Run, record: Ledger, budgets: Budgets,
                 is_passed_over: Callable[[int], bool]) -> None:
        self._run, self._ledger, self._budgets = run, record, budgets
        self._is_passed_over = is_passed_over
        self._source: Iterator[Fetched] = iter(())
        self._ahead: deque[Fetched | None] = deque()
        self._behind: deque[Any] = deque(maxlen=_NEIGHBOURS)
        self._known = {_name(index) for each in ledger.in_force(record.found, 'sample')
                       for index in each.samples}
        self._batches = self._flukes = 0

    def filter(self, source: Iterator[Fetched]) -> Iterator[Fetched]:
        self._source = source
        self._ahead.clear()
        return self

    def __iter__(self) -> SampleMender:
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
            self._ledger.require_numbered_samples()
        # They are replaced even if they load by now, so that the run can be reproduced.
        refused = {_name(index) for each in self._ledger.at(run.position.iter + 1, 'sample')
                   if each.rank in (None, run.ranks.rank) for index in each.samples}
        if isinstance(fetched, _Failure) or (refused and refused & {*map(_name, fetched.indices)}):
            with generators_kept():
                fetched = Fetched(self._mend(fetched, refused), fetched.indices)
        self._behind.extend(fetched.indices)
        return fetched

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
        whole = not batch.missing
        while batch.missing:
            slot = batch.missing[0]
            if not any(batch.load_stand_in(slot, each) for each in self._stand_ins(indices, slot)):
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

    def _stand_ins(self, indices: list[Any], slot: int) -> Iterator[Any]:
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
                'sample', [(iteration, iteration)], run.ranks.rank, [ledger.as_stored(index)],
                files, transform_of(dataset, error), describe(error),
                drawn=batch.drew(index, files) or None))
        with self._ledger.editing() as incidents:
            earlier = ledger.in_force(incidents, 'sample')
            fresh: list[Incident] = []
            for incident in failures:
                same = [each for each in (*earlier, *fresh)
                        if (each.files or each.samples) == (incident.files or incident.samples)]
                own = next((each for each in same if each.rank == incident.rank
                            and each.samples == incident.samples), None)
                if own is None:
                    fresh.append(incident)
                elif not own.covers(iteration):
                    own.iterations += incident.iterations
                news += [] if same else [incident]
            stop = self._budgets.admit(incidents, *fresh) if fresh else None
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

"""Puts another sample in the place of one that raises while it is loaded."""
from __future__ import annotations

import itertools
import time
from collections import deque
from typing import Any, Callable, Iterator, NoReturn

from ..checkpoints.plain import DROP, to_plain
from ..data import owned_generators
from ..data.feed import Fetched
from ..data.sample_files import files_of, transform_of
from ..data.seeding import SeededBatch, generator_states, generators_kept, restore_generators
from ..run.protocol import Run
from . import ledger
from .blame import describe, tell
from .budgets import Budgets, RecoveryError
from .ledger import Incident, Ledger

_PAUSES = (0.1, 0.5)  # in seconds, before each further try
_NEIGHBOURS = 8  # samples that may stand in, beside those of the batch itself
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
        self._size = len(indices)
        self._samples: dict[int, Any] = {}  # by slot
        self._generators: Any = None
        self.errors: dict[str, tuple[Any, Exception]] = {}  # by name, with the index

    @property
    def missing(self) -> list[int]:
        return [slot for slot in range(self._size) if slot not in self._samples]

    def load(self, slot: int, index: Any) -> bool:
        if _name(index) in self._refused:
            return False
        if self._key is not None:
            deque(SeededBatch([index] * (slot + 1), self._key), 0)  # seeds as for this slot
        try:
            self._samples[slot] = self._loader.dataset[index]
        except Exception as error:
            self.errors[_name(index)] = index, error
            return False
        self.errors.pop(_name(index), None)
        if slot == self._size - 1:
            self._generators = generator_states()
        return True

    def collate(self) -> Any:
        restore_generators(self._generators)  # where a worker's would stand
        samples = [self._samples[slot] for slot in range(self._size)]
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
            for slot in batch.missing:
                batch.load(slot, indices[slot])
        whole = not batch.missing
        for slot in batch.missing:
            if not any(batch.load(slot, index) for index in self._stand_ins(indices, slot)
                       if _name(index) not in batch.errors):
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
        dataset, news = run.loader.dataset, []
        with self._ledger.editing() as incidents:
            earlier = ledger.in_force(incidents, 'sample')
            fresh = []
            for index, error in batch.errors.values():
                incident = Incident('sample', [(iteration, iteration)], run.ranks.rank,
                                    [ledger.as_stored(index)], files_of(dataset, index, error),
                                    transform_of(dataset, error), describe(error))
                same = [each for each in earlier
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

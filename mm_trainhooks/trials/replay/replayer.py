"""The part of `mm-trainhooks replay` inside a launch: runs a failed step again, and watches it."""
from __future__ import annotations

import contextlib
import copy
import pdb
import re
import sys
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Iterator

import torch

from ...base.contents import digest, has_values, tensors_in
from ...base.devices import gpu_or_none
from ...base.patching import Patches
from ...base.text import name_some
from ...checkpoints import objects, rank_state
from ...checkpoints.weights import Mismatch, buffer_slots, nonfinite
from ...data import owned_generators
from ...data.datasets import DrawnIndices, forget_object_cursors
from ...data.pipelines import transforms
from ...data.sample_files import files_of
from ...data.seeding import SeededBatch, reseed, restore_generators
from ...run import ResumeError, taps
from ...run.events import Position
from ...run.protocol import Run
from ...run.state import Checkpoint
from ..module_calls import CallTracer, describe_module
from ..trial import Trial
from . import bad_locals
from .nan_source import NAN, Breakpoint, NaNSource, NaNSourceFinder, Range
from .probe import ReplayProbe

# Where the failed run seeded no sample, a fault in an augmentation may take some draws to meet.
_DRAWS_WITHOUT_SEEDS = 20
_PLUMBING = (__file__, taps.__file__, torch.nn.modules.module.__file__)  # left out of tracebacks
_WORDS_COMPARED = 6  # of two exceptions, from the type on


@dataclass
class _Attempt:
    batch: Any = None
    lines: list[str] = field(default_factory=list)
    error: Exception | None = None
    origins: list[NaNSource] = field(default_factory=list)
    recurs: bool = False


class Replayer(Trial, ABC):
    @abstractmethod
    def begin_epoch(self, run: Any) -> None:
        """Bring the runner and its hooks to the epoch of `run.position`."""

    @abstractmethod
    def loss_scalers(self, run: Any) -> list[Any]: ...

    @abstractmethod
    def train_on(self, run: Any, batch: Any) -> None:
        """The iteration at `run.position`, with the stack's hooks."""

    def on_ready(self, run: Any) -> None:
        if run.ranks.size > 1:
            self.plan.refuse('replay runs in one process; give the command without its launcher')
        # As one stage of hooks, so that the driver leaves the calls inside it alone.
        run.call('replay', lambda: self._replay(run))
        self.leave(run)

    def _replay(self, run: Run) -> None:
        self._infinite_by_design = set(nonfinite(run.model.state_dict()))
        self._initial_buffers = {name: buffer.clone() for name, buffer in run.model.named_buffers()
                                 if has_values(buffer)}
        self._probe = ReplayProbe(run) if self.facts['probed'] else None
        lines: list[str] = []
        for number, path in enumerate(self.plan.details['files']):
            try:
                record = run.read_checkpoint(path)
            except ResumeError as error:
                self.plan.refuse(str(error))
            run.position = Position(**record['position'])
            if not number:
                self._prepare(run, record)
            lines += ['', f'{path}: iteration {run.position.iter + 1}, rank {record["rank"]} of '
                          f'{record["world_size"]}, samples {record["indices"] or "unknown"}']
            attempt = self._replay_record(run, record, lines)
            if attempt.recurs:
                break
        debug = self.plan.details['pdb'] and (attempt.origins or attempt.error)
        self.report(run, recurs=attempt.recurs, lines=[] if debug else lines)
        if debug:
            print('\n'.join(lines), flush=True)
            self._debug(run, record, attempt)

    def _prepare(self, run: Run, record: Checkpoint) -> None:
        DrawnIndices(run.loader.dataset).load_state_dict(record['drawn_indices'])
        self.begin_epoch(run)
        if record['batch_key']:
            owned_generators.load_in_this_process([run.loader.dataset])
            forget_object_cursors(run.loader.dataset, Patches())

    def _replay_record(self, run: Run, record: Checkpoint, lines: list[str]) -> _Attempt:
        if not record['state_dict']:
            record['state_dict'] = self._nearest_weights(run, lines)
        self._check_fit(run, record['state_dict'])
        attempts = []
        for attempt in self._with_and_without_bad_buffers(run, record):
            attempts.append(attempt)
            if attempt.recurs:
                lines += attempt.lines
                return attempt
        if not attempts:
            self.plan.refuse('\n'.join([
                'the failed step has no batch, and its indices are unknown, as they are for an '
                "IterableDataset, and for MMEngine's iteration loop without AutoResumeHook. The "
                'run ended with:', *_last_lines(record)]))
        attempt = next((each for each in attempts if each.error), attempts[0])
        lines += [*attempt.lines, *_why_not(record, raised=attempt.error is not None)]
        return attempt

    def _nearest_weights(self, run: Run, lines: list[str]) -> dict[str, Any]:
        path = self.plan.details['checkpoint']
        lines.append('The file holds no weights, because the device had failed. This uses '
                     f'{path or "newly initialised ones"}.')
        if path is None:
            return copy.deepcopy(run.model.state_dict())
        return run.read_checkpoint(path)['state_dict']

    def _check_fit(self, run: Run, weights: dict[str, Any]) -> None:
        mismatch = Mismatch.between(run.model, weights, free=buffer_slots(run.model))
        if mismatch:
            self.plan.refuse(f'the saved weights belong to another model: {mismatch}')

    def _with_and_without_bad_buffers(self, run: Run, record: Checkpoint) -> Iterator[_Attempt]:
        """Most often it was the failed step that spoilt them, so at first they are mended."""
        saved, slots = record['state_dict'], buffer_slots(run.model)
        bad = [name for name in nonfinite(saved)
               if name in slots and name not in self._infinite_by_design
               and not name.endswith(('running_mean', 'running_var'))]  # no input to training
        if not bad:
            yield from self._attempts(run, record)
            return
        mended = {name: _mended(saved[name], self._initial_buffers.get(name)) for name in bad}
        for weights, remark in (
                ({**saved, **mended}, 'This starts from their initial values.'),
                (saved, 'With their initial values the step passes, so look at what fills them.')):
            record['state_dict'] = weights  # in place, so that --pdb starts from the same
            for attempt in self._attempts(run, record):
                attempt.lines.insert(
                    0, f'These buffers were saved not finite: {name_some(bad, 4)}. {remark}')
                yield attempt

    def _attempts(self, run: Run, record: Checkpoint) -> Iterator[_Attempt]:
        """Loaded again under its seeds, a batch is as it was before the step changed it in place.

        The saved copy comes next, for a pipeline that does not repeat itself.
        """
        saved = None
        with contextlib.suppress(LookupError):
            saved = record['packed_batch'] and objects.unpack(record['packed_batch'])
        if record['indices'] is not None and (record['batch_key'] or saved is None):
            loaded = self._load(run, record)
            if loaded.error is not None or record['phase'] == 'data':
                yield loaded
            else:
                yield self._step(run, record, loaded.batch)
            if saved is None or digest(saved) == digest(loaded.batch):
                return
        if saved is not None:
            attempt = self._step(run, record, saved)
            attempt.lines.insert(0, 'This uses the batch as it was saved, after the failure.')
            yield attempt

    def _load(self, run: Run, record: Checkpoint) -> _Attempt:
        draws = _DRAWS_WITHOUT_SEEDS if record['phase'] == 'data' else 1
        keys = [record['batch_key']] if record['batch_key'] else map(str, range(draws))
        loader, dataset = run.loader, run.loader.dataset
        for key in keys:
            bulk = hasattr(type(dataset), '__getitems__')
            indices = SeededBatch(record['indices'], key, bulk).ready()
            doing, index = 'Loading the batch', None
            try:
                samples = dataset.__getitems__(indices) if bulk else []  # type: ignore[attr-defined]
                for index in () if bulk else indices:
                    doing = f'Loading sample {index}'
                    samples.append(dataset[index])
                doing, index = 'Collating the batch', None
                batch = loader.collate_fn(samples[0] if loader.batch_sampler is None else samples)
            except Exception as error:
                names = {id(each): type(each).__name__ for each in transforms(dataset)}
                doing += '' if index is None else _named(dataset, index, error)
                return _raised(_Attempt(), error, record, doing, names)
        return _Attempt(batch)

    def _step(self, run: Run, record: Checkpoint, batch: Any) -> _Attempt:
        attempt, finder = _Attempt(batch), NaNSourceFinder(run.model)
        error = self._run_watched(run, record, batch, finder)
        self._load_weights(run, record)  # the report shows parameters as they were
        attempt.origins = finder.origins(raised=error is not None)
        gradients = self._probe.bad_gradients if self._probe else []
        # A forward pass that raised never showed whether what it made would have done harm.
        attempt.recurs = bool(finder.bad_losses or gradients
                              or any(each.operation for each in attempt.origins))
        if attempt.recurs or error is not None:
            attempt.lines += self._bad_beforehand(run, record, batch, bool(attempt.origins))
        if attempt.origins:
            attempt.lines += attempt.origins[0].describe()
            attempt.lines += [f'It became a NaN in {each.place}.' for each in attempt.origins[1:]]
        if finder.bad_losses:
            attempt.lines.append(f'Not finite in the end: {name_some(finder.bad_losses)}.')
        elif gradients and not attempt.origins:
            attempt.lines.append(
                f'The gradients of {name_some(gradients, 4)} are not finite, though every '
                "operation's were. Look at hooks that change gradients, or for a sum that "
                'overflows.')
        if error is not None:
            names = {id(module): describe_module(name, module)
                     for name, module in run.model.named_modules()}
            names.update({id(hook): type(hook).__name__ for hook in run.hooks if hook is not self})
            _raised(attempt, error, record, 'The step', names)
            attempt.lines += bad_locals.describe(error, _PLUMBING)
            samples = [f'  {index}{_named(run.loader.dataset, index)}'
                       for index in record['indices'] or ()]
            attempt.lines += ['Samples in this batch:', *samples] if samples else []
        return attempt

    def _bad_beforehand(self, run: Run, record: Checkpoint, batch: Any, found: bool) -> list[str]:
        ranges = {name: Range.of(tensor) for name, tensor in tensors_in(batch)}
        lines = [f'The batch {"also" if found else "itself"} holds values that are not finite, in '
                 f'{name}: {each}.' for name, each in ranges.items() if each.level][:4]
        # Not buffers: the failed forward pass has itself spoilt BatchNorm's statistics.
        parameters = dict(run.model.named_parameters())
        names = [name for name in nonfinite(record['state_dict'])
                 if name in parameters and name not in self._infinite_by_design]
        if names:
            lines.append(f'The saved weights are already not finite ({name_some(names, 4)}), so '
                         'the cause lies in an earlier update. GradChecker stops before that one.')
        return lines

    def _load_weights(self, run: Run, record: Checkpoint) -> None:
        rank_state.fit_buffers(run.model, record['state_dict'])
        run.model.load_state_dict(record['state_dict'], strict=False)

    def _run_watched(self, run: Run, record: Checkpoint, batch: Any,
                     tracer: CallTracer) -> Exception | None:
        self._load_weights(run, record)
        run.model.zero_grad()
        for scaler in self.loss_scalers(run):
            if scaler is not None and scaler.state_dict():
                # A scaler finds its scale by overflowing. At 1, an overflow is the model's.
                scaler.load_state_dict({**scaler.state_dict(), 'scale': 1.0})
        batch, gpu = _copy(batch), gpu_or_none(run.device)
        if record['step_key']:
            reseed(record['step_key'], gpu)
        elif record['generators']:
            restore_generators(record['generators'], gpu)
        with self._probe.step(batch) if self._probe else contextlib.nullcontext():
            tracer.start()
            try:
                self.train_on(run, batch)
            except Exception as error:
                return error
            finally:
                tracer.stop()
        return None

    def _debug(self, run: Run, record: Checkpoint, attempt: _Attempt) -> None:
        if attempt.origins and (attempt.error is None or attempt.origins[-1].level == NAN):
            self._run_watched(run, record, attempt.batch, Breakpoint(run.model, attempt.origins[0]))
        elif attempt.error is not None:
            pdb.post_mortem(attempt.error.__traceback__)
        sys.stdout.flush()


def _mended(saved: torch.Tensor, initial: torch.Tensor | None) -> torch.Tensor:
    if initial is None or initial.shape != saved.shape:
        initial = torch.zeros_like(saved)
    return torch.where(saved.isfinite(), saved, initial.to(saved))


def _copy(batch: Any) -> Any:
    try:
        return copy.deepcopy(batch)
    except (TypeError, RuntimeError):  # it holds an open file, or a tensor with a history
        return batch


def _named(dataset: Any, index: Any, error: Exception | None = None) -> str:
    paths = files_of(dataset, index, error)
    return f' ({name_some(paths, 2)})' if paths else ''


def _raised(attempt: _Attempt, error: Exception, record: Checkpoint, doing: str,
            names: dict[int, str]) -> _Attempt:
    """`names` describes, by id, the objects that are worth naming as the place of the error."""
    frames = list(traceback.walk_tb(error.__traceback__))
    owners = [names.get(id(frame.f_locals.get('self'))) for frame, _ in frames]
    place = next((f', in {owner}' for owner in reversed(owners) if owner), '')
    summary = ''.join(traceback.format_exception_only(type(error), error))
    same = ' '.join(_words(summary)[:_WORDS_COMPARED]) in ' '.join(_words(record['traceback']))
    stack = traceback.StackSummary.extract(
        entry for entry in frames if not entry[0].f_code.co_filename.startswith(_PLUMBING))
    attempt.error = error
    attempt.recurs |= same
    attempt.lines += [f'{doing} raises {"the saved" if same else "another"} exception{place}:',
                      *''.join([*stack.format(), summary]).splitlines()]
    return attempt


def _words(text: str) -> list[str]:
    """Drops the numbers, since a message may hold an address, a size or a time."""
    return re.sub(r'0x[0-9a-f]+|-?\d[\d.]*', '#', text).split()


def _last_lines(record: Checkpoint) -> list[str]:
    return [f'  {line}' for line in record['traceback'].strip().splitlines()[-6:]]


def _why_not(record: Checkpoint, raised: bool) -> list[str]:
    outcome = ('the batch loads' if record['phase'] == 'data'
               else 'the step runs through, with a finite loss and finite gradients')
    reasons = ['a full disk or memory, a failing device or file system, kernels that are not '
               'deterministic', 'state that the file lacks: of the optimizer, of hooks, or in '
               'plain attributes']
    if record['world_size'] > 1:
        reasons.append('another rank, or statistics that ranks share')
    if record['phase'] == 'validation':
        reasons = ['the validation that followed this step, which is not replayed']
    return [f'The failure does not recur{"" if raised else f": {outcome}"}. The run ended with:',
            *_last_lines(record),
            'If the code and the data are unchanged, it may have come from:',
            *(f'  - {reason}' for reason in reasons)]

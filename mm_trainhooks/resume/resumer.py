"""Starts a launch at the right place: chooses a checkpoint, loads it, and says why."""
from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable

import torch
from torch.utils.data import IterableDataset

from ..base import files
from ..base.devices import on_accelerator
from ..base.text import name_some
from ..checkpoints.format import KEY, ResumeMeta
from ..checkpoints.late_keys import LateKeys
from ..checkpoints.lock import check_folder
from ..checkpoints.store import Owner
from ..data.cursor import Cursor
from ..data.datasets import caching_transforms
from ..data.seeding import Seeds
from ..logs.resumer import LogResumer
from ..run import ResumeError
from ..run.batches import CursorOrder
from ..run.events import Listener, Step
from ..run.protocol import Run
from . import choosing
from .buckets import BucketWarmup
from .choosing import Choice
from .collector import Collector
from .folders import Claim, Claimant
from .locks import Locks
from .reseeder import Reseeder
from .restorer import Restorer
from .settings import Settings


class Resumer(Listener):
    """Its four events are the four stages of a resume. The stack's hooks run between them."""

    collector: Collector
    choice: Choice
    owner: Owner

    def __init__(self, run: Run) -> None:
        run.resumes_itself = True
        self._settings = run.shared(Settings)
        self._locks = run.shared(Locks)
        self._restorer: Restorer | None = None  # until the resume is over
        self._switched = False
        self._typed_seed: int | None = None
        self._old_lr: float | None = None
        self._extended = False
        self._last_status: dict[str, Any] = {}
        self.read_status: Callable[[Path], dict[str, Any]] = lambda work_dir: {}
        self.stock_file_lacks_state = False
        # Whether the file resumed from is ours, and stands for the run as it now is.
        self.already_saved = False
        self.ended_before: str | None = None

    def on_prepare(self, run: Run) -> None:
        """Choose a checkpoint and take over the data, before any hook has set itself up."""
        self._last_status, claim = run.ranks.decide(lambda: self._claim_folders(run))
        self._settings.folder = claim.folder
        self.choice = choice = choosing.choose(run, self._settings, claim)
        self.owner = run.provide(Owner(claim.identity.run, choice.line, run.say, choice.named,
                                       choice.damaged, self._locks.confirm))
        run.resumed = choice.checkpoint is not None
        launch_seed, self._typed_seed = run.ranks.share((run.seed, choosing.typed_seed(run)))
        self.collector = Collector(run, self._take_over_data(run), self.owner, launch_seed)
        if self._settings.one_log:
            run.shared(LogResumer).choose(choice.line, choice.new_line, choice.path,
                                         choice.checkpoint)
        if choice.checkpoint is not None and choice.path is not None:
            self._restorer = Restorer(run, self.collector, choice.checkpoint, choice.path)
            choice.checkpoint = None
            if run.state.resumes_before_hooks:
                self._restorer.load_what_fits()

    def on_load(self, run: Run) -> None:
        """Load it. `before_run` is over, in which hooks may add buffers to the model."""
        self.collector.late_keys, restorer = LateKeys(run.runner, run.model), self._restorer
        if restorer is None:
            self._say_fresh_start(run)
            return
        # A file from after a switch fits only once that is made again, by hooks that are set up.
        self._switched = any(run.ranks.all_gather(restorer.is_after_a_switch))
        if self._switched:
            restorer.load_progress()
            restorer.load_what_fits()
        else:
            restorer.load(self.choice.unstamped)
        self._say_resumed(run, restorer)

    def on_ready(self, run: Run) -> None:
        """Bring back switches and attributes, now that the hooks have set themselves up."""
        self.collector.begin_observing()
        restorer = self._restorer
        if restorer is not None:
            if self._switched:
                restorer.replay_switches()
                restorer.load(self.choice.unstamped)
            if restorer.switches is None or restorer.edits:
                run.replay_missed_switches()
            restorer.undo_hooks()
            if restorer.new_schedule or self._extended:
                self._old_lr = restorer.saved_lr
            if self._is_mid_epoch(run) and restorer.switches:
                self.collector.switches.expect_epoch_again(restorer.switches)
        self._check(run, restorer.inexact if restorer else [])
        if restorer is not None:
            restorer.check_sample_order()
            if self._settings.automatic and not run.complete:
                restorer.begin_resume_check()

    def on_epoch_ready(self, run: Run) -> None:
        """Undo what hooks did to saved state on seeing the start of this epoch a second time.

        They needed to see it, to set up pipelines and rates.
        """
        restorer, self._restorer = self._restorer, None
        if restorer is not None:
            if self._is_mid_epoch(run):
                restorer.undo_hooks(reload_optimizer=True)
            if self._settings.exact:
                run.not_exact(*restorer.weights_left_out())

    @staticmethod
    def _is_mid_epoch(run: Run) -> bool:
        return bool(run.position.inner_iter if run.by_epoch else run.position.iter)

    def _claim_folders(self, run: Run) -> tuple[dict[str, Any], Claim]:
        """Also returns what the launch before this one last said of itself."""
        if self._settings.supervised:
            self._locks.take(run.work_dir)
        else:
            check_folder(run.work_dir)
        status = self.read_status(run.work_dir)
        claim = Claimant(run, status).claim()
        if self._locks.held and self._locks.held[0].supported:
            for folder in claim.searched.keys() & run.state.stock_folders.keys() - {run.work_dir}:
                files.remove_partials(folder)
        return status, claim

    def _take_over_data(self, run: Run) -> Cursor:
        own_seeds = run.ranks.all_gather(run.seed)
        checkpoint = self.choice.checkpoint
        meta = checkpoint['meta'] if checkpoint else {}
        stamp = ResumeMeta.of(meta, self.choice.path)
        seed = stamp.seed if stamp else meta.get('seed')
        seed = own_seeds[0] if seed is None else int(seed)
        if seed != own_seeds[0] and self.choice.branches and self._typed_seed is not None:
            run.say(f'This branch goes on with its own seed, {own_seeds[0]}, in place of {seed}.')
            seed, stamp = own_seeds[0], None
        if not run.state.prepare(checkpoint, seed) and seed != own_seeds[0]:
            run.say(f'This launch has seed {own_seeds[0]}, and the run goes on with its own, '
                    f'{seed}. If the dataset draws random numbers when it is built (CBGSDataset '
                    f'is taken care of), launch with seed {seed} to stay bit-exact.')
        seeds = Seeds(seed, run.ranks.rank,
                      stamp.steps_differ_by_rank if stamp else len(set(own_seeds)) > 1)
        cursor = Cursor(run.loader, seeds, self._settings.exact,
                        functools.partial(run.not_exact, this_rank_only=True))
        run.batches.order = CursorOrder(run.batches, cursor,
                                        None if run.by_epoch else run.pass_begins)
        if self._settings.exact:
            run.batches.seeds = seeds
            if run.resumed and run.ranks.size > 2:
                run.listen(BucketWarmup(lambda: self.collector.carrier))
            run.listen(Reseeder(run, seeds))
        for sampler in cursor.samplers:
            if hasattr(sampler, 'skip_iter_at_epoch_x'):
                # Skipping is ours now. A project's own hook would skip a second time.
                sampler.skip_iter_at_epoch_x(0)
                run.patches.set(sampler, 'skip_iter_at_epoch_x', _ignore_skip)
        return cursor

    def _say_fresh_start(self, run: Run) -> None:
        if self._settings.automatic:
            weights = f', with weights from {run.load_from}' if run.load_from else ''
            reason = self.choice.reason or f'there is no checkpoint in {self._settings.folder}'
            run.say(f'Starting at iteration 0{weights}: {reason}.')

    def _say_resumed(self, run: Run, restorer: Restorer) -> None:
        choice = self.choice
        self.already_saved = (restorer.stamp is not None and restorer.stamp.writer == KEY
                              and not choice.new_line and not restorer.renumbered)
        if not self._is_over(run, restorer):
            ignored = ('; load_from is ignored because this run has checkpoints'
                       if run.load_from else '')
            first = ', with the validation that was due' if run.validation_pending else ''
            run.say(f'Resuming at {run.position}{first} from {choice.path}, because '
                    f'{choice.reason}{ignored}.')

    def _is_over(self, run: Run, restorer: Restorer) -> bool:
        stamp = restorer.stamp or ResumeMeta(ended='finished' if run.complete else None)
        unit, was, now = (('iterations', stamp.max_iters, run.max_iters) if run.max_epochs is None
                          else ('epochs', stamp.max_epochs, run.max_epochs))
        extended = self._extended = was is not None and now > was
        if extended:
            run.say(f'The schedule was extended from {was} to {now} {unit}.')
        ended = stamp.ended
        if not ended or extended or (self.choice.explicit and not run.complete):
            return False
        self.ended_before = ended
        if self._last_status.get('closing') and self._settings.supervised:
            run.say(f'This run was {ended} at {run.position}, but its closing hooks did not get '
                    'to their end, so they run again.')
            return True
        way_on = 'extend its schedule' + ('' if run.complete else
                                          f', or resume from {self.choice.path} by name')
        over = (f'This run was already {ended} at {run.position}, so nothing is trained. To go '
                f'on, {way_on}; to start over, use another work dir.')
        edited = list(restorer.edits) or ['the seed'] * (
            None not in (self._typed_seed, stamp.launch_seed)
            and self._typed_seed != stamp.launch_seed)
        if edited and self._settings.automatic:
            raise ResumeError(f'The config has been edited: {name_some(edited)}. {over}')
        run.nothing_to_do = True
        run.say(over)
        return True

    def _check(self, run: Run, inexact: list[str]) -> None:
        self.collector.check_owners()
        reasons, loader = inexact if self._settings.exact else [], run.loader
        if isinstance(loader.dataset, IterableDataset):
            reasons.append(f'{type(loader.dataset).__name__} is an IterableDataset, so a resume '
                           'reads and drops the batches already trained, and finds its place only '
                           'if the stream repeats itself, with as many workers')
        elif loader.batch_sampler is None and self._settings.exact:
            reasons.append('with batch_size=None, samples cannot be seeded')
        if not getattr(loader, 'in_order', True):
            reasons.append('with in_order=False, a resume may repeat or miss a few batches')
        if self._settings.exact:
            reasons += [f'{name} mixes in samples that its worker loaded earlier'
                        for name in caching_transforms(loader.dataset)]
            if on_accelerator(run.device) and not torch.are_deterministic_algorithms_enabled():
                reasons.append('CUDA kernels are not set to be deterministic')
        run.not_exact(*(reason for rank in run.ranks.gather(reasons) for reason in rank))

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if self._old_lr is not None and run.optimizers:
            run.say(f'The schedule has changed: the learning rate was {self._old_lr:.6g} in the '
                    f'checkpoint and is now {run.optimizers[0].param_groups[0]["lr"]:.6g}.')
            self._old_lr = None

    def on_stock_save(self, run: Run, meta: dict[str, Any]) -> None:
        self.stock_file_lacks_state |= self.collector.stamp_stock(meta)


def _ignore_skip(*args: Any, **kwargs: Any) -> None: ...

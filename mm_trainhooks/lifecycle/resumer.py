"""Starts a launch at the right place: chooses a checkpoint, loads it, and says why."""
from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .. import files
from ..checkpoints.catalog import Catalog
from ..checkpoints.choosing import IN_MEMORY, Choice, Chooser
from ..checkpoints.format import KEY, LAST_MODEL, MODEL_FOLDER
from ..checkpoints.lock import FolderLock
from ..checkpoints.reading import UnusableCheckpointError
from ..checkpoints.weights import name_some, nonfinite, nonfinite_in
from ..data.cursor import Cursor
from ..data.datasets import caching_transforms
from ..data.seeding import Seeds
from ..patching import Patches
from ..run import Checkpoint, Listener, ResumeError, Run, Step
from ..stopping import status
from .buckets import BucketWarmup
from .collector import Collector
from .reseeder import Reseeder
from .restorer import Restorer
from .settings import Settings


class Resumer(Listener):
    collector: Collector
    choice: Choice

    def __init__(self, run: Run) -> None:
        self._settings = run.shared(Settings)
        self._patches = Patches()
        self._catalog: Catalog | None = None
        self._restorer: Restorer | None = None
        self._inexact: list[str] = []
        self._last_status: dict[str, Any] = {}
        self._old_lr: float | None = None
        self.locks: list[FolderLock] = []
        self.damaged: set[Path] = set()
        self.stock_file_lacks_state = False
        # Whether the file resumed from is ours, and stands for the run as it now is.
        self.already_saved = False
        self.ended_before: str | None = None

    def on_prepare(self, run: Run) -> None:
        loaded = run.state.already_loaded()
        own_seeds = run.ranks.all_gather(run.seed)
        chosen: list[Choice] = []

        def choose() -> Choice:
            chosen.append(self._choose(run, loaded))
            return replace(chosen[0], checkpoint=None)  # each rank reads the file for itself

        shared = run.ranks.decide(choose)
        self.choice = choice = chosen[0] if chosen else shared
        if choice.path == IN_MEMORY:
            choice.checkpoint = loaded
        elif choice.path and choice.checkpoint is None:
            choice.checkpoint = run.read_checkpoint(choice.path, verify=False)
        run.resumed = choice.checkpoint is not None
        self._last_status = run.ranks.decide(lambda: status.read(run.work_dir))
        self._take_over_data(run, own_seeds)
        self.collector = Collector(run, choice.line)

    def _choose(self, run: Run, loaded: Checkpoint | None) -> Choice:
        if self._settings.supervised:
            self._claim_folders(run)
        folders = {self._settings.folder: [], **run.state.stock_folders()}
        if (run.work_dir / MODEL_FOLDER).is_dir():
            folders[run.work_dir / MODEL_FOLDER] = [LAST_MODEL]
        self._catalog = Catalog(folders)
        self.damaged = {Path(problem.args[0]) for problem in self._catalog.unreadable}
        chooser = Chooser(self._catalog, run.work_dir, lambda path: self._read(run, path), run.warn)
        asked, path = run.state.requested()
        if run.left_off == 'suspended' or (run.left_off and self._settings.automatic):
            choice = chooser.newest()
            if choice.path is None:
                raise ResumeError('Training failed earlier, which may have left this runner half '
                                  'updated, and there is no checkpoint. Build a new runner.')
            return choice
        if loaded is not None:
            if run.left_off:
                run.warn('Training failed earlier, perhaps after an update that is now repeated.')
            return chooser.already_loaded(loaded['meta'])
        if asked and path:
            return chooser.named(path)
        return chooser.newest() if asked or self._settings.automatic else chooser.from_scratch()

    def _claim_folders(self, run: Run) -> None:
        for folder in dict.fromkeys(path.resolve()
                                    for path in (run.work_dir, self._settings.folder)):
            self.locks.append(FolderLock(folder))
            if self.locks[-1].supported:
                files.remove_partials(folder)
            else:
                run.warn(f'{folder} is on a file system without locks, so nothing prevents a '
                         'second job from using it.')

    def _read(self, run: Run, path: str) -> Checkpoint:
        try:
            checkpoint = run.read_checkpoint(path)
            if 'iter' not in (checkpoint.get('meta') or {}) or 'state_dict' not in checkpoint:
                raise UnusableCheckpointError(path, 'it holds no position; use it as load_from')
            if 'optimizer' not in checkpoint and run.optimizers:
                raise UnusableCheckpointError(path, 'it has no optimizer state')
            names = nonfinite_in(checkpoint, set(nonfinite(run.model.state_dict())))
            if names:
                raise UnusableCheckpointError(path, f'its weights are not finite: '
                                                    f'{name_some(names)}')
        except UnusableCheckpointError:
            self.damaged.add(Path(path))
            raise
        return checkpoint

    def _take_over_data(self, run: Run, own_seeds: list[int]) -> None:
        checkpoint = self.choice.checkpoint
        meta = checkpoint['meta'] if checkpoint else {}
        stamp = meta.get(KEY) or {}
        seed = stamp.get('seed', meta.get('seed'))
        seed = own_seeds[0] if seed is None else int(seed)
        if not run.state.prepare(checkpoint, seed) and seed != own_seeds[0]:
            run.say(f'This launch has seed {own_seeds[0]}, and the run goes on with its own, '
                    f'{seed}. If the dataset draws random numbers when it is built (CBGSDataset '
                    f'is taken care of), launch with seed {seed} to stay bit-exact.')
        seeds = Seeds(seed, run.ranks.rank,
                      stamp.get('steps_differ_by_rank', len(set(own_seeds)) > 1))
        run.cursor = Cursor(run.loader, seeds, self._settings.exact, run.logger.warning)
        if self._settings.exact:
            run.seeds = seeds
            if run.resumed and run.ranks.size > 2:
                run.listen(BucketWarmup())
            run.shared(Reseeder)
        for sampler in run.cursor.samplers:
            if hasattr(sampler, 'skip_iter_at_epoch_x'):
                # Skipping is ours now. A project's own hook would skip a second time.
                sampler.skip_iter_at_epoch_x(0)
                self._patches.set(sampler, 'skip_iter_at_epoch_x', _ignore_skip)

    def on_load(self, run: Run) -> None:
        choice = self.choice
        if choice.checkpoint is None or choice.path is None:
            if self._settings.automatic:
                weights = f', with weights from {run.load_from}' if run.load_from else ''
                run.say(f'Starting at iteration 0{weights}: there is no checkpoint in '
                        f'{self._settings.folder}.')
            return
        self._restorer = restorer = Restorer(run, self.collector, choice.checkpoint, choice.path)
        choice.checkpoint = None
        restorer.restore(self._catalog)
        self._inexact = restorer.inexact
        self.already_saved = (restorer.stamp.get('writer') == KEY and not choice.new_line
                              and not restorer.renumbered)
        if not self._last_status and run.work_dir != self._settings.folder == Path(
                choice.path).parent and self._settings.automatic:
            run.warn(f'This work dir is new, and goes on with the run in out_dir, '
                     f'{self._settings.folder}. Another experiment needs an out_dir of its own.')
        if not self._is_over(run, restorer):
            ignored = ('; load_from is ignored because this run has checkpoints'
                       if run.load_from else '')
            first = ', with the validation that was due' if run.validation_pending else ''
            run.say(f'Resuming at {run.position}{first} from {choice.path}, because '
                    f'{choice.reason}{ignored}.')

    def _is_over(self, run: Run, restorer: Restorer) -> bool:
        stamp = restorer.stamp
        unit, key, now = (('epochs', 'max_epochs', run.max_epochs) if run.max_epochs is not None
                          else ('iterations', 'max_iters', run.max_iters))
        extended = now > stamp.get(key, now)
        if extended:
            run.say(f'The schedule was extended from {stamp[key]} to {now} {unit}.')
        if extended or restorer.new_schedule:
            self._old_lr = restorer.saved_lr
        ended = stamp.get('ended') if stamp else 'finished' if run.complete else None
        if not ended or extended or (self.choice.explicit and not run.complete):
            return False
        self.ended_before = ended
        if self._last_status.get('closing') and self._settings.supervised:
            run.say(f'This run was {ended} at {run.position}, but its closing hooks did not get '
                    'to their end, so they run again.')
            return True
        run.nothing_to_do = True
        way_on = 'extend its schedule' + ('' if run.complete else
                                          f', or resume from {self.choice.path} by name')
        run.say(f'This run was already {ended} at {run.position}, so nothing is trained. To go '
                f'on, {way_on}; to start over, use another work dir'
                + ('.' if self._settings.folder == run.work_dir else ' and out_dir.'))
        return True

    def on_started(self, run: Run) -> None:
        if self._restorer is not None:
            run.replay_missed_switches()
            self._restorer.restore_parts()  # hooks often set their state up in before_train
        self.collector.check_owners()
        self._say_what_is_not_exact(run)

    def _say_what_is_not_exact(self, run: Run) -> None:
        reasons, loader = self._inexact if self._settings.exact else [], run.loader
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
            if run.device.type == 'cuda' and not torch.are_deterministic_algorithms_enabled():
                reasons.append('CUDA kernels are not set to be deterministic')
        if reasons:
            run.warn(f'Not bit-exact: {"; ".join(reasons)}.')

    def on_epoch_begun(self, run: Run) -> None:
        # The hooks have now seen the start of this epoch twice. They needed to, to set up
        # pipelines and rates; what they did to saved state, such as an EMA swap, is undone.
        begun_before = run.position.inner_iter if run.by_epoch else run.position.iter
        if self._restorer is not None and begun_before:
            self._restorer.restore_again()
        self._restorer = None

    def on_step_outputs(self, run: Run, step: Step) -> None:
        if self._old_lr is not None and run.optimizers:
            run.say(f'The schedule has changed: the learning rate was {self._old_lr:.6g} in the '
                    f'checkpoint and is now {run.optimizers[0].param_groups[0]["lr"]:.6g}.')
            self._old_lr = None

    def on_stock_save(self, run: Run, meta: dict[str, Any]) -> None:
        self.stock_file_lacks_state |= self.collector.stamp_stock(meta)

    def on_close(self, run: Run) -> None:
        self._restorer = None
        self._patches.undo()
        while self.locks:
            self.locks.pop().release()


def _ignore_skip(*args: Any, **kwargs: Any) -> None: ...

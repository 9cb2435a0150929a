"""`SafeValidationHook` on MMEngine."""
from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from pathlib import Path
from typing import Any, Callable, Iterator

from mmengine.dist import collect_results
from mmengine.hooks import CheckpointHook, LoggerHook, ParamSchedulerHook, RuntimeInfoHook
from mmengine.runner import Runner, ValLoop

from ...base.arguments import is_url
from ...base.patching import Patches, class_names
from ...logs.resumer import LogResumer
from ...run.metrics import Metric, Metrics, Scores
from ...run.protocol import Run
from ...run.state import Checkpoint
from ...validation import code, objects, pending_files
from ...validation.adapter import Adapter, OtherBatches, Trial
from ...validation.logbook import numbers_in
from ...validation.records import Validation
from ...validation.scorer import Scorer
from . import back_ends, internals
from .metrics import EngineMetrics, name_of

# These only report the scores, so they can be given them later.
_REPORTERS = (RuntimeInfoHook, LoggerHook, CheckpointHook)
_TAKE_PAST_STEPS = {'LocalVisBackend', 'TensorboardVisBackend', 'MLflowVisBackend',
                    'ClearMLVisBackend', 'AimVisBackend'}
_HUB_READS = {'get_scalar', 'get_info', 'pop_info', 'log_scalars', 'runtime_info'}
_OF_SCORES = ('val', 'best')  # how their keys begin in the message hub
_OF_A_NEW_BEST = (*_OF_SCORES, 'last_ckpt', 'keep_ckpt_ids')


def _may_be_a_score(key: dis.Instruction, _: dis.Instruction) -> bool:
    return (key.opname != 'LOAD_CONST' or not isinstance(key.argval, str)
            or key.argval.startswith(_OF_SCORES))


def _reads_scores(functions: list[Any]) -> bool:
    return code.any_use(functions, _HUB_READS, _may_be_a_score)


def _saves_best(hook: Any) -> bool:
    return isinstance(hook, CheckpointHook) and bool(hook.save_best)


class EngineAdapter(Adapter):
    _scorer: Scorer

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runner = run.runner
        self._metrics: EngineMetrics = run.shared(Metrics)  # type: ignore[assignment]
        self._marks: dict[int, Any] = {}  # of each metric, before the prediction
        self._reporters: list[Any] = []
        self._empty_loader = Patches()
        # A hook's last checkpoint at the time that it saved a candidate with the optimizer.
        self._whole_after: dict[Any, str | None] = {}

    def attach(self, scorer: Scorer) -> None:
        self._scorer, patches = scorer, self._run.patches
        if not hasattr(self._metrics.evaluator, 'evaluate'):
            return
        patches.wrap(self._runner.val_loop, 'run', self._validate)
        patches.wrap_method(self._metrics.evaluator, 'evaluate', self._evaluate)
        self._reporters = [hook for hook in self._run.hooks if isinstance(hook, _REPORTERS)]
        for hook in self._reporters:
            patches.wrap(hook, 'after_val_epoch', functools.partial(self._report, hook))

    # Where the metrics run.

    def _validate(self, stock_run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        patches, loop = Patches(), self._runner.val_loop
        self._marks, self._mark_of_training = {}, None
        if self._scorer.kept_work is not None:
            self._empty_loader.set(loop, 'dataloader', OtherBatches(loop.dataloader, ()))
        elif self._run.batches.seeds and type(loop).run is ValLoop.run:
            patches.wrap(loop, 'run_iter', self._run_iter)
        for metric in self._metrics.all:
            if hasattr(metric, 'process'):
                patches.wrap_method(metric, 'process', functools.partial(self._process, metric))
        try:
            return stock_run(*args, **kwargs)
        finally:
            self._empty_loader.undo()
            patches.undo()

    def _run_iter(self, run_iter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._mark_of_training is None:
            self._mark_of_training = self._mark_training()
        return run_iter(*args, **kwargs)

    def _process(self, metric: Any, process: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if id(metric) not in self._marks:
            self._marks[id(metric)] = objects.marks(metric)
        return process(*args, **kwargs)

    def _evaluate(self, stock_evaluate: Callable[..., Scores], *args: Any, **kwargs: Any) -> Scores:
        run, scorer, patches = self._run, self._scorer, Patches()
        if scorer.kept_work is not None and run.stage is None:
            self._empty_loader.undo()  # a hook may go on to validate by itself
            return self._score_now(scorer.kept_work, False)
        internals.replace_collection(patches, lambda part, size, tmpdir=None: scorer.ranks.collect(
            part, size))
        try:
            with scorer.ranks.meeting_before_collectives():
                # A hook that evaluates by itself wants the scores at once.
                if not run.validating or run.stage is not None or self._runs_in_the_trainer():
                    return stock_evaluate(*args, **kwargs)
                work = self._collect(*args, **kwargs)
        finally:
            patches.undo()
        try:
            if scorer.ranks.share(bool(work)) and not scorer.must_wait():
                scorer.score_later(work)
                return {}
            return self._score_now(work, self._prediction_left_no_trace(
                has_losses=bool(getattr(self._runner.val_loop, 'val_loss', None))))
        finally:
            for metric in self._metrics.all:
                metric.results.clear()

    def _score_now(self, work: list[tuple[Metric, Any]], keep: bool) -> Scores:
        run, scorer = self._run, self._scorer
        scores = scorer.score_now(work, keep)
        if scorer.failure:
            validation = scorer.validation
            self._metrics.do_without_scores(
                run.patches, lambda: run.validating and scorer.validation is validation)
        return scores

    def _runs_in_the_trainer(self) -> bool:
        own = self._metrics.with_own_evaluate()
        if own is not None:
            return self._scorer.runs_in_the_trainer([], '', (
                f'{type(own).__name__} has an `evaluate` of its own, which may hold collectives'))
        reasons = [f'{name_of(metric)} keeps `{name}` beside its `results`'
                   for metric in self._metrics.all if id(metric) in self._marks
                   for name in objects.changed(metric, self._marks[id(metric)])]
        return self._scorer.runs_in_the_trainer(
            self.metrics_of(self._scorer.validation), 'compute_metrics', next(iter(reasons), None))

    def _collect(self, size: int) -> list[tuple[Metric, Any]]:
        work = []
        for metric in self._metrics.all:
            if self._metrics.has_failed(metric):
                self._scorer.validation.reason = f'RecoveryHook goes without {name_of(metric)}'
            else:
                results = collect_results(metric.results, size, metric.collect_device)
                work.append((self._metrics.as_function(metric), internals.to_cpu(results)))
        return work

    def metrics_of(self, validation: Validation) -> list[Metric]:
        return list(map(self._metrics.as_function, self._metrics.all))

    # Who reads the scores.

    def reader_of_scores(self) -> str | None:
        run, runner = self._run, self._runner
        for scheduler in run.schedulers:
            if getattr(scheduler, 'need_val_args', False):
                return f'{type(scheduler).__name__} reads them'
        for hook in run.hooks:
            if self._needs_scores(hook):
                return f'{type(hook).__name__} reads them'
            if _saves_best(hook) and (is_url(str(hook.out_dir)) or (
                    type(runner).save_checkpoint is not Runner.save_checkpoint)):
                return 'the best checkpoint is not saved as a plain local file'
            if _saves_best(hook) and not (run.resumes_itself or run.state.stock_saves_are_whole):
                return 'the checkpoints hold objects, so the best score cannot be added later'
        if type(runner.val_loop).run is not ValLoop.run:
            return f'{type(runner.val_loop).__name__} has a `run` of its own'
        for kind in dict.fromkeys(map(type, (runner, run.loop, runner.optim_wrapper,
                                             *run.schedulers, *run.model.modules()))):
            functions = code.of_class(kind)
            if _reads_scores(functions) or code.any_use(
                    functions, {'val_loop'}, lambda following, _: following.argval == 'run'):
                return f'{kind.__name__} may read them'
        logs = run.find(LogResumer)
        for backend in back_ends.of(runner.visualizer).values():
            if not class_names(backend) & _TAKE_PAST_STEPS and not (
                    'WandbVisBackend' in class_names(backend) and logs and logs.trackers):
                return f'{type(backend).__name__} may refuse a step that is in the past'
        return self._reader_of_the_metric([self._metrics.evaluator, *self._metrics.all],
                                          {'val_evaluator', 'evaluator'})

    def _needs_scores(self, hook: Any) -> bool:
        functions = code.of_hook(hook)
        names = code.names(functions)
        if names & {'val_loop', 'val_evaluator'} and names & {'evaluate', 'run'}:
            return True  # it validates by itself, with the same metrics
        if _reads_scores(functions) or code.mentions_the_best_file(functions):
            return True
        if hook in self._reporters:
            return bool(code.called_from(hook, ['after_val_epoch']))
        method = inspect.unwrap(hook.after_val_epoch)
        return (getattr(method, '__func__', None) is not ParamSchedulerHook.after_val_epoch
                and code.uses_arguments_after(method, 2))

    # The scores come late.

    def _report(self, hook: Any, stock: Callable[..., None], runner: Runner,
                metrics: Scores | None = None) -> None:
        scorer = self._scorer
        if scorer.deferred:
            scorer.validation.context['losses'] = numbers_in(metrics or {})
            if _saves_best(hook):
                self._save_candidate(hook)
            return
        if _saves_best(hook) and metrics:
            unknown = [key for key in hook.key_indicators if key not in ('auto', *metrics)]
            for key in unknown:
                self.warn_of_unknown_key(key, metrics)
            metrics = {**metrics, **dict.fromkeys(unknown)}  # the hook skips a score of None
        stock(runner, metrics=metrics)

    def _candidate(self, hook: CheckpointHook) -> str:
        return f'candidate_{list(filter(_saves_best, self._reporters)).index(hook)}.pth'

    def _adds_a_checkpoint(self, hook: CheckpointHook) -> bool:
        """With a new best, stock saves an ordinary checkpoint too, and its resume starts there."""
        step = self._runner.epoch if hook.by_epoch else self._runner.iter
        last = getattr(hook, 'last_ckpt', None)
        return (not self._run.resumes_itself and last is not None
                and Path(last) != Path(hook.out_dir, hook.filename_tmpl.format(step)))

    def _save_candidate(self, hook: CheckpointHook) -> None:
        """Saves what the hook would save now if these scores were the best."""
        runner, folder = self._runner, self._scorer.folder(self._scorer.validation)
        whole = self._adds_a_checkpoint(hook)
        self._whole_after[hook] = hook.last_ckpt if whole else None
        try:
            if self._run.ranks.is_main:
                folder.mkdir(parents=True, exist_ok=True)
            runner.save_checkpoint(str(folder), filename=self._candidate(hook),
                                   save_optimizer=whole and hook.save_optimizer,
                                   save_param_scheduler=whole and hook.save_param_scheduler,
                                   meta=dict(epoch=runner.epoch, iter=runner.iter), by_epoch=False)
        except OSError as error:  # stock would not have written unless they are the best
            self._whole_after[hook] = None
            self._run.warn(f'These weights cannot become the best checkpoint: {error}')

    @contextlib.contextmanager
    def as_at(self, validation: Validation) -> Iterator[None]:
        loop = self._run.loop
        now, (iteration, epoch, _) = (loop.iter, loop.epoch), validation.context['position']
        internals.set_counters(loop, iteration, epoch if self._run.by_epoch else loop.epoch)
        try:
            yield
        finally:
            internals.set_counters(loop, *now)

    def deliver(self, validation: Validation, scores: Scores, folder: Path) -> None:
        metrics, patches = {**scores, **validation.context.get('losses', {})}, Patches()
        self._metrics.do_without_scores(patches, lambda: bool(self._scorer.failure))
        try:
            for hook in self._reporters:
                with self._saving_candidate(hook, folder):
                    self._run.call('after_val_epoch', functools.partial(
                        hook.after_val_epoch, self._runner, metrics=metrics))
        finally:
            patches.undo()

    @contextlib.contextmanager
    def _saving_candidate(self, hook: Any, folder: Path) -> Iterator[None]:
        """In here, a CheckpointHook saves the weights that were scored and not the live ones."""
        if not _saves_best(hook):
            yield
            return
        run, patches, saved, source = self._run, Patches(), [], folder / self._candidate(hook)

        def save(out_dir: str, filename: str, *args: Any, save_optimizer: bool = True,
                 save_param_scheduler: bool = True, **kwargs: Any) -> None:
            def edit(checkpoint: Checkpoint) -> None:
                self._note_scores(checkpoint)
                for part, wanted in (('optimizer', save_optimizer),
                                     ('param_schedulers', save_param_scheduler)):
                    if not wanted:
                        checkpoint.pop(part, None)

            if run.ranks.is_main:
                saved.append(Path(out_dir, filename))
                pending_files.save_edited(run, source, saved[-1], edit)

        patches.set(self._runner, 'save_checkpoint', save)
        # It adds no ordinary checkpoint if it has one of that step, or a later one by now.
        before = self._whole_after.pop(hook, None)
        if not (before and before == hook.last_ckpt and source.is_file()):
            patches.set(hook, 'last_ckpt', None)
        try:
            yield
        finally:
            patches.undo()
        # Stock's own resume learns the best score from the last checkpoint.
        last = self._runner.message_hub.get_info('last_ckpt')
        if (saved and last and not run.resumes_itself and Path(last) not in saved
                and Path(last).is_file()):
            pending_files.save_edited(run, Path(last), Path(last), self._note_scores)

    def _note_scores(self, checkpoint: Checkpoint) -> None:
        hub, saved = self._runner.message_hub, checkpoint.get('message_hub', {})
        for part, live in (('log_scalars', hub.log_scalars), ('runtime_info', hub.runtime_info)):
            news = {key: value for key, value in live.items() if key.startswith(_OF_A_NEW_BEST)}
            saved.get(part, {}).update(news)
            saved.get('resumed_keys', {}).update(dict.fromkeys(news, True))

    # The check before training.

    def trials(self) -> list[Trial]:
        run, loop = self._run, self._runner.val_loop
        if loop is None or type(loop).run is not ValLoop.run or (
                run.loop.val_begin > (run.max_epochs or run.max_iters)):
            return []

        def predict(batches: list[Any]) -> None:
            patches = Patches()
            patches.set(self._runner, 'call_hook', lambda *args, **kwargs: None)
            for metric in self._metrics.all:
                if code.may_write_files(metric, 'process'):  # that could not be undone
                    patches.set(metric, 'process', lambda *args, **kwargs: None)
            try:
                self._runner.model.eval()
                for number, batch in enumerate(batches):
                    loop.run_iter(number, batch)
            finally:
                patches.undo()

        return [Trial(loop.dataloader, predict, [vars(loop), vars(loop.evaluator)])]

"""SafeValidationHook with what only MMEngine has: several metrics, the message hub, `val()`."""
import os
import shutil
import signal
from pathlib import Path

from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, EMAHook, Hook
from mmengine.registry import METRICS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import toy
from harness.jobs import wait_for
from harness.validating import (
    RESUME,
    SAFE,
    assert_same_as_without_the_hook,
    drive,
    load,
    logged_scores,
    open_gates,
    plan,
    validating,
    without_the_hook,
)
from mm_trainhooks.stacks.engine.run import ATTACHED
from mm_trainhooks.validation.adapter import Adapter


@METRICS.register_module()
class CountsItsCalls(BaseMetric):
    default_prefix, calls, of_all = 'counted', 0, 0

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, _):
        self.calls += 1
        CountsItsCalls.of_all += 1
        return {'calls': self.calls, 'of_all': self.of_all, 'samples': len(self.results),
                'table': 'text'}


@METRICS.register_module()
class SumsAsItGoes(BaseMetric):
    default_prefix, total = 'summed', 0

    def process(self, data_batch, data_samples):
        self.total += sum(data_samples)

    def compute_metrics(self, _):
        total, self.total = self.total, 0
        return {'total': total}


def with_metric(kind, **more):
    return dict(val_evaluator=[dict(type='ToyMetric'), dict(type=kind)], **more)


def validate_afterwards(runner, train):
    def around():
        train()
        toy.record('own_validation', scores=runner.val())

    drive(runner, around)


def test_several_metrics_reach_tensorboard_at_their_own_steps(tmp_path):
    back_ends = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]
    job = validating(tmp_path, dict(gated=[12]), loop='iter', drive=validate_afterwards,
                     config=with_metric('CountsItsCalls', visualizer=dict(
                         type='Visualizer', vis_backends=back_ends)))
    job.launch(at={18: open_gates})
    assert [(row['step'], row['counted/calls'], row['counted/samples'])
            for row in logged_scores(job)[:3]] == [(12, 1, 10), (24, 2, 10), (36, 3, 10)]
    events = EventAccumulator(str(job.work_dir / 'run/vis_data')).Reload()
    assert [(each.step, each.value) for each in events.Scalars('counted/calls')][:3] == [
        (12, 1), (24, 2), (36, 3)]
    scores = job.events('own_validation')[0]['scores']
    assert scores['counted/calls'] == scores['counted/of_all'] == 4


def test_a_metric_with_state_beside_its_results_runs_in_the_trainer(tmp_path):
    job = validating(tmp_path, None, [SAFE], epochs=2, config=with_metric('SumsAsItGoes'))
    assert 'SumsAsItGoes (summed) keeps `total` beside its `results`' in job.launch().log
    assert_same_as_without_the_hook(job)


def test_a_missing_score_is_not_filled_in_from_the_validation_before(tmp_path):
    def break_process(runner):
        type(runner.val_loop.evaluator.metrics[0]).process = lambda *args: 1 / 0

    job = validating(tmp_path, dict(killed=[24]), [RESUME, SAFE, dict(type='RecoveryHook')],
                     config=with_metric('CountsItsCalls'))
    job.launch(at={30: break_process})
    rows = [line for line in (job.work_dir / 'run/vis_data/scalars.json').read_text().splitlines()
            if 'counted/calls' in line]
    assert ['toy/accuracy' in row for row in rows] == [True, False, False]


def test_a_prediction_that_changes_the_model_is_repeated_after_a_stop(tmp_path):
    job = validating(tmp_path, plateau=True, epochs=2, net='harness.validating.Remembering')
    launch = job.start(env=plan(gated=[12]))
    wait_for(lambda: job.events('metric'))
    os.kill(launch.pids[0], signal.SIGTERM)
    launch.wait(75)
    assert 'were kept' not in job.launch().log
    assert job.result == without_the_hook(job).result


def resume_points(job):
    """What stock's `--resume` would find in each ordinary checkpoint."""
    found = {'last': Path((job.work_dir / 'last_checkpoint').read_text()).name}
    for path in job.work_dir.glob('*.pth'):
        saved = load(path)
        info = saved['message_hub']['runtime_info']
        found[path.name] = (toy.digest(saved['state_dict'].values()), sorted(saved),
                            saved['meta']['iter'], info['best_score'], Path(info['best_ckpt']).name,
                            Path(info['last_ckpt']).name)
    return found


def test_a_new_best_is_also_where_the_stacks_own_resume_starts(tmp_path):
    def end(runner):
        raise SystemExit  # the pending scores still come

    jobs = [validating(tmp_path / str(len(hooks)), None, hooks, loop='iter', stock_checkpoints=20)
            for hooks in ([], [SAFE])]
    for job in jobs:
        job.launch(at={26: end})
    assert resume_points(jobs[1]) == resume_points(jobs[0])
    assert resume_points(jobs[1])['last'] == 'iter_24.pth'


def test_training_waits_if_a_late_best_score_could_not_be_added_to_a_checkpoint(tmp_path):
    def put_an_object(runner):
        runner.message_hub.update_info('thing', Harmless())

    job = validating(tmp_path, None, [SAFE], epochs=1)
    assert 'because the checkpoints hold objects' in job.launch(at={1: put_an_object}).log


class ReadsTheHub(Hook):
    def before_train_epoch(self, runner):
        self._look(runner.message_hub)

    def _look(self, hub):
        hub.get_scalar('val/toy/accuracy')


class ReadsAConfiguredKey(Hook):
    def after_val(self, runner):
        runner.message_hub.get_info(self.key)


class CopiesTheBestFile(Hook):
    def after_train_epoch(self, runner):
        return runner.work_dir + '/best_*.pth'


class OwnBest(CheckpointHook):
    def _save_best_checkpoint(self, runner, metrics):
        pass


class KeepsTheResultFile(Hook):
    def after_val_epoch(self, runner, metrics=None):
        shutil.copy('results.json', f'results_{runner.epoch}.json')


class ReweightsClasses(Hook):
    def before_train_epoch(self, runner):
        runner.model.class_weights = runner.val_evaluator.metrics[0].recalls


class Harmless(Hook):
    def after_train_iter(self, runner, **_):
        runner.message_hub.get_scalar('train/loss')

    def after_val_epoch(self, runner, metrics=None):
        runner.model.train()

    def after_train(self, runner):
        runner.message_hub.get_info('best_ckpt')


def test_which_hooks_make_training_wait(tmp_path):
    def ask(runner):
        adapter = getattr(runner, ATTACHED).shared(Adapter)
        for hook in (ReadsTheHub(), ReadsAConfiguredKey(), CopiesTheBestFile(), OwnBest(),
                     EarlyStoppingHook('toy/accuracy'), KeepsTheResultFile(), ReweightsClasses(),
                     Harmless(), EMAHook()):
            runner.hooks.append(hook)
            toy.record('reader', reason=adapter.reader_of_scores())
            runner.hooks.pop()
        raise SystemExit

    job = validating(tmp_path)
    job.launch(at={1: ask})
    assert [each['reason'] for each in job.events('reader')] == [
        *(f'{name} reads them' for name in ('ReadsTheHub', 'ReadsAConfiguredKey',
                                            'CopiesTheBestFile', 'OwnBest', 'EarlyStoppingHook')),
        'KeepsTheResultFile may read the files of a metric',
        'ReweightsClasses may read the attributes of a metric', None, None]

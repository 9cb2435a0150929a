import importlib
import re
import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import STACK, Job
from mm_trainhooks.hooks.information_writer import _describe

HOOKS = [dict(type='AutoResumeHook'), dict(type='InformationWriter')]
EPOCH_TAG = 'train/{}' if STACK == 'engine' else 'train/{}_epoch'


@pytest.fixture
def tensorboard():
    importlib.import_module('torch.utils.tensorboard')  # once, and not in each job
    if STACK == 'engine':
        return dict(visualizer=dict(type='Visualizer',
                                    vis_backends=[dict(type='TensorboardVisBackend')]))
    return dict(log_config=dict(interval=4, hooks=[dict(type='TextLoggerHook'),
                                                   dict(type='TensorboardLoggerHook')]))


def scalars(job, tag):
    found = []
    for path in job.work_dir.rglob('events.out.tfevents.*'):
        events = EventAccumulator(str(path)).Reload()
        if tag in events.Tags()['scalars']:
            found += [(event.step, event.value) for event in events.Scalars(tag)]
    return sorted(found)


def assert_curve(found, steps, values):
    assert [step for step, _ in found] == list(steps)
    assert [value for _, value in found] == pytest.approx(values, rel=1e-5)


def test_event_files_hold_batches_rates_and_epoch_means_across_resumes(tmp_path, loop, tensorboard):
    job = Job(tmp_path, loop=loop, hooks=HOOKS, config=tensorboard)
    for stop in (5, 12, 17):
        job.launch(at={stop: 'SIGTERM'}, expect=75)
    log = job.launch().log
    losses = [step['loss'] for step in job.steps]
    means = [statistics.mean(losses[first:first + 12]) for first in (0, 12, 24)]
    assert_curve(scalars(job, 'train_batch/loss'), range(1, 37), losses)
    assert_curve(scalars(job, EPOCH_TAG.format('loss_cls')), (12, 24, 36), means)
    rates = dict(scalars(job, 'lr'))
    assert [rates[step['iter'] + 1] for step in job.steps] == pytest.approx(
        [step['lr'] for step in job.steps])
    assert f'means: loss{"" if STACK == "engine" else "_cls"} {means[1]:.4g}' in log
    place = r'\[2/3\]\[8/12\]' if loop == 'epoch' else r'\[20/36\]'
    window = f'{statistics.mean(losses[16:20]):.4g}'  # it began before the stop
    assert re.search(rf'Train {place}  loss\w* {window}  loss\w* {window}  lr \S+  data \S+ ms  '
                     r'step \S+ m?s  \S+ left\n', log)


def test_the_timer_writes_to_the_back_ends_too(tmp_path, tensorboard):
    job = Job(tmp_path, epochs=9, validate=False, stock_checkpoints=None, config=tensorboard,
              hooks=[dict(type='AutoResumeHook'), dict(type='IterationTimer')])
    job.launch(at={103: 'SIGTERM'}, expect=75)
    (step, seconds), = scalars(job, 'timing/forward')
    assert step == 100 and seconds > 0


def test_epoch_means_cover_all_ranks(tmp_path):
    job = Job(tmp_path, hooks=HOOKS[1:], ranks=2, epochs=1, validate=False)
    log = job.launch().log
    mean = statistics.mean(step['loss'] for rank in (0, 1) for step in job.events('step', rank))
    assert re.findall(r'Epoch 1 means: loss\w* (\S+)', log) == [f'{mean:.4g}']


def test_a_loss_that_is_a_list_is_shown_for_each_head(tmp_path):
    job = Job(tmp_path, hooks=HOOKS[1:], epochs=1, net='harness.delays.TwoHeads')
    log = job.launch().log
    mean = statistics.mean(step['loss'] for step in job.steps)
    assert f'loss_cls {mean:.4g} [{mean / 4:.4g} {mean * 3 / 4:.4g}]' in log


def test_a_list_from_train_step_does_not_break_the_stacks_logger(tmp_path):
    def return_lists(runner, train):
        model = getattr(runner.model, 'module', runner.model)
        train_step = model.train_step

        def with_lists(*args, **kwargs):
            outputs = train_step(*args, **kwargs)
            outputs.get('log_vars', outputs)['loss_box'] = [1.0, 2.0, 4.0]
            return outputs

        model.train_step = with_lists
        train()

    log = Job(tmp_path, hooks=HOOKS[1:], epochs=1).launch(drive=return_lists).log
    assert 'loss_box 7 [1 2 4]' in log and 'loss_box: 7.0000' in log


def test_a_name_that_only_begins_like_a_head_keeps_its_place():
    means = {'loss': 3, 'loss/head0': 1, 'loss/head1': 2, 'loss/heading': 0.5}
    assert _describe(means) == 'loss 3 [1 2]  loss/heading 0.5'

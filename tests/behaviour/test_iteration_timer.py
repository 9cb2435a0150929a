"""IterationTimer and the report: delays are blamed on the right place, and time adds up."""
import json
import re
import sys
import time

import pytest
import torch

from harness import STACK, Job, delays
from mm_trainhooks import cli
from mm_trainhooks.timing.clock import PhaseClock
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings

RESUME, TIMER = dict(type='AutoResumeHook'), dict(type='IterationTimer')
ONE_EPOCH = dict(epochs=1, validate=False, stock_checkpoints=None)


def verdict(job):
    return findings(History(job.work_dir))[0]


@pytest.mark.parametrize('place, phase', [('loader', 'data'), ('forward', 'forward'),
                                          ('backward', 'backward')])
def test_a_delay_is_blamed_on_its_phase(tmp_path, loop, place, phase):
    job = Job(tmp_path, **delays.planted(place, hooks=[TIMER], loop=loop, **ONE_EPOCH))
    log = job.launch().log
    history = History(job.work_dir)
    assert verdict(job).culprit == phase
    assert history.means[phase] >= delays.SECONDS
    assert history.launch['steps'] == 11 and history.launch['samples'] == 44
    assert re.search(r'Timing of this launch: .* a step \(data .*forward .*backward .*optimizer .*'
                     r'samples/s; peak memory \d+ MiB', log)


@pytest.mark.parametrize('place, phase', [('loader', 'data'), ('forward', 'forward'),
                                          ('backward', 'backward')])
def test_a_slow_rank_is_named(tmp_path, place, phase):
    job = Job(tmp_path, **delays.planted(f'{place}@1', hooks=[TIMER], ranks=2, samples=96,
                                         **ONE_EPOCH))
    log = job.launch().log
    words = 'waiting for data' if phase == 'data' else phase
    assert log.count(f'Rank 1 holds the others up: {words} takes it') == 1
    assert verdict(job).culprit == 'rank 1'


def test_ranks_that_are_equally_slow_have_no_straggler(tmp_path):
    job = Job(tmp_path, **delays.planted('backward', hooks=[TIMER], ranks=2, samples=96,
                                         **ONE_EPOCH))
    assert 'holds the others up' not in job.launch().log
    assert verdict(job).culprit == 'backward'


@pytest.mark.long
def test_waiting_for_rank_0_to_save_is_no_part_of_a_step(tmp_path):
    def slow_storage():
        save = torch.save
        torch.save = lambda *args, **kwargs: (time.sleep(0.7), save(*args, **kwargs))[1]

    job = Job(tmp_path, **delays.planted('forward', hooks=[TIMER], ranks=2, samples=96, epochs=1,
                                         loop='iter', validate=False, stock_checkpoints=5))
    job.launch(before=slow_storage)
    assert verdict(job).culprit == 'forward'


def test_a_launch_that_times_no_step_leaves_the_verdict_alone(tmp_path):
    job = Job(tmp_path, **delays.planted('forward@1', hooks=[RESUME, TIMER], ranks=2, samples=96))
    job.launch(at={8: 'SIGTERM'}, expect=75)
    job.launch(at={10: 'raise'}, expect=1)
    assert len(History(job.work_dir).launches) == 2 and verdict(job).culprit == 'rank 1'


@pytest.mark.long
def test_the_sleep_between_passes_is_not_blamed_on_the_workers(tmp_path):
    def sleep_as_the_stock_runner_does():
        if STACK == 'legacy':
            sys.modules['mmcv.runner.iter_based_runner'].time = time

    job = Job(tmp_path, hooks=[TIMER], loop='iter', sampler='finite', samples=32, **ONE_EPOCH)
    job.launch(before=sleep_as_the_stock_runner_does)
    assert 'at the start of each pass' in verdict(job).advice


def test_a_loss_stays_with_its_step_when_the_device_reports_late(tmp_path):
    class Late:
        """Stands in for a GPU that is two steps behind."""

        steps = 0

        def mark(self, phase): ...

        def end_step(self, keep):
            self.steps += keep

        def finished_steps(self):
            while self.steps > 2:
                self.steps -= 1
                yield {'forward': 1.0}

    def install(runner):
        runner.call_hook.__self__.find(PhaseClock)._timeline = Late()

    job = Job(tmp_path, hooks=[TIMER], **ONE_EPOCH)
    job.launch(at={1: install})
    assert [point['sums']['total_loss'][0] for point in History(job.work_dir).points] == (
        pytest.approx([step['loss'] for step in job.steps[1:-2]]))


def test_a_slow_hook_is_blamed(tmp_path):
    job = Job(tmp_path, hooks=[TIMER], **ONE_EPOCH)
    job.launch(at=dict.fromkeys(range(1, 13), lambda runner: time.sleep(delays.SECONDS)))
    assert verdict(job).culprit == 'hooks'


def test_the_advice_names_this_stacks_config_key(tmp_path, capsys):
    job = Job(tmp_path / 'my runs é', **delays.planted('loader', hooks=[TIMER], **ONE_EPOCH))
    job.launch()
    assert cli.main(['report', str(job.work_dir)]) == 0
    first, second = capsys.readouterr().out.splitlines()[:2]
    assert re.fullmatch(r'\d+% of each step waits for data\.', first)
    key = 'train_dataloader.num_workers' if STACK == 'engine' else 'data.workers_per_gpu'
    assert f'Raise `{key}` from 0' in second
    assert first in (job.work_dir / 'report.html').read_text(encoding='utf-8')


@pytest.mark.long
def test_warm_up_and_validation_are_not_part_of_a_step(tmp_path, loop):
    def nap(runner):
        time.sleep(0.7)

    job = Job(tmp_path, loop=loop, epochs=2, hooks=[RESUME, dict(TIMER, warmup_iter=3)])
    job.launch(at={3: nap, ('val', 12, 1): nap})
    history = History(job.work_dir)
    launch, = history.launches
    assert launch['steps'] == 21 and history.points[0]['first'] == 4
    assert launch['wall']['starting'] > 0.7 and launch['wall']['validation'] > 0.7
    assert max(point['sums']['time'][0] for point in history.points) < 0.7
    assert launch['wall']['saving'] > 0
    assert sum(launch['wall'].values()) == pytest.approx(launch['updated'] - launch['started'],
                                                         rel=0.2)


def test_time_left_after_a_resume_counts_only_the_steps_left(tmp_path, loop):
    job = Job(tmp_path, loop=loop, epochs=14, validate=False, stock_checkpoints=None,
              hooks=[RESUME, TIMER])
    job.launch(at={30: 'SIGTERM'}, expect=75)
    log = job.launch().log  # its first line comes at iteration 132 of 168
    step, left = re.search(r'Timing: ([\d.]+) ms a step .*; ([\d.]+)s left', log).groups()
    first = History(job.work_dir).launches[0]['wall']
    overhead = (first['saving'] + first.get('between_epochs', 0)) * 36 / 132
    assert 0.99 * 36 * float(step) / 1e3 <= float(left) <= 1.5 * 36 * float(step) / 1e3 + overhead


def test_history_spans_launches_and_counts_repeated_work(tmp_path, loop):
    job = Job(tmp_path, loop=loop, clip=True, stock_checkpoints=None, hooks=[RESUME, TIMER])
    job.launch(at={7: 'SIGTERM'}, expect=75)
    job.launch(at={20: 'raise'}, expect=1)
    job.launch()
    job.launch()  # trains nothing, and is no launch
    history = History(job.work_dir)
    assert [(launch['first_iter'], launch['last_iter'], launch['state'])
            for launch in history.launches] == [(0, 7, 'suspended'), (7, 20, 'failed'),
                                                (12, 36, 'finished')]
    assert history.wall['repeated'] > 0
    losses = {step['iter'] + 1: step['loss'] for step in job.steps}
    curve = {point['last']: point['sums']['total_loss'][0] for point in history.points
             if 'total_loss' in point['sums']}
    assert len(curve) > 30 and curve == pytest.approx({at: losses[at] for at in curve})
    for sums in (point['sums'] for point in history.points):
        assert sum(sums[phase][0] for phase in history.means) == pytest.approx(sums['time'][0])
    assert any('grad_norm' in point['sums'] for point in history.points)


def test_a_new_run_in_an_old_work_dir_starts_its_own_history(tmp_path):
    job = Job(tmp_path, hooks=[TIMER], **ONE_EPOCH)
    job.launch()
    job.launch()
    assert len(History(job.work_dir).launches) == 1


def test_training_goes_on_if_the_records_cannot_be_written(tmp_path):
    job = Job(tmp_path, hooks=[TIMER], **ONE_EPOCH)
    job.work_dir.mkdir()
    (job.work_dir / 'timing').touch()
    assert job.launch().log.count('could not be written') == 1
    assert job.result['iter'] == 12


@pytest.mark.cuda
def test_on_cuda_kernels_are_charged_to_their_phase_without_a_synchronisation(tmp_path):
    def plant():
        def forbid(*args):
            raise AssertionError('synchronised')

        forward = delays.Net.forward
        delays.Net.forward = lambda *args: (torch.cuda._sleep(10**8), forward(*args))[1]
        torch.cuda.synchronize = torch.cuda.Event.synchronize = forbid

    job = Job(tmp_path, **delays.planted('', hooks=[TIMER], device='cuda', **ONE_EPOCH))
    job.launch(before=plant)
    assert verdict(job).culprit == 'forward'
    launch, = json.loads((job.work_dir / 'timing/rank0.json').read_text())['launches']
    assert launch['device'] != 'cpu' and launch['peak_memory'] > 0

"""PrefetchHook changes when batches arrive, and nothing about what is trained."""
import collections
import subprocess
import sys
import threading

import pytest
import torch

from harness import STACK, Job, loading, toy
from harness.jobs import wait_for
from mm_trainhooks.data.device_copy import CudaCopier, move_tensors
from mm_trainhooks.hooks import PrefetchHook
from mm_trainhooks.run.events import Listener

RESUME, PREFETCH = dict(type='AutoResumeHook'), dict(type='PrefetchHook')


@pytest.mark.parametrize('workers, persistent', [(0, False), (2, True)])
def test_resume_stays_exact(tmp_path, loop, workers, persistent):
    job = Job(tmp_path, loop=loop, hooks=[PREFETCH, RESUME], workers=workers, persistent=persistent)
    first = job.launch(at={17: 'group SIGTERM'}, expect=75)
    assert job.status['iter'] == 17
    assert 'Traceback' not in first.log
    assert first.log.count('PrefetchHook does nothing') == (workers == 0)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME], workers=0, persistent=False)


@pytest.mark.long
def test_two_ranks_with_a_sampler_that_ends(tmp_path):
    job = Job(tmp_path, loop='iter', sampler='finite', epochs=1, ranks=2, samples=40, workers=1,
              hooks=[RESUME, {**PREFETCH, 'depth': 7}])
    job.launch(at={7: 'SIGTERM'}, on_rank=1, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME])


def test_sampler_is_drawn_in_the_training_thread(tmp_path, loop):
    def plant():
        toy.TellingItsThread = loading.TellingItsThread

    job = Job(tmp_path, loop=loop, hooks=[RESUME, PREFETCH], sampler='TellingItsThread', epochs=2,
              workers=1)
    job.launch(before=plant)
    assert {draw['thread'] for draw in job.events('draw')} == {'MainThread'}
    job.assert_same_as_uninterrupted(hooks=[RESUME], sampler='DrawingLazily')


def test_alone_it_trains_what_stock_trains(tmp_path, loop):
    job = Job(tmp_path, loop=loop, hooks=[PREFETCH], workers=1, epochs=2, validate=False)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[])


class Switchable(toy.Samples):
    shift = 1.0

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return {**sample, 'x': sample['x'] + self.shift}


def test_a_loader_without_workers_sees_a_hooks_switch_at_once(tmp_path, loop, monkeypatch):
    def switch(runner):
        loading.training_loader(runner).dataset.shift = 0.0

    monkeypatch.setattr(toy, 'Switchable', Switchable, raising=False)
    job = Job(tmp_path, loop=loop, hooks=[PREFETCH], dataset='harness.toy.Switchable', epochs=1)
    job.launch(at={5: switch})
    job.assert_same_as_uninterrupted(hooks=[], at={5: switch})
    assert job.result != job.uninterrupted(hooks=[]).result


@pytest.mark.skipif(STACK != 'engine', reason='only MMEngine builds its loader from the config')
def test_the_config_may_leave_out_num_workers(tmp_path, loop):
    def leave_out(runner, train):
        del runner._train_dataloader['num_workers']
        train()

    job = Job(tmp_path, loop=loop, hooks=[PREFETCH], epochs=1)
    job.launch(drive=leave_out)
    job.assert_same_as_uninterrupted(hooks=[])


def test_iterable_dataset(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, PREFETCH], dataset='harness.toy.Stream', epochs=2,
              workers=1)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch()
    assert [index for step in job.steps for index in step['indices']] == [*range(48)] * 2


def test_depth_batches_arrive_during_a_step(tmp_path, loop):
    job = Job(tmp_path, loop=loop, hooks=[{**PREFETCH, 'depth': 3}], epochs=1, validate=False,
              workers=1)

    def announce(runner, train):
        loader = loading.training_loader(runner)
        loader.collate_fn = loading.announcing(loader.collate_fn)
        train()
        toy.record('after', threads=[thread.name for thread in threading.enumerate()])

    def linger(runner):
        wait_for(lambda: len(job.events('arrival')) >= 2 + 3)
        wait_for(lambda: len(job.events('load')) >= 4 * (2 + 3 + 2))  # the worker's own two
        toy.record('ahead', count=len(job.events('arrival')) - 2)

    job.launch(drive=announce, at={2: linger})
    assert job.events('ahead')[0]['count'] == 3
    assert {arrival['thread'] for arrival in job.events('arrival')} == {'mm_trainhooks-prefetch'}
    if loop == 'epoch':
        assert 'mm_trainhooks-prefetch' not in job.events('after')[0]['threads']


class Witness(Listener):
    def on_error(self, run, error):
        toy.record('error', iter=run.position.iter, indices=run.step.indices,
                   thread=threading.current_thread().name)


def test_error_comes_at_its_own_batch_with_traceback_and_indices(tmp_path, loop):
    def witness(runner, train):
        hook = next(hook for hook in runner.hooks if isinstance(hook, PrefetchHook))
        setup = hook.on_setup
        hook.on_setup = lambda run: (setup(run), run.listen(Witness()))
        train()

    job = Job(tmp_path, loop=loop, hooks=[RESUME, PREFETCH], dataset='harness.loading.Broken',
              workers=1)
    log = job.launch(drive=witness, expect=1).log
    healthy = job.uninterrupted(hooks=[RESUME], dataset='harness.toy.Samples')
    failed = next(step for step in healthy.steps if 7 in step['indices'])
    assert job.events('error') == [{'event': 'error', 'iter': failed['iter'],
                                    'indices': failed['indices'], 'thread': 'MainThread'}]
    assert 'sample seven is damaged' in log and 'in __getitem__' in log


@pytest.mark.parametrize('stop, code', [('SIGTERM', 75), ('cancel', 0)])
def test_stop_does_not_wait_for_a_stalled_fetch(tmp_path, stop, code):
    job = Job(tmp_path, hooks=[RESUME, PREFETCH], dataset='harness.loading.Stalling',
              validate=False, workers=1)
    launch = job.launch(at={1: lambda runner: wait_for(lambda: job.events('stalled')), 2: stop},
                        expect=code)
    assert job.status['iter'] == 2
    assert 'Traceback' not in launch.log
    wait_for(lambda: not launch.survivors(), what='the workers to go')


@pytest.mark.slow
def test_a_real_process_exits_cleanly_past_a_stalled_fetch(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, PREFETCH], dataset='harness.loading.Stalling',
              validate=False, workers=1, at={2: 'SIGTERM'})
    done = subprocess.run([sys.executable, *job.command()], stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True, start_new_session=True, timeout=300)
    assert done.returncode == 75 and 'Traceback' not in done.stdout, done.stdout[-3000:]


@pytest.mark.parametrize('hooks', [[RESUME], [RESUME, PREFETCH]])
def test_a_hooks_own_pass_leaves_training_alone(tmp_path, hooks):
    def peek(runner):
        next(iter(loading.training_loader(runner)))

    job = Job(tmp_path, hooks=hooks, workers=1, persistent=True, epochs=1)
    job.launch(at={3: peek})
    job.assert_same_as_uninterrupted(hooks=[RESUME], workers=0, persistent=False)


@pytest.mark.parametrize('depth', [0, -1, 1.5, 'two', None, True])
def test_bad_depth(depth):
    with pytest.raises(ValueError, match=f'depth={depth!r} .* whole number'):
        PrefetchHook(depth)


def to_meta(tensor):
    return tensor.to('meta')


def test_tensors_are_found_in_containers():
    Pair = collections.namedtuple('Pair', 'tensor name')
    one = torch.ones(1)
    batch = move_tensors({'a': [one, (one, 3)], 'b': collections.OrderedDict(c=Pair(one, 'x'))},
                         to_meta)
    assert batch['a'][0].is_meta and batch['a'][1][0].is_meta and batch['b']['c'].tensor.is_meta
    assert (batch['a'][1][1], batch['b']['c'].name) == (3, 'x')


class Boxes:
    def __init__(self):
        self.tensor = torch.ones(2, 7)

    def __len__(self):
        return 2

    def to(self, device):
        raise AssertionError('this would copy from unpinned memory')


def test_only_what_the_stack_would_move_is_moved():
    if STACK == 'engine':
        from mmengine.structures import BaseDataElement, InstanceData
        instances = InstanceData(labels=torch.ones(2), boxes=Boxes())
        sample = BaseDataElement(gt=instances, metainfo={'calibration': torch.eye(4)})
        sample, = move_tensors({'data_samples': [sample]}, to_meta)['data_samples']
        assert sample.gt.labels.is_meta and sample.gt.boxes.tensor.is_meta
        assert not sample.calibration.is_meta
    else:
        from mmcv.parallel import DataContainer, collate
        sample = {'img': DataContainer(torch.ones(3, 2, 2), stack=True),
                  'points': DataContainer(torch.ones(5, 4)),
                  'metas': DataContainer({'calibration': torch.eye(4)}, cpu_only=True)}
        batch = move_tensors([collate([sample] * 2, 2), sample['img']], to_meta)
        assert batch[0]['img'].data[0].is_meta and batch[0]['points'].data[0][1].is_meta
        assert not batch[0]['metas'].data[0][0]['calibration'].is_meta
        assert batch[1].data.is_meta and batch[1].stack


@pytest.mark.cuda
def test_copies_are_whole_when_the_step_reads_them():
    copier = CudaCopier(torch.device('cuda', 0))
    for number in range(20):
        batch = [torch.full((2**22,), number), torch.ones(1).expand(3), torch.empty(0, 7)]
        large, expanded, empty = copier.finish(copier.start(batch))
        assert large.is_cuda and bool((large == number).all())
        assert expanded.tolist() == [1, 1, 1] and empty.shape == (0, 7)


@pytest.mark.cuda
def test_batches_reach_the_step_on_the_gpu(tmp_path, loop):
    def check(runner):
        run = next(hook for hook in runner.hooks if isinstance(hook, PrefetchHook)).run
        toy.record('device', kind=run.step.batch['y'].device.type)

    def remember_run(runner, train):
        hook = next(hook for hook in runner.hooks if isinstance(hook, PrefetchHook))
        setup = hook.on_setup
        hook.on_setup = lambda run: (setup(run), vars(hook).update(run=run))
        train()

    job = Job(tmp_path, loop=loop, hooks=[RESUME, PREFETCH], device='cuda', workers=1)
    job.launch(drive=remember_run, at={3: check})
    assert job.events('device')[0]['kind'] == 'cuda'
    job.assert_same_as_uninterrupted(hooks=[RESUME])

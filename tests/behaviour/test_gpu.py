"""The paths that only a GPU takes: on the simulated one, and on CUDA where there is one."""
import collections
import json
import math
import multiprocessing
import os
import signal
import types

import pytest
import torch
import torch.distributed as dist

from harness import STACK, Job, actions, faults, on_gpu, toy
from harness.on_gpu import SHORT, assert_same, resumes_exactly
from mm_trainhooks.checkpoints.snapshot import Snapshotter
from mm_trainhooks.data.device_copy import CudaCopier
from mm_trainhooks.data.seeding import generator_states, reseed, restore_generators
from mm_trainhooks.gradients import gradient_norms
from mm_trainhooks.timing.report.history import History

RESUME, PREFETCH, CHECKER, TIMER = (dict(type=name) for name in (
    'AutoResumeHook', 'PrefetchHook', 'GradChecker', 'IterationTimer'))


@pytest.mark.long
def test_resume_with_amp_and_ema(tmp_path, gpu, loop):
    job = Job(tmp_path, device=gpu, loop=loop, epochs=2, ema=True, config=on_gpu.AMP,
              before=on_gpu.deterministic)
    resumes_exactly(job, ('val', 12, 1), 17)
    assert job.steps[-1]['weights'] != job.steps[-2]['weights']


def test_a_kill_falls_back_on_a_save_that_was_copied_in_the_background(tmp_path, gpu):
    job = Job(tmp_path, device=gpu, hooks=[{**RESUME, 'save_every': 5}], **SHORT)
    job.launch(at={8: actions.kill_once_saved}, expect=-signal.SIGKILL)
    job.launch()
    assert job.iterations == [*range(8), *range(5, 12)]
    assert_same(job, repeats=True)


@pytest.mark.simulated
def test_the_models_device_is_seeded_though_another_is_current(tmp_path):
    resumes_exactly(Job(tmp_path, device='gpu:1', **SHORT), 5)


@pytest.mark.simulated
def test_a_debug_file_keeps_the_generator_of_the_models_device():
    device = torch.device('gpu', 1)
    ones = torch.ones(64, device=device)
    reseed('a step', device)
    states = generator_states(device)
    drawn = torch.rand_like(ones).tolist()
    assert torch.rand_like(ones).tolist() != drawn
    restore_generators(states, device)
    assert torch.rand_like(ones).tolist() == drawn


def of_another_maker(*functions):
    """A stand-in for an NPU, an MLU or a MUSA card: as with these, `torch.cuda` does not serve it,
    and `torch.NAME` has its generator."""
    def before():
        from harness import simulated_gpu

        simulated_gpu.devices.ACCELERATOR_TYPES.remove('gpu')
        for name in ('manual_seed', 'manual_seed_all', 'get_rng_state', 'set_rng_state'):
            setattr(type(torch.gpu), name, staticmethod(getattr(torch.cuda, name))
                    if name in functions else None)
            setattr(torch.cuda, name, lambda *args: None)
        torch.manual_seed = torch.default_generator.manual_seed
    return before


@pytest.mark.simulated
def test_another_makers_device_is_seeded_through_its_own_module(tmp_path):
    whole = of_another_maker('manual_seed_all', 'get_rng_state', 'set_rng_state')
    job = Job(tmp_path, device='gpu', **{**SHORT, 'before': whole})
    resumes_exactly(job, 5)
    log = Job(tmp_path / 'bare', device='gpu', **SHORT).launch(before=of_another_maker()).log
    assert 'Not bit-exact: torch.gpu has no manual_seed' in log and 'cannot be saved' in log

    whole()
    device = torch.device('gpu', 1)
    ones, states = torch.ones(64, device=device), generator_states(device)
    drawn = torch.rand_like(ones).tolist()
    restore_generators(states, device)
    assert torch.rand_like(ones).tolist() == drawn


def test_prefetched_batches_are_on_the_device_and_train_the_same(tmp_path, gpu):
    class Looking(on_gpu.main.stack.Hook):
        def after_train_iter(self, runner, data_batch=None, **_):
            toy.record('device', kind=(data_batch or runner.data_batch)['y'].device.type)

    job = Job(tmp_path, device=gpu, hooks=[RESUME, PREFETCH], workers=1, **SHORT)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch(drive=on_gpu.with_hook(Looking))
    assert [event['kind'] for event in job.events('device')] == [gpu] * 7
    assert_same(job, hooks=[RESUME])


@pytest.mark.simulated
def test_the_training_stream_waits_for_a_copy_and_keeps_its_memory():
    from harness.simulated_gpu import CALLS, WAITS

    copier = CudaCopier(torch.device('gpu', 1))
    batch = copier.finish(copier.start([torch.ones(1).expand(3), {'empty': torch.empty(0, 7)}]))
    assert CALLS == {'wait_event': 1, 'record_stream': 2} and not WAITS
    assert {str(batch[0].device), str(batch[1]['empty'].device)} == {'gpu:1'}
    assert batch[0].tolist() == [1, 1, 1]


@pytest.mark.simulated
def test_a_snapshot_waits_once_for_each_device():
    from harness.simulated_gpu import WAITS

    state = [torch.ones(3).to(f'gpu:{number % 2}') * number for number in range(6)]
    WAITS.clear()
    snapshot = Snapshotter().take(state)
    assert sum(WAITS.values()) == 2
    assert torch.stack(snapshot)[:, 0].tolist() == list(range(6))


def test_grad_checker_lets_amp_overflow_and_names_a_nan(tmp_path, gpu):
    job = Job(tmp_path / 'amp', device=gpu, hooks=[RESUME, CHECKER], config=on_gpu.AMP,
              net='harness.faults.HalfPrecision', **SHORT)
    assert 'not finite' not in job.launch().log
    assert_same(job, hooks=[RESUME])

    job = Job(tmp_path / 'nan', device=gpu, hooks=[CHECKER], net='harness.faults.SqrtAtZero',
              **SHORT)
    log = job.launch(env=faults.at(3), expect=1).log
    assert 'born in backward, at or just behind net.backbone.1.' in log
    saved = torch.load(job.work_dir / 'debug_ep0.pth')
    assert {value.device.type for value in saved['state_dict'].values()} == {'cpu'}
    assert saved['generators']['cuda'] is not None


def join_a_group_of_one(gpu):
    dist.init_process_group('nccl' if gpu == 'cuda' else 'gloo', store=dist.HashStore(), rank=0,
                            world_size=1)


@pytest.mark.skipif(STACK != 'engine', reason='the harness wraps no lone rank in DDP on MMCV 1.x')
def test_resume_under_ddp_in_a_group_of_one(tmp_path, gpu):
    def before():
        os.environ['LOCAL_RANK'] = '0'
        on_gpu.deterministic()
        join_a_group_of_one(gpu)

    config = dict(launcher='pytorch', model_wrapper_cfg=dict(
        type='MMDistributedDataParallel', device_ids=[0] if gpu == 'cuda' else None))
    resumes_exactly(Job(tmp_path, device=gpu, hooks=[RESUME, CHECKER, TIMER], config=config,
                        **{**SHORT, 'before': before}), 5)


def test_ranks_agree_on_bad_gradients_through_nccl(gpu, monkeypatch):
    join_a_group_of_one(gpu)
    if gpu != 'cuda':
        monkeypatch.setattr(dist, 'get_backend', lambda: 'nccl')
    ranks = types.SimpleNamespace(group='unused, for NCCL', size=1)
    weight = torch.ones(2).to(gpu).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=1)
    for gradient, loss, flags in ((4, 1, (False, False)), (math.inf, 1, (True, False)),
                                  (4, math.nan, (False, True))):
        weight.grad = torch.tensor([3.0, gradient]).to(gpu)
        reading = gradient_norms.read(optimizer, [torch.tensor(loss * 1.0).to(gpu)], None, ranks)
        assert (reading.bad_norms, reading.bad_loss) == flags
        assert reading.norms == [math.hypot(3, gradient)]


def test_the_timer_records_the_device_and_its_phases(tmp_path, gpu):
    job = Job(tmp_path, device=gpu, hooks=[TIMER], **{**SHORT, 'epochs': 2})
    job.launch()
    launch, = json.loads((job.work_dir / 'timing/rank0.json').read_text())['launches']
    assert launch['device'] != 'cpu' and launch['peak_memory'] > 0
    means = History(job.work_dir).means
    assert all(means[phase] > 0 for phase in ('data', 'forward', 'backward', 'optimizer'))


@pytest.mark.long
@pytest.mark.simulated
@pytest.mark.parametrize('config', [{}, on_gpu.AMP], ids=['fp32', 'amp'])
def test_the_waits_for_the_device_that_hooks_add_to_a_step(tmp_path, config):
    from harness.simulated_gpu import WAITS

    def waits(*hooks):
        """In steps 3 to 12, by the file that caused them."""
        job = Job(tmp_path / str(len(hooks)), device='gpu', hooks=list(hooks), config=config,
                  workers=1, **SHORT)
        job.launch(at={2: lambda _: WAITS.clear(), 12: lambda _: toy.record('waits', by=WAITS)})
        return collections.Counter({file: count for file, count
                                    in job.events('waits')[0]['by'].items() if file != 'toy.py'})

    stock = waits()
    assert sum(stock.values()) >= 10
    quiet = [RESUME, TIMER, PREFETCH, dict(type='HangWatchdogHook')]
    assert not waits(*quiet) - stock
    added = waits(*quiet, CHECKER, dict(type='InformationWriter')) - stock
    # The writer reads both losses just before MMEngine does. On MMCV 1.x they are numbers already.
    assert added == {'gradient_norms.py': 10, **({'scalars.py': 20} if STACK == 'engine' else {})}
    assert waits(dict(type='RecoveryHook')) - stock == {'gradient_norms.py': 10}


def test_a_test_starts_its_device_in_a_process_of_its_own(gpu):
    assert torch.ones(1).to(gpu).is_cuda
    assert multiprocessing.parent_process().pid == os.getppid()


@pytest.mark.simulated
def test_the_simulation_refuses_what_cuda_refuses():
    on_0, on_1, on_cpu = (torch.ones(2).to(device) for device in ('gpu', 'gpu:1', 'cpu'))
    for mixed in (lambda: on_0 + on_cpu, lambda: on_0 + on_1, lambda: on_cpu.add_(on_0.sum()),
                  lambda: torch.stack([on_0, on_cpu]), lambda: on_cpu[on_0.long()]):
        with pytest.raises(RuntimeError, match='same device'):
            mixed()
    with pytest.raises(RuntimeError):
        on_0.numpy()
    assert (on_1[torch.tensor([0])] * on_cpu.sum()).tolist() == [2]

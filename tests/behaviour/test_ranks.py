"""Real processes over gloo."""
import atexit
import contextlib
import ctypes
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness import STACK, Job, toy
from harness.actions import signal_the_agent, stop_by_command, suspend_the_first_attempt
from harness.jobs import free_port, wait_for
from harness.troubles import incidents, troubled
from mm_trainhooks.base import native_threads
from mm_trainhooks.base.ranks import Ranks


def job_on(ranks, tmp_path, **options):
    return Job(tmp_path, ranks=ranks, samples=48 * ranks, **options)


@pytest.mark.long
@pytest.mark.parametrize('ranks', [2, 3])
def test_signals_to_one_rank_to_all_and_during_validation(tmp_path, loop, ranks):
    job = job_on(ranks, tmp_path, loop=loop, ema=True, diff_rank_seed=ranks == 3)
    job.launch(at={5: 'SIGTERM'}, on_rank=1, expect=75)
    assert job.status['reason'] == 'SIGTERM on rank 1'
    assert {len(job.events('step', rank)) for rank in range(ranks)} == {job.status['iter']} == {6}
    job.launch(at={7: 'group SIGUSR1'}, workers=1, expect=75)
    job.launch(at={('val', 24, 2): 'SIGTERM'}, on_rank=ranks - 1, expect=75)
    assert (job.status['iter'], len(job.events('validation'))) == (24, 1)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.long
def test_accumulation_and_no_seed_on_three_ranks(tmp_path):
    job = job_on(3, tmp_path, accumulate=5, seed=None)
    first = job.launch(at={11: 'SIGTERM'}, on_rank=2, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(seed=int(first.log.split('from seed ')[1].split('.')[0]))


def test_cancel_on_one_rank_ends_all_at_the_same_iteration(tmp_path, loop):
    job = job_on(2, tmp_path, loop=loop, cancel_runner=True, hooks=[])
    job.launch(at={15: 'cancel'}, on_rank=1)
    assert [job.events('result', rank)[0]['iter'] for rank in (0, 1)] == [16, 16]
    assert (job.status['state'], job.status['iter']) == ('cancelled', 16)


@pytest.mark.long
def test_zero_redundancy_optimizer(tmp_path):
    def make_optimizer(parameters, **arguments):
        from torch.distributed.optim import ZeroRedundancyOptimizer
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.SGD, **arguments)

    options = dict(config={'optim_wrapper.optimizer.type': 'ZeroRedundancyOptimizer',
                           'optim_wrapper.optimizer.optimizer_type': 'SGD'})
    if STACK == 'legacy':  # whose own hooks cannot save this optimizer
        options = dict(config=dict(make_optimizer=make_optimizer), stock_checkpoints=None,
                       validate=False)
    job = job_on(2, tmp_path, **options)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.long
@pytest.mark.parametrize('action, code', [('raise', 1), ('SIGKILL', -9)])
def test_a_dead_rank_leaves_no_hang_and_no_orphan(tmp_path, action, code):
    job = job_on(2, tmp_path, workers=1, persistent=True)
    launch = job.launch(at={17: action}, on_rank=1, expect=[1, code])
    wait_for(lambda: not launch.survivors(), 10, 'the workers to exit')
    assert job.status['state'] == 'failed'
    assert (job.work_dir / 'debug_ep1_rank1.pth').exists() == (action == 'raise')
    job.launch(workers=0)
    job.assert_same_as_uninterrupted(repeats=True, workers=0, persistent=False)


def test_an_error_in_choosing_reaches_every_rank(tmp_path):
    log = job_on(2, tmp_path).launch(resume=tmp_path / 'typo.pth', expect=1).log
    assert log.count('ResumeError: Asked to resume') == 2


def indices(job, ranks, keep=lambda step: True):
    return [index for rank in range(ranks) for step in job.events('step', rank) if keep(step)
            for index in step['indices']]


@pytest.mark.long
def test_another_world_size_goes_on_through_the_unseen_samples(tmp_path):
    job = Job(tmp_path, samples=96, validate=False)
    job.launch(ranks=2, at={14: 'SIGTERM'}, expect=75)  # 24 samples into the second epoch
    log = job.launch(ranks=3, at={11: 'SIGTERM'}, expect=75).log
    assert 'Not bit-exact: number of ranks 2 -> 3' in log
    before = len(job.steps)
    job.launch(ranks=1)
    assert sorted(indices(job, 3, lambda step: step['epoch'] == 1)) == list(range(96))
    alone = job.uninterrupted()
    for key in ('iter', 'batch_idx', 'lr'):
        assert [step[key] for step in job.steps[before:]] == [
            step[key] for step in alone.steps[24 + 12:]]


@pytest.mark.long
def test_another_world_size_keeps_its_place_in_an_endless_stream(tmp_path):
    job = Job(tmp_path, loop='iter', samples=400, validate=False)
    job.launch(ranks=2, at={16: 'SIGTERM'}, expect=75)
    job.launch(ranks=3)
    seen = indices(job, 3)
    assert len(seen) == len(set(seen)) == 17 * 8 + 19 * 12
    assert job.iterations == list(range(36))


def torchrun(job, *flags, **changes):
    port = free_port()
    rendezvous = ['--master_addr=127.0.0.1', f'--master_port={port}']
    if torch.__version__ >= '2.2':  # as docs/clusters.md says, for restarts
        rendezvous = ['--rdzv_backend=c10d', f'--rdzv_endpoint=127.0.0.1:{port}',
                      '--local_addr=127.0.0.1']
    with subprocess.Popen(
            [sys.executable, '-m', 'torch.distributed.run', '--nproc_per_node=2',
             '--monitor_interval=0.1', *rendezvous, *flags, *job.command(**changes)],
            env={**os.environ, 'TORCH_DISABLE_SHARE_RDZV_TCP_STORE': '1'}, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True) as agent:
        try:
            output = agent.communicate(timeout=300)[0]
        finally:
            agent.terminate()
    return agent.returncode, output


@pytest.mark.slow
def test_torchrun_forwards_sigterm_and_restarts_all_but_a_stopped_job(tmp_path):
    job = job_on(2, tmp_path)
    _, output = torchrun(job, at={5: signal_the_agent}, on_rank=0)
    assert job.status['state'] == 'suspended', output
    assert ('has 30s to save once torchrun' in output) != torch.__version__.startswith('1.9.')
    # Three restarts are the default of torch 1.9.0.
    code, output = torchrun(job, '--max_restarts=3', on_rank=1,
                            at={17: suspend_the_first_attempt, 22: stop_by_command})
    assert code and (job.status['state'], job.status['launches']) == ('suspended', 3), output
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.slow
def test_torchrun_restarts_two_ranks_past_a_step(tmp_path):
    job = troubled(tmp_path, dict(raises=[7]), ranks=2, epochs=2)
    # Step 7 is the first after a save. A launch that trains nothing is weaker evidence.
    code, output = torchrun(job, '--max_restarts=3')
    assert code == 0, output[-6000:]
    assert incidents(job) == [('step', [(7, 7)], 'passed over')]
    assert (job.status['state'], job.status['launches']) == ('finished', 4)


@pytest.mark.long
def test_nothing_is_forked_until_gloos_threads_have_been_seen_at_rest(tmp_path):
    def watch():
        look, looks = native_threads._look, []
        native_threads._look = lambda: (looks.append(look()), looks[-1])[1]

        def before_fork():
            toy.record('fork', looks=len(looks), threads=list(looks[-1]) if looks else [],
                       own=str(os.getpid()))
            looks.clear()

        os.register_at_fork(before=before_fork)

    job = job_on(2, tmp_path, epochs=2, workers=1,
                 hooks=[dict(type='AutoResumeHook'), dict(type='HangWatchdogHook')])
    job.launch(drive=lambda runner, train: (watch(), train()))
    forks = job.events('fork', rank=1)
    assert len(forks) >= 5  # the watchdog, and a worker for each epoch and each validation
    assert all(fork['looks'] >= 2 and fork['threads'] and fork['own'] not in fork['threads']
               for fork in forks)


def put_other_threads_behind(runner):
    """As on a node that is short of CPUs: a thread that wakes this one has to wait for it."""
    cpus = sorted(os.sched_getaffinity(0))
    for thread in map(int, os.listdir('/proc/self/task')):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, [cpus[dist.get_rank() % len(cpus)]])
            if thread != os.getpid():
                os.setpriority(os.PRIO_PROCESS, thread, 19)


def shut_python_down_afterwards(runner, train):
    """As a real launch does, and a forked one otherwise doesn't."""
    atexit._clear()  # pytest's
    code = 0
    try:
        train()
    except SystemExit as stop:
        code = stop.code
    ctypes.pythonapi.Py_Exit(code)


@pytest.mark.long
def test_gloos_threads_do_not_turn_an_exit_into_an_abort(tmp_path):
    job = job_on(2, tmp_path, epochs=1, drive=shut_python_down_afterwards)
    for iteration in (2, 5, 8):
        job.launch(at={iteration - 1: put_other_threads_behind, iteration: 'SIGTERM'}, expect=75)
    job.launch(at={12: put_other_threads_behind})
    assert (job.status['state'], job.status['launches']) == ('finished', 4)


@pytest.mark.long
def test_our_group_takes_the_users_timeout_and_else_allows_for_slow_metrics(tmp_path):
    def meet_with_each_timeout():
        rank = dist.get_rank()
        toy.record('timeout', seconds=Ranks().timeout.total_seconds())
        for seconds in (6 * 3600, 4):
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group('gloo', f'file://{tmp_path}/{seconds}', rank=rank, world_size=2,
                                    timeout=timedelta(seconds=seconds))
            ranks = Ranks()
            toy.record('timeout', seconds=ranks.timeout.total_seconds())
        if rank:
            with pytest.raises(RuntimeError, match='Timed out waiting 4000ms'):
                ranks.share(None)
        wait_for(lambda: rank or Path(tmp_path, 'over').exists())
        Path(tmp_path, 'over').touch()
        sys.exit()

    job = job_on(2, tmp_path)
    job.launch(before=meet_with_each_timeout)
    assert [event['seconds'] for event in job.events('timeout')] == [2 * 3600, 6 * 3600, 4]

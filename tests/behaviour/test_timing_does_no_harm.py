"""Samples, noise, losses and weights are the same with and without each hook."""
import pytest

from harness import Job

RESUME = dict(type='AutoResumeHook')
HOOKS = [dict(type='IterationTimer'), dict(type='InformationWriter'),
         dict(type='RuntimeProfiler'), dict(type='RuntimeProfilerV2', active=2)]
each_hook = pytest.mark.parametrize('hook', HOOKS, ids=lambda hook: hook['type'])


@each_hook
def test_alone(tmp_path, loop, hook):
    job = Job(tmp_path, loop=loop, epochs=2, hooks=[hook])
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[])


@each_hook
def test_resumed(tmp_path, loop, hook):
    job = Job(tmp_path, loop=loop, epochs=2, hooks=[hook, RESUME])
    job.launch(at={15: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME])


@pytest.mark.long
def test_all_together_on_two_ranks_with_workers_and_accumulation(tmp_path):
    job = Job(tmp_path, epochs=2, ranks=2, samples=96, workers=1, accumulate=2,
              dataset='harness.delays.Samples', hooks=[*HOOKS, RESUME])
    job.launch(at={3: 'SIGTERM'}, expect=75)  # while a profiler runs
    launch = job.launch()
    job.assert_same_as_uninterrupted(hooks=[RESUME])
    assert 'Profiling failed' not in launch.log
    assert {path.name for path in job.work_dir.glob('*_trace*.json')} == {
        f'{name}_trace{rank}.json' for name in ('forward', 'backward') for rank in ('', '_rank1')}
    assert list(job.work_dir.glob('profile/*/rank1.pt.trace.json'))

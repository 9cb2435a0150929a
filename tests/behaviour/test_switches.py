"""A hook that rebuilds something in one epoch only is called again by a resume."""
import pytest

from harness import Job, stateful  # noqa: F401 - registers the hooks

RESUME = dict(type='AutoResumeHook')


@pytest.mark.parametrize('what', ['loader', 'pipeline', 'transform', 'group', 'layers'])
def test_stops_before_in_and_after_the_epoch_of_a_switch(tmp_path, what):
    job = Job(tmp_path, hooks=[RESUME, dict(type='Switch', what=what)],
              dataset='harness.stateful.Piped')
    logs = [job.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in (12, 15, 26)]
    assert 'Not bit-exact' not in ''.join([*logs, job.launch().log])
    job.assert_same_as_uninterrupted()


def test_a_replaced_loader_on_two_ranks_after_a_kill(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, dict(type='Switch', what='loader')], ranks=2, samples=96)
    job.launch(at={23: 'SIGKILL'}, expect=-9)
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_group_that_a_hook_adds_inside_a_step(tmp_path, loop):
    job = Job(tmp_path, hooks=[RESUME, dict(type='AddsAGroupInAStep')], loop=loop,
              net='harness.stateful.WithSpare')
    job.launch(at={17: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch().log
    job.assert_same_as_uninterrupted()


def test_a_loader_that_is_replaced_inside_an_iteration_trains_on_and_says_so(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, dict(type='GrowsTheBatch')], loop='iter', validate=False,
              epochs=1)
    assert 'Not bit-exact: a hook replaced the loader' in job.launch(at={7: 'SIGTERM'},
                                                                     expect=75).log
    job.launch()
    assert job.iterations == list(range(12))
    assert [len(step['indices']) for step in job.steps] == [4, 4, *[6] * 5, 4, *[6] * 4]


def test_a_hook_that_only_writes_files_is_not_called_again(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, dict(type='KeepsADiary')])
    job.launch(at={27: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch().log
    assert [path.read_text() for path in sorted(job.work_dir.glob('diary*'))] == [
        '12\n', '24\n', '36\n']
    assert len(job.events('noted')) == 1

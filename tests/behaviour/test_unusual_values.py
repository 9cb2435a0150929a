"""State in unusual places comes back, or is named."""
import pytest

from harness import STACK, Job, actions, unusual  # noqa: F401 - registers the hooks

FEW_SAVES = dict(epochs=2, validate=False, stock_checkpoints=None)


def resume_without_pickles(job):
    log = job.assert_exact_over(5, 17)
    assert 'pickle' not in log.replace(str(job.folder), '')
    return log


@pytest.mark.long
def test_a_change_inside_a_long_nest_is_carried_and_a_constant_one_is_not(tmp_path):
    log = resume_without_pickles(Job(tmp_path, net='harness.unusual.LongNests', **FEW_SAVES))
    assert 'LongNests.tensors' in log and 'LongNests.constant' not in log


def test_a_long_nest_that_cannot_be_carried_is_named(tmp_path):
    log = Job(tmp_path, net='harness.unusual.LocksInALongNest', epochs=1).launch().log
    assert 'of this launch: LocksInALongNest.slots' in log


@pytest.mark.long
def test_queues_dates_odd_arrays_and_attributes_of_parameters(tmp_path):
    assert 'Linear.bias.slow' in resume_without_pickles(
        Job(tmp_path, net='harness.unusual.Oddments', epochs=2))


@pytest.mark.long
def test_bytearrays_and_arrays_of_the_standard_library(tmp_path):
    resume_without_pickles(Job(tmp_path, net='harness.unusual.ArraysOfPython', **FEW_SAVES))


@pytest.mark.long
def test_uninitialised_memory_is_no_edit(tmp_path):
    resume_without_pickles(Job(tmp_path, net='harness.unusual.Uninitialised', epochs=2))


def test_a_scheduler_that_a_step_makes(tmp_path):
    resume_without_pickles(Job(tmp_path, epochs=2,
                               hooks=[dict(type='AutoResumeHook'), dict(type='MakesAScheduler')]))


@pytest.mark.long
def test_machinery_in_a_hooks_declared_state_stays_live(tmp_path):
    resume_without_pickles(Job(tmp_path, epochs=2,
                               hooks=[dict(type='AutoResumeHook'), dict(type='DeclaresItsRunner')]))


@pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x has no schedulers')
@pytest.mark.parametrize('stop, status, repeats', [
    ('SIGTERM', 75, False), (actions.kill_once_saved, -9, True)])
def test_machinery_in_a_schedulers_state_stays_live(tmp_path, stop, status, repeats):
    job = Job(tmp_path, epochs=2, validate=False, config=dict(
        param_scheduler=[dict(type='HoldsTheHub', gamma=0.9, by_epoch=False)]))
    job.launch(at={20: stop}, expect=status)
    assert 'Not bit-exact' not in job.launch().log
    job.assert_same_as_uninterrupted(repeats=repeats)

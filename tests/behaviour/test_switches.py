"""What a hook switches between epochs is switched again by a resume."""
import pytest

from harness import STACK, Job, adapting, stateful, toy  # noqa: F401 - registers the hooks

RESUME = dict(type='AutoResumeHook')


@pytest.mark.long
@pytest.mark.parametrize('what', ['loader', 'pipeline', 'transform', 'group', 'layers'])
def test_stops_before_in_and_after_the_epoch_of_a_switch(tmp_path, what):
    job = Job(tmp_path, hooks=[RESUME, dict(type='Switch', what=what)],
              dataset='harness.stateful.Piped')
    logs = [job.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in (12, 15, 26)]
    assert 'Not bit-exact' not in ''.join([*logs, job.launch().log])
    job.assert_same_as_uninterrupted()


@pytest.mark.long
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


@pytest.mark.long
@pytest.mark.parametrize('rebuilds', [False, True])
def test_a_resume_spoils_no_file_of_a_hook_whether_it_is_called_again_or_not(tmp_path, rebuilds):
    job = Job(tmp_path, hooks=[RESUME, dict(type='KeepsADiary', rebuilds=rebuilds)],
              dataset='harness.stateful.Piped')
    job.launch(at={27: 'SIGTERM'}, expect=75)
    log = job.launch().log
    assert ('KeepsADiary is called again, as in epoch 2' in log) == rebuilds
    assert 'Not bit-exact' not in log
    job.assert_same_as_uninterrupted()
    files = [{path.name: path.read_bytes() for path in each.work_dir.glob('diary*')}
             for each in (job, job.uninterrupted())]
    assert files[0] == files[1] and len(files[0]) == 6


def adapted(folder, hook, **options):
    return Job(folder, **{'hooks': [RESUME, hook], 'dataset': 'harness.adapting.Labelled',
                          'stock_checkpoints': None, 'validate': False, **options})


@pytest.mark.long
@pytest.mark.parametrize('hook, options', [
    (dict(type='SetsDifficulty'), dict(ranks=2, samples=96)),
    (dict(type='Relabels', how='in place'), {}),
    (dict(type='Relabels', how='behind a flag'), {}),
    (dict(type='Relabels', how='a large array'), {}),
    (dict(type='Relabels', how='a new loader'), {}),
    (dict(type='Retunes', what='clipping'), dict(clip=True)),
    (dict(type='Retunes', what='hooks'), {}),
    (dict(type='Anchors'), dict(net='harness.adapting.VeryWide', lr=1e-4)),
    (dict(type='LooksAhead'), {}),
    *[(dict(type='ShiftsAfterValidation'), dict(validate=True))] * (STACK == 'engine')],
    ids=lambda value: ' '.join(value.values()) if 'type' in value else '')
def test_what_adapts_to_training_comes_back_as_it_was(tmp_path, hook, options):
    job = adapted(tmp_path, hook, **options)
    logs = [job.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in (16, 27)]
    assert 'Not bit-exact' not in ''.join([*logs, job.launch().log])
    job.assert_same_as_uninterrupted()
    assert job.events('round') == job.uninterrupted().events('round')  # no call, so no file, twice


def test_a_switch_that_cannot_be_repeated_trains_on_and_says_so(tmp_path):
    job = adapted(tmp_path, dict(type='NeedsItsHistory'))
    job.launch(at={27: 'SIGTERM'}, expect=75)
    assert ('Not bit-exact: the switch that NeedsItsHistory made in epoch 2 raised IndexError'
            in job.launch().log)


def test_forget_prevents_a_replay(tmp_path):
    job = adapted(tmp_path, dict(type='NeedsItsHistory'))
    job.launch(at={27: 'SIGTERM'}, expect=75)
    log = job.launch(hooks=[{**RESUME, 'forget': 'NeedsItsHistory'},
                            dict(type='NeedsItsHistory')]).log
    assert 'called again' not in log and 'Not bit-exact' not in log


def test_a_change_that_persistent_workers_never_see_is_named(tmp_path):
    job = adapted(tmp_path, dict(type='SetsDifficulty'), workers=1, persistent=True, epochs=2)
    assert 'Not bit-exact: a hook changed Labelled.shift, which the running' in job.launch().log


def test_under_a_changed_config_the_hook_decides_anew(tmp_path):
    job = adapted(tmp_path, dict(type='Relabels', how='behind a flag'))
    job.launch(at={27: 'SIGTERM'}, expect=75)
    job.launch(hooks=[RESUME, dict(type='Relabels', how='never')], at={
        28: lambda runner: toy.record('shift', by=stateful.loader_of(runner).dataset.shift)})
    assert job.events('shift')[0]['by'] == 0

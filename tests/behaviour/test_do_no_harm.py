"""A job that resumes right without this package resumes right with it."""
import base64
import shutil
import zipfile

import pytest
import torch

from harness import STACK, Job, idioms, toy

RESUME = dict(type='AutoResumeHook')
on_mmengine = pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x has no such feature')


def job_with(folder, *hooks, net=None, **options):
    nets = dict(net=f'harness.idioms.{net}') if net else {}
    return Job(folder, hooks=[RESUME, *hooks],
               **{'epochs': 1, 'validate': False, **nets, **options})


@pytest.mark.parametrize('hook, options', [
    (dict(type='SecondStage', what='clipping'), dict(clip=True)),
    (dict(type='SecondStage', what='average'), dict(ema=True)),
    pytest.param(dict(type='SecondStage', what='accumulation'), {}, marks=on_mmengine),
    (dict(type='ZeroesTheHeadOnce'), {})], ids=lambda value: ' '.join(map(str, value.values())))
def test_a_flag_comes_back_with_its_effect(tmp_path, hook, options):
    job = job_with(tmp_path, hook, loop='iter', **options)
    job.assert_exact_over(8)


def test_a_copy_of_the_first_weights_outlasts_an_edit_of_something_else(tmp_path):
    job = job_with(tmp_path, dict(type='PullsToTheStart'))
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch(stock_checkpoints=None).log
    job.assert_same_as_uninterrupted()


@pytest.mark.parametrize('hook', ['SavesItsDict', 'NotesTheEndOfWarmup'])
def test_a_hook_that_saves_state_by_itself(tmp_path, hook):
    job_with(tmp_path, dict(type=hook)).assert_exact_over(5, 8)


def test_objects_that_are_hard_to_look_at(tmp_path):
    job = job_with(tmp_path, net='OddObjects')
    log = job.assert_exact_over(5)
    assert 'OddObjects.graph' in log and 'OddObjects.fixed' not in log


def test_edits_win_key_by_key_and_drop_nothing_else(tmp_path):
    job = job_with(tmp_path, net='Edited')
    job.launch(at={5: 'SIGTERM'}, expect=75)
    log = job.launch(env=dict(CLASS_WEIGHT='[3.0, 2.0, 1.0]', PRIOR='[0.0, 0.0]', THRESHOLD='8.0',
                              SHARES='{"new": 7, "main": 2.0, "ramp": 0.0}')).log
    assert job.events('used')[5] == dict(
        event='used', class_weight=[3, 2, 1], shares={'new': 7, 'main': 2, 'ramp': 6}, threshold=4,
        prior=[0, 0], memory=6)
    assert 'Edited.threshold starts from another value' in log
    assert 'Linear.prior is made anew' in log


def test_a_start_that_was_drawn_under_another_seed_is_no_edit(tmp_path):
    job = job_with(tmp_path, net='DrawsItsBank', seed=None)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact' not in job.launch(lr=0.01).log
    before, after = (torch.tensor(event['value']) for event in job.events('bank')[4:6])
    assert (after - 0.9 * before).abs().max() < 0.25


def test_a_number_from_the_first_step_follows_a_longer_schedule(tmp_path):
    job = job_with(tmp_path, dict(type='Anneals'))
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch(epochs=2)
    assert job.events('progress')[-1]['value'] == 1


def test_times_paths_and_process_ids_stay_with_their_launch(tmp_path):
    def launch(job, **changes):
        node = tmp_path / 'node'
        shutil.rmtree(node, ignore_errors=True)
        node.mkdir()
        return job.launch(env={'NODE': str(node)}, **changes).log

    job, copied = (job_with(tmp_path / name, dict(type='OfItsLaunch'), dict(type='TimesItself'),
                            dict(type='KeepsTwoFiles')) for name in ('original', 'copy'))
    log = launch(job, at={5: 'SIGTERM'}, expect=75)
    assert 'OfItsLaunch.began, OfItsLaunch.ticks, OfItsLaunch.pid, OfItsLaunch.folder' in log
    assert 'starts KeepsTwoFiles.scores afresh, together with KeepsTwoFiles.paths' in log
    shutil.copytree(job.work_dir, copied.work_dir, symlinks=True)
    launch(copied)
    old, new = job.events('launch')[-1], copied.events('launch')[0]
    assert new['began'] > old['began'] and new['ticks'] > old['ticks'] and new['own']
    assert new['steps'] == 6
    assert sorted(path.name for path in job.work_dir.glob('weights*')) == ['weights4', 'weights5']


def test_a_hook_that_cannot_go_on_in_mid_epoch_rests_and_loses_no_file(tmp_path):
    job = job_with(tmp_path, dict(type='SetsUpInAFirstBatch'), epochs=2)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert 'Not bit-exact: SetsUpInAFirstBatch raised AttributeError' in job.launch().log
    assert [len(list(job.work_dir.glob(f'pictures{epoch}/*'))) for epoch in (0, 1)] == [5, 12]


@pytest.mark.parametrize('hooks, scale', [
    ([dict(type='Freezes', start=100), dict(type='Stages', scales=[0.1, 0.9])], 0.9), ([], 1.0)],
    ids=['edited', 'removed'])
def test_what_a_hook_did_goes_when_the_hook_is_edited_or_removed(tmp_path, hooks, scale):
    def note(runner):
        net = idioms.net_of(runner)
        toy.record('net', scale=net.scale, trains=net.head.weight.requires_grad)

    job = Job(tmp_path, net='harness.composed.Net', epochs=1, validate=False, hooks=[
        RESUME, dict(type='Freezes', start=4), dict(type='Stages', scales=[0.1, 0.5])])
    job.launch(at={7: 'SIGTERM'}, expect=75)
    assert 'has been edited or removed' in job.launch(hooks=[RESUME, *hooks], at={9: note}).log
    assert job.events('net') == [dict(event='net', scale=scale, trains=True)]


def test_structure_that_is_built_and_taken_down_in_each_epoch(tmp_path):
    job_with(tmp_path, dict(type='PrunesForAnEpoch'), epochs=3).assert_exact_over(29)


def all_bytes(path):
    with zipfile.ZipFile(path) as archive:
        raw = b''.join(map(archive.read, archive.namelist()))
    load = dict(weights_only=False) if torch.__version__ >= '2' else {}
    ranks = torch.load(path, **load)['meta'].get('mm_trainhooks', {}).get('ranks')
    return raw + (base64.b64decode(ranks) if isinstance(ranks, str) else b'')


def test_no_secret_is_saved_or_logged_and_a_new_one_is_used(tmp_path):
    def launch(number, **changes):
        (tmp_path / 'key').write_text(f'made-up-token-{number}')
        return job.launch(env=dict(FIRST_KEY=f'made-up-first-{number}',
                                   SECOND_KEY=f'made-up-second-{number}',
                                   KEY_FILE=str(tmp_path / 'key')), **changes).log

    job = job_with(tmp_path, dict(type='Notifies'), stock_checkpoints=4)
    log = launch(1, at={5: 'SIGTERM'}, expect=75)
    assert 'Notifies.headers' in log and 'made-up' not in log + launch(2)
    assert job.events('keys')[5] == dict(
        event='keys', used=['made-up-first-2', 'Bearer made-up-second-2', 'made-up-token-2'],
        calls=6, phase='second')
    files = list(job.work_dir.glob('*.pth'))
    assert len(files) > 3 and not [path for path in files if b'made-up' in all_bytes(path)]


@on_mmengine
def test_a_published_copy_holds_nothing_of_ours(tmp_path):
    job = job_with(tmp_path, net='Edited',
                   config={'default_hooks.checkpoint.published_keys': ['meta', 'state_dict']})
    job.launch()
    published, = job.work_dir.glob('epoch_1-*.pth')
    assert b'mm_trainhooks' in all_bytes(job.work_dir / 'epoch_1.pth')
    assert b'mm_trainhooks' not in all_bytes(published)


def test_long_lists_are_stored_in_columns(tmp_path):
    job = job_with(tmp_path, dict(type='KeepsEveryLoss'))
    job.launch(at={2: 'SIGTERM'}, expect=75)
    with zipfile.ZipFile(job.checkpoints[-1]) as archive:
        assert len(archive.namelist()) < 100  # and not one member for each tensor
    job.launch(at={3: 'SIGTERM'}, expect=75)
    assert job.events('losses')[2] == job.events('losses')[0]


def test_predictions_stay_out_of_checkpoints(tmp_path):
    job = job_with(tmp_path, dict(type='KeepsPredictions'), validate=True, epochs=2)
    log = job.launch(at={14: 'SIGTERM'}, expect=75).log
    assert 'of this launch: KeepsPredictions.latest_results.' in log
    assert b'validations' in all_bytes(job.checkpoints[-1]) and 'Not bit-exact' not in log
    assert job.checkpoints[-1].stat().st_size < 100_000


@pytest.mark.skipif(STACK == 'engine', reason='MMEngine itself resumes after before_run')
def test_a_copy_made_in_before_run_has_the_resumed_weights(tmp_path):
    job = job_with(tmp_path, dict(type='CopiesTheModel'), epochs=2)
    job.launch(hooks=[], at={14: 'SIGKILL'}, expect=-9)
    job.launch()
    assert job.events('copy')[0]['weights'] == job.steps[11]['weights']

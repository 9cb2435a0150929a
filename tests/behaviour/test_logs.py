"""One JSON log and one TensorBoard run, whatever happens to the launches."""
import json
import os
import random
import shutil
import time
from types import SimpleNamespace

import pytest
import torch.utils.tensorboard  # noqa: F401 - once, and not in each job
from tensorboard.summary.writer import event_file_writer

from harness import STACK, Job, toy, troubles
from harness.curves import json_logs, json_path, logging_to, rows, tensorboard_runs

KILLED = -9
NO_HISTORY = 'No log that leads up to this checkpoint was found'
FOLDER = 'save_dir' if STACK == 'engine' else 'log_dir'
EVENTS = 'run/vis_data' if STACK == 'engine' else 'tf_logs'
SECOND_EVENTS = 'run_2/vis_data' if STACK == 'engine' else 'tf_logs/run_2'


def job_in(folder, keep=2, interval=4, tensorboard=(), **options):
    return Job(folder, config=logging_to(interval, tensorboard=dict(tensorboard)), **{
        'hooks': [dict(type='AutoResumeHook', save_every=5, keep=keep)], **options})


def assert_whole(job, name='run', events=EVENTS, straight=None):
    straight = (straight or job.uninterrupted()).work_dir
    assert rows(json_path(job.work_dir, name)) == rows(json_path(straight))
    assert tensorboard_runs(job.work_dir)[events] == tensorboard_runs(straight)[EVENTS]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}


def checkpoint_at(job, iteration):
    path, = job.work_dir.glob(f'iter_{iteration:010d}_*.pth')
    return path


def test_an_uninterrupted_run_logs_what_a_stock_run_logs(tmp_path, loop):
    job = job_in(tmp_path, loop=loop, hooks=[dict(type='AutoResumeHook', exact=False)])
    assert f'log their scalars to {json_path(job.work_dir)} and' in job.launch().log
    stock = job.uninterrupted(hooks=[]).work_dir
    assert rows(json_path(job.work_dir))[1:] == rows(json_logs(stock)[-1])[1:]
    curves, = tensorboard_runs(stock).values()
    assert tensorboard_runs(job.work_dir) == {EVENTS: curves} and len(curves) > 3


@pytest.mark.slow
def test_twenty_random_kills_and_stops_leave_the_curves_of_one_launch(tmp_path, loop):
    job = job_in(tmp_path, loop=loop, epochs=6, interval=3, stock_checkpoints=None)
    draw = random.Random(loop)
    places = [*draw.sample(range(1, 70), 16), *(('val', n, 1) for n in (12, 24, 48, 60))]
    places.sort(key=lambda place: place[1] + 0.5 if isinstance(place, tuple) else place)
    codes = [job.launch(at={place: draw.choice(['SIGKILL', 'SIGTERM'])}, expect=None).codes[0]
             for place in places]
    job.launch()
    assert set(codes) == {KILLED, 75}
    assert json_logs(job.work_dir) == [json_path(job.work_dir)]
    assert list(tensorboard_runs(job.work_dir)) == [EVENTS]
    assert_whole(job)
    assert len(rows(json_path(job.work_dir))) == 72 // 3 + 6 + (STACK == 'legacy')


@pytest.mark.long
def test_a_kill_before_any_checkpoint_a_torn_row_and_lost_checkpoints(tmp_path):
    job = job_in(tmp_path, keep=9, stock_checkpoints=None)
    job.launch(at={5: 'SIGKILL'}, expect=KILLED)
    job.launch(at={27: 'SIGTERM'}, expect=75)
    for path in job.checkpoints:
        if path > checkpoint_at(job, 10):
            path.unlink()
    job.launch(at={14: 'SIGKILL'}, expect=KILLED)
    with open(json_path(job.work_dir), 'a') as file:
        file.write('{"loss": 0.')
    job.launch()
    assert_whole(job, straight=job.uninterrupted(stock_checkpoints=None))
    assert len(json_logs(job.work_dir)) == len(tensorboard_runs(job.work_dir)) == 1


@pytest.mark.long
def test_a_rollback_leaves_the_curves_of_one_launch_with_its_ledger(tmp_path):
    job = troubles.troubled(tmp_path, dict(nan=range(14, 26)), config=logging_to(tensorboard={}))
    troubles.finish(job)
    assert troubles.incidents(job)[-1][2] == 'rolled back'
    assert_whole(job, straight=troubles.assert_reproduced(job))
    assert len(json_logs(job.work_dir)) == 1


def test_a_log_that_was_edited_is_cut_by_its_steps(tmp_path):
    job = job_in(tmp_path)
    job.launch(at={19: 'SIGKILL'}, expect=KILLED)
    path = json_path(job.work_dir)
    path.write_text(path.read_text().replace(', "', ',   "'))
    job.launch()
    assert_whole(job)


def test_with_a_row_for_each_iteration_and_a_validation_workflow(tmp_path):
    job = job_in(tmp_path, epochs=2, workflow=[('train', 1), ('val', 1)], hooks=[
        dict(type='AutoResumeHook', save_every=5), dict(type='InformationWriter')])
    job.launch(at={('val', 12, 1): 'SIGTERM'}, expect=75)
    job.launch(at={18: 'SIGTERM'}, expect=75)
    job.launch()
    assert_whole(job)


@pytest.mark.long
def test_two_ranks(tmp_path):
    job = job_in(tmp_path, ranks=2, epochs=2, samples=96)
    job.launch(at={13: 'SIGTERM'}, expect=75)
    job.launch()
    assert_whole(job)


def test_a_stock_checkpoint_is_as_good_a_place_to_go_back_to(tmp_path, loop):
    job = job_in(tmp_path, loop=loop)
    job.launch()
    job.launch(resume=job.work_dir / ('epoch_1.pth' if loop == 'epoch' else 'iter_12.pth'))
    assert_whole(job, 'run_2', SECOND_EVENTS, straight=job)


@pytest.mark.long
def test_a_new_line_gets_a_new_record_with_its_history(tmp_path):
    job = job_in(tmp_path, keep=9)
    job.launch(at={22: 'SIGTERM'}, expect=75)
    old = rows(json_path(job.work_dir)), tensorboard_runs(job.work_dir)[EVENTS]
    start = shutil.copy(checkpoint_at(job, 10), job.work_dir / 'older.pth')
    job.launch(resume=start, at={14: 'SIGKILL'}, expect=KILLED)
    job.launch(resume=start)
    assert (rows(json_path(job.work_dir)), tensorboard_runs(job.work_dir)[EVENTS]) == old
    assert_whole(job, 'run_2', SECOND_EVENTS)
    assert len(json_logs(job.work_dir)) == len(tensorboard_runs(job.work_dir)) == 2

    other, before = job_in(tmp_path / 'other', keep=9), contents(job.work_dir)
    other.launch(resume=start)
    assert_whole(other)
    assert contents(job.work_dir) == before


def test_starting_over_and_running_a_finished_job_again_lose_nothing(tmp_path):
    job = job_in(tmp_path, epochs=1, stock_checkpoints=None, validate=False)
    job.launch()
    with open(json_path(job.work_dir), 'a') as file:
        file.write('{"of a closing hook": 1}\n')
    before = json_path(job.work_dir).read_bytes()
    assert 'nothing is trained' in job.launch().log
    for path in job.work_dir.glob('*.pth'):
        path.unlink()
    job.launch()
    assert json_path(job.work_dir).read_bytes() == before
    assert rows(json_path(job.work_dir, 'run_2')) == rows(json_path(job.work_dir))[:-1]


@pytest.mark.parametrize('copy', [shutil.copy2, os.link])
def test_a_copy_never_writes_into_the_logs_of_its_original(tmp_path, copy):
    outside = tmp_path / 'shared board'
    board = {FOLDER: str(outside)}
    job, twin = (job_in(tmp_path / name, tensorboard=board) for name in ('one', 'two'))
    job.launch(at={19: 'SIGKILL'}, expect=KILLED)
    shutil.copytree(job.work_dir, twin.work_dir, symlinks=True, copy_function=copy)
    before = json_path(job.work_dir).read_bytes(), tensorboard_runs(outside)['.']
    assert f'is a copy of {job.work_dir}' in twin.launch().log
    assert (json_path(job.work_dir).read_bytes(), tensorboard_runs(outside)['.']) == before

    moved = job_in(tmp_path / 'three', tensorboard=board)
    job.work_dir.rename(moved.work_dir)
    assert 'is a copy' not in moved.launch().log
    straight = job_in(tmp_path).uninterrupted().work_dir
    curves = tensorboard_runs(straight)[EVENTS]
    assert {name[:len('run_copy')]: each for name, each in tensorboard_runs(outside).items()} == {
        '.': curves, 'run_copy': curves}
    for each in (twin, moved):  # on MMCV 1.x the first row holds the config
        assert rows(json_path(each.work_dir))[1:] == rows(json_path(straight))[1:]


def earlier(launch):
    def before():
        clock = time.time
        time.time = lambda: clock() - 1000 + 100 * launch  # for a timestamp of its own
        local_time = time.localtime
        time.localtime = lambda seconds=None: local_time(seconds or time.time())
        time.asctime = lambda: time.ctime(time.time())

    return before


def test_curves_stay_in_order_on_nodes_whose_clocks_are_behind(tmp_path):
    job = job_in(tmp_path, epochs=2)
    job.launch(before=earlier(3), at={6: 'SIGTERM'}, expect=75)
    job.launch(before=earlier(2), at={19: 'SIGKILL'}, expect=KILLED)
    job.launch(before=earlier(1))
    assert_whole(job)


def in_one_second_on(node):
    def before():
        event_file_writer.time = SimpleNamespace(time=lambda: 1_700_000_000)
        event_file_writer.socket = SimpleNamespace(gethostname=lambda: node)

    return before


def test_curves_stay_in_order_when_launches_begin_in_the_same_second(tmp_path):
    job = job_in(tmp_path, epochs=1)
    job.launch(before=in_one_second_on('b'), at={6: 'SIGTERM'}, expect=75)
    job.launch(before=in_one_second_on('a'))
    assert_whole(job)


def test_what_a_script_logs_after_training_comes_last(tmp_path):
    def drive(runner, train):
        train()
        writer = (runner.visualizer.get_backend('TensorboardVisBackend').experiment
                  if STACK == 'engine' else
                  next(hook.writer for hook in runner.hooks if hasattr(hook, 'writer')))
        for step in (100, 101):
            writer.close()
            writer.add_scalar('loss' if STACK == 'engine' else 'train/loss', 0, step)
        writer.close()

    job = job_in(tmp_path, epochs=1, drive=drive)
    job.launch(before=in_one_second_on('a'))
    curve = tensorboard_runs(job.work_dir)[EVENTS]['loss' if STACK == 'engine' else 'train/loss']
    assert [step for step, _ in curve] == [4, 8, 12, 100, 101]


def as_the_first_release(launch):
    def before():
        from mm_trainhooks.logs.resumer import LogResumer

        LogResumer.choose = lambda *args: None
        earlier(launch)()

    return before


def flushed_kill(runner):
    writers = ([hook.writer for hook in runner.hooks if hasattr(hook, 'writer')]
               if STACK == 'legacy' else
               [runner.visualizer.get_backend('TensorboardVisBackend').experiment])
    writers[0].flush()
    os.kill(os.getpid(), 9)


def test_a_work_dir_of_the_first_release_goes_on_and_loses_no_row(tmp_path, loop):
    # It kept no smoothed values on MMCV 1.x, so all stops fall on rows.
    job = job_in(tmp_path, loop=loop, stock_checkpoints=None, hooks=[dict(type='AutoResumeHook')])
    job.launch(before=as_the_first_release(1), at={('val', 12, 1): 'SIGTERM'}, expect=75)
    job.launch(before=as_the_first_release(2), at={18: flushed_kill}, expect=KILLED)
    job.launch(before=as_the_first_release(3), at={29: flushed_kill}, expect=KILLED)
    old = {path: data for path, data in contents(job.work_dir).items()
           if 'tfevents' in path.name or path in json_logs(job.work_dir)}
    assert not (job.work_dir / 'run_logs.json').exists() and len(old) >= 4
    job.launch(at={25: 'SIGKILL'}, expect=KILLED)
    job.launch()
    assert {path: path.read_bytes() for path in old} == old
    straight = job.uninterrupted().work_dir
    # On MMCV 1.x it logged a row without a value before a validation that was due.
    assert [row for row in rows(json_path(job.work_dir))
            if row.keys() != {'mode', 'epoch', 'iter', 'lr'}] == rows(json_path(straight))
    curves = tensorboard_runs(job.work_dir)[EVENTS if STACK == 'engine' else 'tf_logs/run']
    for tag, points in tensorboard_runs(straight)[EVENTS].items():
        assert curves[tag] == points or tag in ('learning_rate', 'momentum')


def steps(curves):
    return [step for step, _ in curves['loss' if STACK == 'engine' else 'train/loss']]


def losses(path):
    return [row['loss'] for row in rows(path) if 'loss' in row]


def sharing(folder, shared, **options):
    """All logs that can lie outside the work dir are in `shared`."""
    outside = {FOLDER: str(shared)}
    return Job(folder, **options, config=logging_to(
        tensorboard=outside, json=outside if STACK == 'engine' else {}))


def kept_json(job):
    record, = json.loads((job.work_dir / 'run_logs.json').read_text())['records']
    return job.work_dir / record['paths']['LocalVisBackend' if STACK == 'engine' else 'json']


def test_runs_that_share_a_folder_leave_each_others_files_alone(tmp_path):
    shared = tmp_path / 'shared'
    one, two, stock = (sharing(tmp_path / name, shared, epochs=1) for name in 'abc')
    one.launch(at={2: 'SIGTERM'}, expect=75)  # before its first row
    own = contents(shared)
    two.launch(lr=0.5)
    stock.launch(lr=0.2, hooks=[])
    theirs = {path: data for path, data in contents(shared).items()
              if path not in own and path.name != 'config.py'}
    one.launch()
    assert {path: path.read_bytes() for path in theirs} == theirs
    assert len(losses(kept_json(one))) == len(losses(kept_json(two))) == 3

    stock.launch(lr=0.2, epochs=2, resume=True)  # and only its own rows are joined
    assert len(losses(kept_json(stock))) == 6
    assert not set(losses(kept_json(stock))) & {*losses(kept_json(one)), *losses(kept_json(two))}


@pytest.mark.skipif(STACK != 'engine', reason='on MMCV 1.x the JSON log is in the work dir')
def test_a_record_that_had_the_usual_name_in_a_shared_folder_moves_out_of_it(tmp_path):
    job, usual = sharing(tmp_path, tmp_path / 'shared', epochs=1), tmp_path / 'shared/scalars.json'
    job.launch(at={6: 'SIGTERM'}, expect=75)
    index, old = job.work_dir / 'run_logs.json', kept_json(job)
    index.write_text(index.read_text().replace(old.name, usual.name))
    usual.write_text(text := old.read_text() + '{"loss": 9, "iter": 4, "step": 4}\n')
    old.unlink()
    job.launch()
    assert usual.read_text() == text
    straight = job_in(tmp_path, epochs=1).uninterrupted().work_dir
    assert losses(kept_json(job)) == losses(json_path(straight))


def test_stock_launches_that_did_not_lead_to_the_checkpoint_are_left_out(tmp_path):
    job = job_in(tmp_path, epochs=4)
    stock = dict(hooks=[], expect=KILLED, env={'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': '1'})
    job.launch(before=earlier(1), at={29: flushed_kill}, **stock)
    first = losses(json_logs(job.work_dir)[-1])[:6]
    job.launch(before=earlier(2), at={6: flushed_kill}, lr=0.5, **stock)  # without --resume
    job.launch(before=earlier(3), at={38: flushed_kill}, resume=job.work_dir / 'epoch_2.pth',
               **stock)
    third = losses(json_logs(job.work_dir)[-1])
    job.launch(before=earlier(4), at={10: flushed_kill}, lr=0.5, **stock)
    job.launch(resume=job.work_dir / 'epoch_3.pth')
    logged = losses(json_path(job.work_dir))
    assert logged[:9] == first + third and len(logged) == 12
    curves = tensorboard_runs(job.work_dir)[EVENTS if STACK == 'engine' else 'tf_logs/run']
    assert steps(curves) == list(range(4, 49, 4))
    assert [value for _, value in curves['loss' if STACK == 'engine' else 'train/loss']
            ] == pytest.approx(logged, abs=1e-4)


@pytest.mark.parametrize('hooks', [[], [dict(type='AutoResumeHook')]], ids=['stock', 'ours'])
def test_another_runs_checkpoint_does_not_get_the_rows_of_this_work_dir(tmp_path, hooks):
    job, other = (job_in(tmp_path / name, epochs=2) for name in 'ab')
    job.launch(before=earlier(1), hooks=[], lr=0.5, at={18: flushed_kill}, expect=KILLED)
    other.launch(before=earlier(2), hooks=hooks)
    start = shutil.copy(other.work_dir / 'epoch_1.pth', job.work_dir / 'other.pth')
    shutil.rmtree(other.work_dir)
    assert NO_HISTORY in job.launch(resume=start).log
    assert len(losses(json_path(job.work_dir))) == 3
    assert steps(tensorboard_runs(job.work_dir)[EVENTS if STACK == 'engine' else 'tf_logs/run']
                 ) == [16, 20, 24]


def test_history_is_found_from_a_subfolder_and_from_outside_the_work_dir(tmp_path):
    job = job_in(tmp_path / 'first', epochs=2, keep=9)
    job.launch()
    outside = shutil.copy(checkpoint_at(job, 10), tmp_path)
    fork = job_in(tmp_path / 'by its home', epochs=2)
    assert NO_HISTORY not in fork.launch(resume=outside).log
    assert losses(json_path(fork.work_dir)) == losses(json_path(job.work_dir))

    moved = job.work_dir.rename(tmp_path / 'moved')
    (moved / 'kept').mkdir()
    below = shutil.copy(outside, moved / 'kept')
    fork, before = job_in(tmp_path / 'by its folders', epochs=2), contents(moved)
    fork.launch(resume=below)
    assert losses(json_path(fork.work_dir)) == losses(json_path(moved))
    assert tensorboard_runs(fork.work_dir) == tensorboard_runs(moved) and contents(moved) == before


def test_a_work_dir_that_lost_its_index_keeps_its_history(tmp_path):
    job = job_in(tmp_path)
    job.launch(at={19: 'SIGKILL'}, expect=KILLED)
    (job.work_dir / 'run_logs.json').unlink()
    job.launch()
    assert_whole(job, 'run_2', SECOND_EVENTS)


def test_logs_outside_a_lost_work_dir_go_on(tmp_path):
    job = sharing(tmp_path, tmp_path / 'board', epochs=2, hooks=[
        dict(type='AutoResumeHook', save_every=5, out_dir=str(tmp_path / 'saved'))])
    job.launch(at={14: 'SIGTERM'}, expect=75)
    job.launch(at={18: flushed_kill}, expect=KILLED)
    shutil.rmtree(job.work_dir)
    assert (NO_HISTORY in job.launch().log) == (STACK == 'legacy')
    curves, = tensorboard_runs(tmp_path / 'board').values()
    assert steps(curves) == [4, 8, 12, 16, 20, 24]
    assert STACK == 'legacy' or len(losses(kept_json(job))) == 6


@pytest.mark.long
@pytest.mark.parametrize('loop, interval, ranks',
                         [('iter', 4, 1), ('epoch', 1, 1), ('epoch', 4, 2)])
def test_a_death_between_a_stock_checkpoint_and_the_loggers_loses_no_row(
        tmp_path, loop, interval, ranks):
    job = job_in(tmp_path, loop=loop, interval=interval, ranks=ranks, samples=48 * ranks, epochs=2,
                 stock_checkpoints=1 if interval == 1 else 8,
                 hooks=[dict(type='AutoResumeHook'),  # a stock file has only rank 0's means
                        *[dict(type='InformationWriter')] * (ranks == 1)])
    for iteration in (1, 8) if interval == 1 else (8, 16):
        job.launch(at={iteration: 'SIGKILL'}, expect=None)
    job.launch()
    assert_whole(job)


def test_an_upload_at_the_end_has_the_whole_log(tmp_path):
    upload = dict(out_dir=str(tmp_path / 'bucket'), keep_local=False)
    (tmp_path / 'bucket').mkdir()
    job = Job(tmp_path, epochs=1, config=(
        {f'default_hooks.logger.{key}': value for key, value in upload.items()}
        if STACK == 'engine' else logging_to(json=upload)))
    job.launch(at={6: 'SIGTERM'}, expect=75)
    job.launch()
    path = max((tmp_path / 'bucket').rglob('scalars.json' if STACK == 'engine' else '*.log.json'))
    assert [row['iter'] for row in rows(path) if 'loss' in row] == [4, 8, 12]


def test_an_index_of_a_later_format_is_refused_and_kept(tmp_path):
    job = Job(tmp_path)
    job.work_dir.mkdir()
    (job.work_dir / 'run_logs.json').write_text(json.dumps({'format': 2}))
    assert 'Upgrade mm_trainhooks' in job.launch(expect=1).log
    assert json.loads((job.work_dir / 'run_logs.json').read_text()) == {'format': 2}


def read_the_stock_path(runner):
    path = (f'{runner.log_dir}/vis_data/scalars.json' if STACK == 'engine'
            else f'{runner.work_dir}/{runner.timestamp}.log.json')
    with open(path) as file:
        toy.record('read', losses=file.read().count('"loss"'))


@pytest.mark.parametrize('one_log, losses', [(True, 3), (False, 2)])
def test_a_hook_finds_rows_where_the_stack_puts_them(tmp_path, one_log, losses):
    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', one_log=one_log)], epochs=2)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    for path in json_logs(job.work_dir) * (not one_log):  # two launches may share a timestamp
        path.unlink()
    job.launch(at={14: read_the_stock_path})
    assert job.events('read')[0]['losses'] == losses
    assert json_path(job.work_dir).exists() == one_log

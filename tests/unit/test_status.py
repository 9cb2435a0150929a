"""`status` for many runs, the time left, and what is read from a log of scalars."""
import io
import json
import math
import socket
import time
from types import SimpleNamespace

import pytest

from mm_trainhooks import cli
from mm_trainhooks.cli import status as command
from mm_trainhooks.run.events import Position
from mm_trainhooks.stopping import reporter, status
from mm_trainhooks.timing.report.curves import Curves, main_metric
from mm_trainhooks.validation.records import Records, Validation


def write_log(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('\n'.join(row if isinstance(row, str) else json.dumps(row) for row in rows))


def make_run(work_dir, scores=(), metric='NuScenes/NDS', **fields):
    """Ten epochs of 100 iterations, of which four are done."""
    work_dir.mkdir(parents=True)
    status.write(work_dir, {'state': 'suspended', 'iter': 400, 'epoch': 4, 'max_iters': 1000,
                            'max_epochs': 10, 'seconds_per_iter': 0.5, **fields})
    write_log(work_dir / 'run/vis_data/scalars.json', [
        row for epoch, score in enumerate(scores, 1) for row in (
            dict(lr=0.1, loss=1 / epoch, time=1, epoch=epoch, iter=100 * epoch, step=100 * epoch),
            {'NuScenes/mATE': 1, metric: score, 'time': 1, 'step': epoch})])
    return work_dir


def table(capsys, *words):
    assert cli.main(['status', *map(str, words)]) == 0
    return [' '.join(line.split()) for line in capsys.readouterr().out.splitlines()]


def add_records(work_dir, text='the metric raised KeyError'):
    Records(validations=[Validation(300, 3, 'missing', reason=text),
                         Validation(400, 4, 'scored', {'NuScenes/NDS': 0.2}, seconds_saved=90),
                         Validation(500, 5)]).write(work_dir)
    (work_dir / 'sanity.json').write_text(json.dumps({'format': 1, 'findings': [
        dict(check='rate', subject='', message=f'The rate is 0. {text}', iteration=150)]}))
    (work_dir / 'recovery.json').write_text(json.dumps({'format': 2, 'incidents': [
        dict(kind='step', iterations=[120])]}))


def test_a_folder_of_runs_gives_one_row_each(tmp_path, capsys):
    add_records(make_run(tmp_path / 'bev é/seed 1', [0.1, 0.3], resume_check='identical'))
    make_run(tmp_path / 'done', [3.0, 2.0, 2.5], 'val/mAP_loss', state='finished', iter=1000)
    make_run(tmp_path / 'gone', state='running', host=socket.gethostname(), locked=True,
             updated=time.time())
    make_run(tmp_path / 'remote', state='running', host='another', updated=time.time())
    (make_run(tmp_path / 'torn') / 'status.json').write_text('{')
    (tmp_path / 'latest').symlink_to('done')
    (tmp_path / 'notes.txt').touch()
    (tmp_path / 'empty').mkdir()
    (tmp_path / 'done/best_val_mAP_loss_epoch_2.pth').touch()
    lines = table(capsys, tmp_path)
    assert lines[:7] == [
        'run state progress time left last score best metric incidents findings resume check',
        'bev é/seed 1 suspended 40% of 1000 5m 0.2 (1 pending, 1 missing) 0.3 NDS 1 1 identical',
        'done finished 100% of 1000 - 2.5 2 mAP_loss - - -',
        'gone failed 40% of 1000 5m - - - - - -',
        'remote running 40% of 1000 5m - - - - - -',
        'torn unknown - - - - - - - -', '']
    assert lines[7].startswith('gone: the process is gone') and 'damaged' in lines[8]
    assert table(capsys, *sorted(tmp_path.iterdir())) == lines  # as a shell expands `*`
    first, *others = json.loads(''.join(table(capsys, tmp_path, '--json')))
    assert len(others) == 4 and first['work_dir'] == str(tmp_path / 'bev é/seed 1')
    assert (first['best_score'], first['pending_scores']) == (dict(iteration=200, value=0.3), [500])


def test_one_run_and_its_report_show_all_records_as_text(tmp_path, capsys):
    run = make_run(tmp_path / 'run', [0.1, 0.3], resume_check='differs', resumed_at=[170])
    add_records(run, '<script>\x1b[2J')
    lines = table(capsys, run)
    for line in ('last score: NuScenes/NDS 0.2, after epoch 4', 'pending: the scores of epoch 5',
                 'best score: NuScenes/NDS 0.3, after epoch 2', 'no score: epoch 3: <script>?[2J',
                 'time saved: 1m30s, by computing metrics in the background',
                 'finding: The rate is 0. <script>?[2J'):
        assert line in lines
    assert any(line.startswith('resumes: differs') for line in lines)
    assert cli.main(['report', str(run)]) == 0
    assert set(lines) <= {' '.join(line.split()) for line in capsys.readouterr().out.splitlines()}
    page = (run / 'report.html').read_text('utf-8')
    assert '<script' not in page and 'Suspended at iteration 400 of 1,000.' in page
    assert page.count('<svg') == 3  # loss, score and rate
    for mark in ('resumed at iteration 170', 'step at iteration 120', 'The rate is 0.',
                 'no score for epoch 3'):
        assert page.count(f'<title>{mark}') == 3


def test_the_brief_in_the_status_serves_only_while_it_is_current(tmp_path, capsys):
    brief = dict(metric='NDS', last='0.7', best='0.8', pending=0, missing=0, stamp='')
    run = make_run(tmp_path / 'run', [0.1])
    status.write(run, {**status.read(run), 'scores': brief})
    assert ' 0.7 0.8 NDS ' in table(capsys, tmp_path)[1]
    add_records(run)
    assert ' 0.2 (1 pending, 1 missing) 0.2 NDS ' in table(capsys, tmp_path)[1]
    (run / 'run_id.json').write_text('{"run": "this"}')
    Records('another', validations=[Validation(500, 5)]).write(run)
    assert ' 0.1 0.1 NDS ' in table(capsys, tmp_path)[1]


def test_mistakes_are_explained(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, '_MOST_FOLDERS', 2)
    for name in 'abc':
        (tmp_path / name).mkdir()
    for words, message in (('a', 'has no status.json'), ('ab', 'no run with AutoResumeHook'),
                           ('az', 'z is not a folder'), ('.', 'holds more than 2 folders')):
        assert cli.main(['status', *(str(tmp_path / word) for word in words)]) == 2
        assert message in capsys.readouterr().err


def old(mode, epoch, iteration, **values):
    return dict(mode=mode, epoch=epoch, iter=iteration, lr=0.1, **values)


def new(epoch, step):
    return dict(loss=1.0, time=1, epoch=epoch, iter=step, step=step)


@pytest.mark.parametrize('length, rows, last, scored', [
    (12, [old('train', 1, 10), old('val', 1, 3, s=1), old('train', 2, 10), old('train', 3, 5),
          old('val', 2, 3, s=1)], 29, [12, 24]),
    (12, [old('train', 1, 10), old('train', 2, 20), old('val', 2, 3, s=1)], 20, [24]),
    (None, [old('train', 1, 5), old('train', 1, 10), old('train', 2, 5), old('val', 2, 3, s=1)],
     15, [15]),
    (None, [old('train', 1, 10), old('train', 2, 20), old('val', 2, 3, s=1)], 20, [20]),
    (12, [new(1, 10), new(2, 20), dict(s=1, time=1, step=1)], 20, [12]),
    (None, [new(0, 10), dict(s=1, time=1, step=12), new(0, 20), dict(s=1, time=1, step=0)],
     20, [12, 20]),
    (12, ['[', '{"iter": 1', '"iter": ' + '[' * 5000, {**new(1, 4), 'loss': 10 ** 400},
          {'train_batch/loss': 1, 'step': 4}, dict(s='text', time=1, step=1)], 4, [])])
def test_rows_of_both_stacks_find_their_iteration(tmp_path, length, rows, last, scored):
    write_log(tmp_path / 'run.log.json', [{'config': '"iter": 1'}, *rows])
    curves = Curves(tmp_path, length)
    assert curves.points[-1]['last'] == last
    assert curves.scores == {iteration: {'s': 1} for iteration in scored}
    assert len(Curves(tmp_path, length, scores_only=True).scores) == len(scored)


@pytest.mark.parametrize('names, main', [
    ('pts/car_AP_dist_0.5 pts/mAP pts/NDS', 'pts/NDS'), ('aAcc mIoU', 'mIoU'),
    ('coco/bbox_mAP_50 coco/bbox_mAP', 'coco/bbox_mAP'), ('count depth/rmse', 'depth/rmse'),
    ('KITTI/Car_3D_AP40_easy KITTI/Overall_3D_AP40_moderate', 'KITTI/Overall_3D_AP40_moderate')])
def test_the_main_metric_is_the_usual_one(tmp_path, names, main):
    assert main_metric({1: dict.fromkeys(names.split(), 0.0)}, tmp_path) == main


def test_the_time_left_leaves_out_the_first_batch_and_spreads_validation(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(reporter, 'time', clock)
    monkeypatch.setattr(reporter, 'ControlThread', lambda *arguments: None)
    run = SimpleNamespace(work_dir=tmp_path, warn=print, listen=lambda listener: None,
                          position=Position(998), max_iters=2000, max_epochs=2, status_fields={},
                          ranks=SimpleNamespace(size=1))
    lock = SimpleNamespace(supported=True, still_held=lambda: True)
    writer = reporter.Reporter(run, None, 'launch', lock)
    writer.training_begins(None)

    def step(seconds):
        clock.now += seconds
        run.position = Position(run.position.iter + 1)
        writer.on_step_end(run, None)
        writer.update()
        return status.read(tmp_path).get('seconds_per_iter')

    assert (step(60), step(0.25)) == (None, 0.25)
    writer.on_validation_begin(run)
    clock.now += 100.1
    writer.on_validation_end(run, {})
    assert step(0.25) == pytest.approx(0.35)
    assert status.read(tmp_path)['resumed_at'] == [998]


def test_two_validations_of_one_iteration_keep_both_scores(tmp_path, capsys):
    work_dir = make_run(tmp_path / 'run', iter=999)
    Records(validations=[Validation(400, 4, 'scored', {'NDS': 0.2}),
                         Validation(400, 4, 'scored', {'loss': 3.0})]).write(work_dir)
    text = '\n'.join(table(capsys, work_dir))
    assert 'last score: NDS 0.2' in text and '(99%)' in text


def test_a_name_that_the_terminal_cannot_show_is_no_error(tmp_path, monkeypatch):
    make_run(tmp_path / '\u5b9e\u9a8c 1')
    monkeypatch.setattr('sys.stdout', terminal := io.TextIOWrapper(io.BytesIO(), 'latin-1'))
    assert cli.main(['status', str(tmp_path)]) == 0
    assert b'?? 1' in terminal.buffer.getvalue()


def test_only_the_curve_that_was_not_finite_is_marked(tmp_path, monkeypatch):
    write_log(tmp_path / 'vis_data/scalars.json', [
        dict(lr=0.1, loss=loss, grad_norm=norm, iter=step, step=step)
        for step, loss, norm in ((1, 2, math.inf), (2, 1, 1), (3, math.nan, 1))])
    monkeypatch.setenv('HOME', str(tmp_path))
    assert cli.main(['report', str(tmp_path), '--out=~/page.html']) == 0
    plots = {plot.split('"')[0]: plot
             for plot in (tmp_path / 'page.html').read_text('utf-8').split('aria-label="')[1:]}
    assert {title: [step for step in (1, 2, 3) if f'not finite in iterations {step}' in plot]
            for title, plot in plots.items()} == {
                'Loss': [3], 'Learning rate': [], 'Gradient norm': [1]}

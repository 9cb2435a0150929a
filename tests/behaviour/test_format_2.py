"""Files of format 2. They must keep working: never remake them.

Each is the toy job on 2 ranks with EMA, a memory and a switch, stopped at iteration 27. Beside the
checkpoint lie its status and its record of logs. `adapted` is one rank, with switches that are
values, a buffer that a step made, and the incidents of a corrupt file that other samples draw.
"""
import json
import shutil
from pathlib import Path

import pytest

from harness import STACK, Job, adapting, stateful, toy, troubles  # noqa: F401 - registers hooks
from mm_trainhooks.recovery import ledger

STORED = Path(__file__).with_name('format_2') / STACK
OPTIONS = dict(ranks=2, samples=96, ema=True, stock_checkpoints=None, validate=False,
               net='harness.stateful.Banked', dataset='harness.stateful.Piped',
               hooks=[dict(type='AutoResumeHook', keep=1), dict(type='Switch', what='pipeline')])

ADAPTED = dict(stock_checkpoints=None, validate=False, net='harness.unusual.LateBuffer',
               dataset='harness.adapting.Damaged', env=troubles.plan(corrupt=[7]),
               hooks=[dict(type='AutoResumeHook', keep=1), dict(type='RecoveryHook'),
                      dict(type='SetsDifficulty')])


def note_state(runner, train):
    def note(runner, **_):
        net = stateful.net_of(runner)
        toy.record('state', iter=runner.iter, next_id=int(net.next_id),
                   weights=toy.digest(runner.model.state_dict().values()),
                   feature=net.metas and net.metas['feature'].tolist(),
                   shift=stateful.loader_of(runner).dataset.pipeline[0].by)

    runner.hooks[-1].before_train_iter = note
    train()


@pytest.mark.parametrize('out_dir', [False, True])
def test_a_format_2_run_resumes_to_known_weights_memories_and_pipeline(tmp_path, out_dir):
    job = Job(tmp_path, **OPTIONS)
    shutil.copytree(STORED / 'work', job.work_dir)
    if out_dir:
        job.move_checkpoints_to_out_dir()
    log = job.launch(drive=note_state).log
    assert 'Not bit-exact' not in log
    for rank, expected in enumerate(json.loads((STORED / 'expected.json').read_text())):
        assert job.events('state', rank)[0] == expected['state']
        assert [step['indices'] for step in job.events('step', rank)] == expected['indices']
    assert (job.status['state'], job.status['launches']) == ('finished', 2)
    rows = next(job.work_dir.glob('run/vis_data/scalars.json' if STACK == 'engine'
                                  else 'run.log.json')).read_text()
    assert rows.count('"loss"') == 9


def note_adapted(runner, train):
    def note(runner, **_):
        toy.record('state', iter=runner.iter, shift=stateful.loader_of(runner).dataset.shift,
                   weights=toy.digest(runner.model.state_dict().values()))

    runner.hooks[-1].before_train_iter = note
    train()


def test_switched_values_late_keys_and_incidents_come_back(tmp_path):
    job = Job(tmp_path, **ADAPTED)
    shutil.copytree(STORED / 'adapted', job.work_dir)
    expected = json.loads((job.work_dir / 'expected.json').read_text())
    assert [each.stored() for each in ledger.read(job.work_dir)] == json.loads(
        (job.work_dir / ledger.NAME).read_text())['incidents']
    assert 'Not bit-exact' not in job.launch(drive=note_adapted).log
    assert job.events('state')[0] == expected and expected['shift'] > 0
    assert len(job.events('round')) == 1

"""Files of format 3, and `run_id.json` of format 1. They must keep working: never remake them.

Each is the toy job, stopped at iteration 15. It has a moved tensor, a dict with one changing key,
a flag with its effect, a replayed pipeline, and long lists.
"""
import json
import shutil
from pathlib import Path

from harness import STACK, Job, composed, idioms, stateful, toy  # noqa: F401 - registers hooks

STORED = Path(__file__).with_name('format_3') / STACK
OPTIONS = dict(epochs=2, clip=True, stock_checkpoints=None, validate=False,
               net='harness.idioms.Edited', dataset='harness.stateful.Piped',
               hooks=[dict(type='AutoResumeHook', keep=1), dict(type='Switch', what='pipeline'),
                      dict(type='SecondStage', what='clipping'), dict(type='KeepsEveryLoss')])


def note_state(runner, train):
    def note(runner, **_):
        toy.record('state', iter=runner.iter, max_norm=composed.clipping(runner)['max_norm'],
                   weights=toy.digest(runner.model.state_dict().values()),
                   shift=stateful.loader_of(runner).dataset.pipeline[0].by)

    runner.hooks[-1].before_train_iter = note
    train()


def first_step(job):
    return [job.events(kind)[0] for kind in ('state', 'used', 'losses')]


def test_a_format_3_run_resumes_to_known_state_as_the_same_run(tmp_path):
    job = Job(tmp_path, **OPTIONS)
    shutil.copytree(STORED / 'work', job.work_dir)
    assert 'Not bit-exact' not in job.launch(drive=note_state).log
    assert first_step(job) == json.loads((STORED / 'expected.json').read_text())
    old, new = (json.loads((folder / 'run_id.json').read_text())
                for folder in (STORED / 'work', job.work_dir))
    assert (new['run'], new['line']) == (old['run'], old['line'])
    assert not (job.work_dir / 'iter_0000000015_epoch_0001_inneriter_00000003.pth').exists()

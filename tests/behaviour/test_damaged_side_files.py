"""Beside a sound checkpoint, no damaged file that only reports ends a run."""
import json

import pytest

from harness import Job
from mm_trainhooks.base import files

HOOKS = [dict(type='AutoResumeHook'), dict(type='IterationTimer')]
EDITS = {'status.json': lambda value: value.update(launches=None),
         'run_logs.json': lambda value: value['records'][0].pop('line'),
         'timing/rank0.json': lambda value: value.update(width=0)}


@pytest.mark.parametrize('nested', [False, True], ids=['one value', 'deep nesting'])
def test_they_are_set_aside_and_the_resume_is_exact(tmp_path, nested):
    job = Job(tmp_path, hooks=HOOKS, epochs=2)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    texts = {}
    for name, edit in EDITS.items():
        value = json.loads((job.work_dir / name).read_text())
        edit(value)
        texts[name] = '[' * 2000 if nested else json.dumps(value)
        (job.work_dir / name).write_text(texts[name])
    partial = job.work_dir / f'timing/.rank0.json.0123abcd{files.PARTIAL_SUFFIX}'
    partial.touch()
    log = job.launch().log
    job.assert_same_as_uninterrupted()
    assert 'rank0.json is damaged' in log
    for name, text in texts.items():
        assert (job.work_dir / f'{name}.damaged').read_text() == text
        assert json.loads((job.work_dir / name).read_text())['format'] == 1
    assert job.status['state'] == 'finished' and not partial.exists()

"""Files of format 1, as the first release wrote them. They must keep working: never remake them.

Each is the toy job on 2 ranks with EMA, stopped at iteration 18.
"""
import json
import shutil
from pathlib import Path

import pytest

from harness import STACK, Job, toy
from mm_trainhooks.cli import main
from mm_trainhooks.data.seeding import Seeds, derive

STORED = Path(__file__).with_name('format_1') / STACK
OPTIONS = dict(ranks=2, samples=96, ema=True, stock_checkpoints=None)


def note_loaded_weights(runner, train):
    runner.hooks[-1].before_train_iter = lambda runner, **_: toy.record(
        'loaded', weights=toy.digest(runner.model.state_dict().values()))
    train()


@pytest.mark.parametrize('out_dir', [False, True])
def test_a_format_1_run_resumes_to_known_samples_noise_and_state(tmp_path, capsys, out_dir):
    job = Job(tmp_path, **OPTIONS)
    shutil.copytree(STORED / 'work', job.work_dir)
    if out_dir:
        job.move_checkpoints_to_out_dir()
    assert main(['status', str(job.work_dir)]) == 0
    assert 'iteration 18 of 36' in capsys.readouterr().out

    assert 'Not bit-exact' not in job.launch(drive=note_loaded_weights).log
    for rank, expected in enumerate(json.loads((STORED / 'expected.json').read_text())):
        steps = job.events('step', rank)
        assert [step['indices'] for step in steps] == expected['indices']
        assert steps[0]['noise'] == expected['first_noise']
        assert "'steps': 19, 'epochs': 2" in steps[0]['counter']
        assert f"'rank': {rank}" in steps[0]['counter']
        assert job.events('loaded', rank)[0]['weights'] == expected['weights']
        assert [step['lr'] for step in steps[:2]] == pytest.approx(expected['lr'])
    assert job.status['launches'] == 2


def test_the_derivation_of_seeds():
    seeds = Seeds(7, rank=1)
    assert [seeds.sampler(2, 3), seeds.batch('sample', 2, 3), seeds.stage('step', 5)] == [
        '7/sampler/0/2/3', '7/sample/1/2/3', '7/step/0/5']
    assert derive('7/step/0/5') == (
        10126112460315859986, 3035070112, 15863932398497441854, 13099660662052604849)

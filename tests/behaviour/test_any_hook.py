"""Whatever a hook does, and wherever the job stops, a resume does no harm.

HOOKS=200 tries that many, in place of the few that keep the suite short.
"""
import os
import random
import re

import pytest

from harness import Job, composed


def files_of(job):
    return {path.name: path.read_bytes() for path in job.work_dir.glob('file*')}


@pytest.mark.parametrize('seed', range(int(os.environ.get('HOOKS', 16))))
def test_the_weights_are_the_same_or_the_log_names_the_hook(tmp_path, seed):
    draw = random.Random(seed)
    stage, guard, change, _ = parts = composed.draw_parts(draw)
    source = composed.compose(*parts)
    options = dict(hooks=[dict(type='AutoResumeHook', save_every=5), dict(type='Composed')],
                   net='harness.composed.Net', dataset='harness.stateful.Piped', samples=24,
                   clip=True, validate=False, stock_checkpoints=None)
    job, straight = Job(tmp_path / 'stopped', **options), Job(tmp_path / 'straight', **options)
    straight.launch()
    log = ''
    for stop in sorted(draw.sample(range(1, 18), 2)):
        signal = draw.choice(['SIGTERM', 'SIGTERM', 'SIGKILL'])
        log += job.launch(at={stop: signal}, expect=75 if signal == 'SIGTERM' else -9).log
    # An epoch is finished for good once a checkpoint lies beyond it.
    epoch = max((int(path.name.split('_')[3]) for path in job.checkpoints), default=0)
    finished = {name: data for name, data in files_of(job).items() if int(name[4]) < epoch}
    log += job.launch().log
    assert finished.items() <= files_of(job).items(), source
    named = re.search(r'Not bit-exact.*(Composed|Runner\.done)|leave out.*Composed\.since', log)
    out_of_reach = guard == 'a time' or change == 'a global' or (stage.endswith('iter') and (
        change in composed.STRUCTURE or guard == 'a flag on the runner'))
    assert out_of_reach or not named, source
    if not named or job.result == straight.result:
        assert job.result == straight.result, source
        assert files_of(job) == files_of(straight), source

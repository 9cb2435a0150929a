"""Each model is stopped by SIGTERM several times, and compared with a run that never stopped."""
import itertools
import math
import re
from pathlib import Path

import pytest

from .launches import Training
from .models import MODELS
from .shrinking import ITERATIONS

EXACT = [model for model in MODELS if not model.inexact]
INEXACT = [model for model in MODELS if model.inexact]

# Shrinking changes the batch and the length of training, which these two checks rightly name.
SANITY = dict(type='mm_trainhooks.SanityCheckHook', ignore=('batch_size', 'schedule'))


def for_each(models):
    return pytest.mark.parametrize('model', models, ids=lambda model: model.name.replace(' ', '_'))


def assert_trained_each_iteration_once(training):
    seen = training.seen()
    assert [step['moment'] for step in seen] == [*range(1, ITERATIONS + 1), 'end']
    assert len({step['weights'] for step in seen}) > 2
    assert all(math.isfinite(float(loss)) for loss in seen[-2]['losses'].values())


def assert_no_finding(training):
    assert re.findall('(?:Sanity check:|SanityCheckHook goes on without).*', training.log) == []


def warnings_of(training):
    return sorted(set(re.findall('Not bit-exact.*', training.log)))


@for_each(EXACT)
def test_resumes_exactly(model, project, tmp_path):
    # Only this run has these hooks, so equal weights also show that they do no harm.
    straight = Training(model, project, tmp_path / 'straight',
                        hooks=[dict(type='mm_trainhooks.RecoveryHook'), SANITY]).launch()
    assert_no_finding(straight)
    assert not (tmp_path / 'straight/recovery.json').exists()
    assert model.switch in straight.log
    assert_trained_each_iteration_once(straight)
    stopped = Training(model, project, tmp_path / 'stopped', overlap=1).launch_with_stops()
    verdicts = re.findall(r'Resume check: (\w+)', stopped.log)
    assert set(verdicts) == {'identical'} and 'could not record' not in stopped.log
    for rank in range(model.ranks):
        seen = stopped.seen(rank)
        assert len(seen) == ITERATIONS + 1 + len(verdicts)  # only an overlap is trained twice
        assert [step for step, _ in itertools.groupby(seen)] == straight.seen(rank)
    assert warnings_of(stopped) == []


@for_each(INEXACT)
def test_trains_on_and_says_that_it_is_inexact(model, project, tmp_path):
    stopped = Training(model, project, tmp_path / 'stopped', hooks=[SANITY]).launch_with_stops()
    assert_no_finding(stopped)
    assert_trained_each_iteration_once(stopped)
    assert model.switch in stopped.log
    assert any(model.inexact in warning for warning in warnings_of(stopped))


def test_verify_finds_what_dynamic_rcnn_loses_without_carry(project, tmp_path, capfd):
    model = next(model for model in MODELS if model.name == 'Dynamic R-CNN')
    assert Training(model, project, tmp_path / 'run', carry=False).verify('--iters', '4') == 1
    output = capfd.readouterr().out
    assert 'Source: model state' in output and 'does not hold: roi_head.' in output
    assert 'the sampler' not in output  # AspectRatioBatchSampler's, in an epoch that was cut short


def test_the_manual_lists_each_config():
    page = (Path(__file__).parents[2] / 'docs/tested-models.md').read_text()
    assert set(re.findall(r'^\| (mm\w+) \| `(.+?)` \|', page, re.MULTILINE)) == {
        (model.toolbox, Path(model.config).name) for model in MODELS}

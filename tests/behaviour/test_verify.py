"""`mm-trainhooks verify` finds each way of not resuming exactly, and touches nothing real."""
import re
import sys

import pytest
import torch

from harness import STACK, planted
from harness.project import Project, fork_trials
from mm_trainhooks import cli
from mm_trainhooks.trials import launch

NO_CARRY = dict(type='AutoResumeHook', carry=False)


def one_epoch(folder, **options):
    """Such a run has only the first of the three stops."""
    return Project(folder, epochs=1, **options)


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    fork_trials(monkeypatch)


@pytest.mark.long
def test_a_healthy_run_without_a_seed_resumes_exactly(tmp_path, capfd, loop):
    project = Project(tmp_path, loop=loop, seed=None, workers=2, samples=16, validate=True,
                      ema=STACK == 'engine', net='harness.planted.WithStem',
                      dataset='harness.planted.Piped')
    output = project.verify(capfd)
    assert 'toy config.py resumes exactly' in output
    assert 'Stopped after iteration 3; after iteration 6 and a validation' in output
    assert 'Note' not in output
    assert not project.work_dir.exists()


@pytest.mark.long
def test_our_other_hooks_raise_no_false_alarm(tmp_path, capfd):
    hooks = [dict(type=name) for name in ('AutoResumeHook', 'GradChecker', 'IterationTimer',
                                          'InformationWriter', 'PrefetchHook', 'HangWatchdogHook')]
    hooks.append(dict(type='RuntimeProfiler', interrupt=True))
    output = Project(tmp_path, hooks=hooks, dataset='harness.planted.Piped').verify(capfd)
    assert output.endswith(
        'to the bit, in all 15 iterations.\n'
        'Stopped after iteration 3; after iteration 12, in the last epoch.\n'
        'Not tested: hooks that first act in iterations 16 to 36; a stop right after a '
        'validation.\n')


@pytest.mark.parametrize('workers', [0, 2])
def test_a_transform_with_a_hidden_counter(tmp_path, capfd, workers):
    project = one_epoch(tmp_path, dataset='harness.planted.Counting', workers=workers)
    output = project.verify(capfd, expect=1)
    assert 'The resumed run differs, first in iteration 4.\nSource: augmentation.' in output
    assert '  EveryFifth (pipeline[1][1]) gave another result' in output
    assert 'without a stop' not in output


def test_a_transform_with_its_own_generator(tmp_path, capfd):
    output = one_epoch(tmp_path, dataset='harness.planted.Unseeded').verify(capfd, expect=1)
    assert 'even without a stop, first in iteration 1.\nSource: augmentation.' in output
    assert '  OwnGenerator (pipeline[1][1]) gave' in output


def test_an_unsaved_memory_is_blamed_and_a_scratch_attribute_is_not(tmp_path, capfd):
    project = one_epoch(tmp_path, net='harness.planted.TemporalWithScratch', hooks=[NO_CARRY])
    output = project.verify(capfd, expect=1)
    assert 'The resumed run differs, first in iteration 4.\nSource: model state.' in output
    assert 'net.stem (Stem) computed another result' in output
    assert 'does not hold: net.stem.previous.\n' in output
    assert 'buffer' not in output


def test_a_memory_in_a_plain_attribute_is_exact_by_default(tmp_path, capfd):
    output = one_epoch(tmp_path, net='harness.planted.TemporalWithScratch', hooks=[]).verify(capfd)
    assert 'resumes exactly' in output
    assert 'has no AutoResumeHook' in output


def test_state_that_is_lost_before_it_has_any_effect(tmp_path, capfd):
    project = one_epoch(tmp_path, net='harness.planted.CountsSteps',
                        hooks=[NO_CARRY, dict(type='KeepsASecondModel')])
    output = project.verify(capfd, expect=1)
    assert 'loses state, though' in output and 'resumes exactly' not in output
    assert 'does not hold net.stem.steps, runner.second. ' in output


def test_what_the_user_said_to_forget_is_not_held_against_the_config(tmp_path, capfd):
    project = one_epoch(tmp_path, net='harness.planted.CountsSteps',
                        hooks=[dict(type='AutoResumeHook', forget=['Stem.steps'])])
    assert 'resumes exactly' in project.verify(capfd)


def test_state_that_only_a_validation_changes(tmp_path, capfd, loop):
    rarely = ({'train_cfg.val_interval': 1000} if STACK == 'engine'
              else {'evaluation': dict(start=1000)})
    project = Project(tmp_path, loop=loop, epochs=2, validate=True, config=rarely, hooks=[NO_CARRY],
                      net='harness.planted.ChangedByValidation')
    output = project.verify(capfd, expect=1)
    assert 'The resumed run differs, first in iteration 7.\nSource: model state.' in output
    assert 'does not hold: net.validated.\n' in output


@pytest.mark.long
def test_a_switch_late_in_a_long_schedule(tmp_path, capfd):
    project = Project(tmp_path, epochs=20, validate=True, net='harness.planted.ReadsAGlobal',
                      hooks=[dict(type='AutoResumeHook'), dict(type='SetsAGlobal')])
    output = project.verify(capfd, '--keep', tmp_path / 'kept', expect=1)
    assert 'The resumed run differs, first in iteration 13.' in output
    assert 'look for state in a global' in output
    assert 's 16 to 240; training in epochs 3 to 19, of which only the hooks ran.' in output
    assert len(list(tmp_path.glob('kept/straight/work/epoch_*.pth'))) == 2


def test_a_hook_that_cannot_bear_an_empty_epoch_limits_the_verdict(tmp_path, capfd):
    output = Project(tmp_path, epochs=4, hooks=[dict(type='AveragesEachEpoch')]).verify(capfd)
    assert 'in all 6 iterations' in output
    assert 's 7 to 48; epochs 2 to 4; a stop in the last epoch; a stop right after' in output
    assert 'training failed: ZeroDivisionError: division by zero' in output


def test_a_metric_that_wants_every_sample_is_left_out(tmp_path, capfd, monkeypatch):
    def insist(self, results, **_):
        assert len(results) == 10

    monkeypatch.setattr('harness.engine_job.ToyMetric.compute_metrics' if STACK == 'engine'
                        else 'harness.legacy_job.Validation.evaluate', insist)
    output = one_epoch(tmp_path, loop='iter', validate=True).verify(capfd)
    assert 'after iteration 6 and a validation' in output
    assert 'Note' not in output


def test_sample_order(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr('harness.toy.ShufflesAnyhow', planted.ShufflesAnyhow, raising=False)
    output = one_epoch(tmp_path, sampler='ShufflesAnyhow').verify(capfd, expect=1)
    assert 'Source: sample order.' in output
    assert 'The run itself warned: Not bit-exact: the sampler' in output


def test_a_learning_rate_from_a_hook_that_saves_nothing(tmp_path, capfd):
    project = one_epoch(tmp_path, hooks=[NO_CARRY, dict(type='OwnDecay')])
    output = project.verify(capfd, expect=1)
    assert 'The resumed run differs, first in iteration 4.\nSource: learning rate.' in output
    assert '0.025 in one run, 0.1 in the resumed one' in output
    assert 'does not hold: OwnDecay.calls.' in output


@pytest.mark.parametrize('net, where, line', [
    ('planted.NoisyForward', 'forward pass of Mul gave two results for the same input, in net.stem',
     'return features * _rounding_error()'),
    ('planted.NoisyBackward', 'gave two gradients for the result of Mul, in net.gate (Gate)',
     'return features * (features.tanh() + mask).softmax(1)')])
def test_kernels_that_are_not_deterministic(tmp_path, capfd, net, where, line):
    output = one_epoch(tmp_path, net=f'harness.{net}').verify(capfd, expect=1)
    assert 'without a stop, first in iteration 1.\nSource: kernels that are not det' in output
    assert where in output and line in output
    assert 'The stops added no difference' in output and 'With --allow-noise' in output


@pytest.mark.long
def test_a_custom_backward_is_named_and_its_noise_can_be_allowed(tmp_path, capfd, loop):
    project = Project(tmp_path, loop=loop, validate=True, net='harness.hidden.Jitters')
    output = project.verify(capfd, '--allow-noise')
    assert re.search(r'backward pass of Jitter gave two gradients for the same input, in '
                     r'net.backbone.sampling \(Sampling\).\n.*hidden.py:\d+\n'
                     r' *sampled = Jitter.apply\(doubled\)\n *Its code is at .*hidden.py', output)
    assert 'These differ after it' not in output and 'as exactly as its kernels allow' in output
    assert 'Stopped after iteration 3; after iteration 6 and a validation' in output


@pytest.mark.parametrize('net, words', [
    ('JittersAndCounts', 'first in iteration 4.\nSource: lost state.'),
    ('JittersAndScalesGradients', 'the weights were updated in another way'),
    ('DrawsWithoutASeed', 'too much for rounding')])
def test_allowing_noise_allows_nothing_else(tmp_path, capfd, net, words):
    output = one_epoch(tmp_path, net=f'harness.hidden.{net}').verify(capfd, '--allow-noise',
                                                                     expect=1)
    assert words in output and 'as exactly as' not in output


def test_noise_is_not_allowed_if_no_iteration_was_trained_twice(tmp_path, capfd):
    project = Project(tmp_path, samples=12, epochs=2, net='harness.hidden.Jitters')
    output = project.verify(capfd, '--allow-noise', expect=1)
    assert 'Lost state could hide' in output


def test_an_unsaved_memory_is_named_behind_noisy_kernels(tmp_path, capfd):
    project = one_epoch(tmp_path, net='harness.planted.NoisyTemporal', hooks=[NO_CARRY])
    output = project.verify(capfd, '--allow-noise', expect=1)
    assert 'Source: kernels' in output
    assert 'does not hold: net.stem.previous.\n' in output


@pytest.mark.long
def test_two_ranks(tmp_path, capfd):
    project = one_epoch(tmp_path, ranks=2, dataset='harness.planted.CountingOnRank1')
    output = project.verify(capfd, *project.own_command('--launcher', 'pytorch'), expect=1)
    assert 'The resumed run differs, first in iteration 4 on rank 1.' in output
    assert 'EveryFifth' in output


def test_a_hidden_counter_is_found_behind_noisy_kernels(tmp_path, capfd):
    output = one_epoch(tmp_path, net='harness.planted.NoisyBackward',
                       dataset='harness.planted.Counting').verify(capfd, expect=1)
    assert 'Source: kernels' in output
    assert 'EveryFifth' in output


def test_accumulation_can_leave_no_point_to_stop_at(tmp_path, capfd):
    assert 'raise --iters' in one_epoch(tmp_path, accumulate=8).verify(capfd, expect=2)


def test_the_runs_go_on_until_an_update_has_followed_the_resume(tmp_path, capfd):
    project = one_epoch(tmp_path, accumulate=4,
                        hooks=[NO_CARRY, dict(type='GradChecker'), dict(type='ShrinksUpdates')])
    output = project.verify(capfd, expect=1)
    assert 'Resuming after iteration 4' in output and 'differs, first in iteration 8' in output
    assert 'parse_losses' not in output  # GradChecker's own patch is no lost state


@pytest.mark.skipif(torch.__version__.startswith('1.'), reason='needs vmap')
def test_a_module_that_is_called_under_vmap(tmp_path, capfd):
    assert 'resumes exactly' in one_epoch(tmp_path, net='harness.planted.Mapped').verify(capfd)


def test_transforms_that_share_their_random_parameters(tmp_path, capfd):
    pytest.importorskip('mmcv.transforms')
    project = one_epoch(tmp_path, dataset='harness.planted.SharesRandomParameters')
    assert 'resumes exactly' in project.verify(capfd)


def test_weights_in_the_real_work_dir_can_be_read_but_not_written(tmp_path, capfd, monkeypatch):
    project = one_epoch(tmp_path, hooks=[dict(type='Export', file=str(tmp_path / 'work/net.pth'))])
    project.launch()
    before = project.files()
    monkeypatch.setenv('EXPORT_EXISTS', '1')
    assert 'resumes exactly' in project.verify(capfd)
    assert project.files() == before


@pytest.mark.long
def test_the_real_run_and_its_slurm_job_are_left_alone(tmp_path, capfd, monkeypatch):
    project = Project(tmp_path, stock_checkpoints=2, hooks=[
        dict(type='AutoResumeHook', out_dir=str(tmp_path / 'work/saves'), time_limit='1h'),
        dict(type='Diary', file=str(tmp_path / 'work/diary.txt'))])
    project.launch(at={17: 'SIGTERM'}, expect=75)
    before = project.files()
    scontrol = tmp_path / 'bin/scontrol'
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\ntouch "$0.called"\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv('PATH', str(scontrol.parent), prepend=':')
    monkeypatch.setenv('SLURM_JOB_ID', '42')
    resume, stock_hook = (('--resume', 'default_hooks.checkpoint') if STACK == 'engine'
                          else ('--resume-from', 'checkpoint_config'))
    output = project.verify(capfd, '--keep', tmp_path / 'kept é', *project.own_command(
        '--work-dir', project.work_dir, resume, project.work_dir / 'saves/latest_iter.pth',
        '--cfg-options', f'{stock_hook}.out_dir={project.work_dir}/stock',
        f'work_dir={project.work_dir}'))
    assert 'resumes exactly' in output
    assert project.files() == before
    assert not scontrol.with_suffix('.called').exists()
    assert 'Resuming at iteration 3' in (tmp_path / 'kept é/interrupted/output.log').read_text()


def test_a_script_that_adds_the_real_work_dir_is_stopped_before_it_writes(tmp_path, capfd,
                                                                         monkeypatch):
    project = Project(tmp_path)
    execute = launch.execute
    monkeypatch.setattr(launch, 'execute', lambda words, *rest: execute(
        [*words, f'--work-dir={project.work_dir}'], *rest))
    assert f'sets the work dir to {project.work_dir}' in project.verify(capfd, expect=2)
    assert not project.work_dir.exists()


@pytest.mark.parametrize('flags, message', [
    (['--iters', '1'], '--iters 1 leaves no room'),
    (['--cfg-options', 'lr'], "'lr' is not KEY=VALUE"),
    (['--keep', '{folder}'], 'is not an empty folder'),
    (['--keep', '{config}/runs'], 'cannot be used: Not a directory'),
    (['--', sys.executable, 'train.py'], 'must name the config'),
    (['--', '{folder}/absent', '{config}'], 'could not be started'),
    (['--', 'true', '{config}'], 'ended without training'),
    (['--', 'sh', '-c', 'echo no such dataset; exit 3', '{config}'], 'with 3:\nno such dataset'),
])
def test_bad_input(tmp_path, capfd, flags, message):
    project = Project(tmp_path)
    flags = [flag.format(folder=tmp_path, config=project.config) for flag in flags]
    assert message in project.verify(capfd, *flags, expect=2)


@pytest.mark.skipif(STACK != 'legacy', reason='MMEngine has a command of ours')
def test_mmcv_1_needs_the_command(tmp_path, capfd):
    assert cli.main(['verify', str(Project(tmp_path).config)]) == 2
    assert '-- python tools/train.py' in capfd.readouterr().err

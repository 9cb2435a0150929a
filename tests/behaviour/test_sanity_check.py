"""SanityCheckHook in real jobs. Each job makes several mistakes, or uses several idioms."""
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import STACK, Job, mistakes, toy
from mm_trainhooks.hooks.sanity_check import SanityCheckHook
from mm_trainhooks.sanity import findings, rank_weights, same_samples

SANITY, RESUME = dict(type='SanityCheckHook'), dict(type='AutoResumeHook')
SHORT = dict(epochs=2, validate=False, stock_checkpoints=None,
             config=mistakes.with_milestones(1))
FIXED = {'FIXED': '1'}


def found(job, *logs):
    """Returns the stored messages by check. Each was logged once, and no check failed."""
    messages = {}
    for finding in findings.read(job.work_dir):
        messages[finding.check] = f'{messages.get(finding.check, "")}{finding.message}\n'
    for log in logs:
        assert 'goes on without the check' not in log
        assert sorted(re.findall(r"Sanity check: .* ignore='(\w+)'", log)) == sorted(
            finding.check for finding in findings.read(job.work_dir))
    return messages


@pytest.fixture
def weights(tmp_path):
    """A classifier's file, whose keys begin with `backbone.`."""
    path = tmp_path / 'pre trained é.pth'
    torch.save({'state_dict': mistakes.trained(nn.ModuleDict({'backbone': mistakes.Backbone()}))},
               path)
    return {'WEIGHTS': str(path)}


def test_each_mistake_of_a_careless_job_is_named(tmp_path, weights):
    config, drive = mistakes.with_custom_keys({'encodr': dict(lr_mult=0.1)})

    def replace_head(runner):
        mistakes.model_of(runner).net.head.bias = nn.Parameter(torch.zeros(3))

    def freeze_statistics(runner):
        mistakes.model_of(runner).net.frozen_bn.eval()

    job = Job(tmp_path, hooks=[SANITY], net='harness.mistakes.Careless', env=weights, drive=drive,
              sampler='Unseeded', stock_checkpoints=None,
              at={1: replace_head, 12: freeze_statistics},
              config={**config, **mistakes.with_milestones(8, 11),
                      'auto_scale_lr': dict(enable=False, base_batch_size=16)})
    messages = found(job, job.launch().log)
    expected = {
        'pretrained': [f'{weights["WEIGHTS"]} is in net.encoder', "prefix='backbone.'"],
        'custom_keys': ["'encodr'", "nearest name is 'encoder'"],
        'batch_size': ['is 4 (4 samples x 1 rank)', 'base_batch_size=16',
                       'counts=4' if STACK == 'engine' else 'cumulative_iters=4'],
        'schedule': ['after epoch 8', 'training ends after epoch 3'],
        'unregistered_layers': ['net.blocks is a plain list', 'nn.ModuleList'],
        'untrained_parameters': ['in no optimizer: net.head.bias.', 'are called: net.gate (all',
                                 'never used: net.spare (all'],
        'constant_loss': ["'loss_size' has no gradient", "'loss_new' has no gradient"],
        'unsummed_loss': ["'depth' is computed like a loss", "'loss_depth'"],
        'same_order': ['Unseeded should shuffle'],
        'validation_state': ['changes net.calls, net.memory, and'],
        'frozen_batchnorm': ['after it: net.frozen_bn.']}
    assert messages.keys() == expected.keys()
    assert not [(words, messages[check]) for check in expected for words in expected[check]
                if words not in messages[check]]


def test_each_way_to_lose_pretrained_weights_gets_its_own_advice(tmp_path):
    def new(**wrapped):
        return mistakes.trained(nn.ModuleDict(wrapped) if wrapped else mistakes.Backbone())

    half = {key: value.half() for key, value in new().items()}
    (tmp_path / 'hub/checkpoints').mkdir(parents=True)
    for name, saved in {
        'forgotten': new(), 'nested': {'model': new()}, 'other': new(conv=nn.Conv1d(3, 5, 7)),
        'hub/checkpoints/downloaded': new(trunk=mistakes.Backbone()), 'half': half,
        'old_style': new(),
        # It shares frozen layers with a file that was loaded.
        'detector': {**new(model=toy.Net()), **{f'model.x.{key}': half[key] for key in half}},
    }.items():
        torch.save(saved, tmp_path / f'{name}.pth')
    job = Job(tmp_path, hooks=[SANITY], net='harness.mistakes.ManyBackbones', batch_size=2,
              env={'FOLDER': str(tmp_path), 'TORCH_HOME': str(tmp_path)},
              load_from=str(tmp_path / 'detector.pth'),
              **{**SHORT, 'epochs': 5, 'config': mistakes.with_milestones(4)})
    messages = found(job, job.launch().log)
    advice = dict(re.findall(r'(\w+)\.pth is in .*? weights\. (.*)', messages.pop('pretrained')))
    expected = {'forgotten': 'super().init_weights()', 'nested': "checkpoint['model']",
                'other': 'no prefix makes', 'downloaded': "prefix='trunk.'",
                'old_style': 'Give net.old_style.0 init_cfg', 'detector': "keywords='model.'"}
    assert advice.keys() == expected.keys()
    assert not [advice[name] for name, words in expected.items() if words not in advice[name]]
    assert 'round their updates away: net.coarse.' in messages.pop('untrained_parameters')
    assert 'into training mode: net.norm.' in messages.pop('frozen_batchnorm')
    assert not messages  # the frozen head's loss is no mistake


def test_an_optimizer_that_never_steps_is_named_also_just_after_a_validation(tmp_path):
    def forget_the_update(runner, train):
        if STACK == 'engine':
            model = runner.model
            model.train_step = lambda data, optim_wrapper: model.parse_losses(
                model(**data, mode='loss'))[1]
        else:
            runner.hooks[:] = [each for each in runner.hooks if not hasattr(each, 'grad_clip')]
        train()

    job = Job(tmp_path, hooks=[{**SANITY, 'ignore': 'schedule'}], loop='iter', epochs=1,
              stock_checkpoints=None, drive=forget_the_update)
    assert 'never steps: net (all 6' in found(job, job.launch().log)['untrained_parameters']


def test_a_head_without_a_loss_is_a_finding_only_at_the_end_of_the_run(tmp_path):
    job = Job(tmp_path, hooks=[{**SANITY, 'strict': True, 'ignore': 'schedule'}, RESUME],
              net='harness.mistakes.Staged', **{**SHORT, 'epochs': 10})
    log = job.launch(at={106: 'SIGTERM'}, expect=75).log
    assert found(job, log) == {}
    assert re.search('so far, .*net.late .*net.forgotten', log)
    message = found(job, job.launch().log)['untrained_parameters']
    assert 'are called: net.forgotten (all 2 parameters).' in message


def test_a_batchnorm_that_the_next_epoch_unfreezes_is_named(tmp_path):
    job = Job(tmp_path, hooks=[SANITY], at={3: lambda runner: mistakes.model_of(runner).net.eval()},
              **SHORT)
    assert 'after it: net.backbone.1.' in found(job, job.launch().log)['frozen_batchnorm']


def test_a_step_around_ddp_and_a_layer_unfrozen_outside_the_optimizer_are_named(tmp_path):
    def go_around_ddp(runner):
        layer = mistakes.model_of(runner).net.backbone[0].requires_grad_(True)
        group = getattr(runner, 'optim_wrapper', runner).optimizer.param_groups[0]
        group['params'] = [each for each in group['params'] if each is not layer.bias]
        runner.model = mistakes.model_of(runner)

    job = Job(tmp_path, hooks=[SANITY, dict(type='GradChecker')], ranks=2, diff_rank_seed=True,
              net='harness.mistakes.FrozenAtFirst', at={3: go_around_ddp}, **SHORT)
    log = job.launch().log
    messages = found(job, log)
    assert re.search('rank 1: .*net.head', messages['rank_weights'])
    assert 'in no optimizer: net.backbone.0.bias.' in messages['untrained_parameters']
    assert log.count('in no optimizer') == 1  # GradChecker does not repeat it


@pytest.mark.parametrize('options', [dict(accumulate=2, ema=True), dict(loop='iter', workers=2)],
                         ids=['epochs', 'iterations'])
def test_idioms_get_no_finding_and_train_as_without_the_hook(tmp_path, weights, options):
    config, drive = mistakes.with_custom_keys({'slow': dict(lr_mult=0),
                                               'absolute_pos_embed': dict(decay_mult=0.0)})
    other_classes = tmp_path / 'other_classes.pth'
    saved = nn.ModuleDict({'net': toy.Net()})
    if 'ema' not in options:  # MMEngine's own EMAHook cannot load a head of another shape
        saved.net.head = nn.Linear(16, 80)
    torch.save({'state_dict': mistakes.trained(saved)}, other_classes)
    schedule = mistakes.with_milestones(2) if 'ema' in options else (
        {'param_scheduler': [dict(type='LinearLR', start_factor=1e-9, by_epoch=False, end=30)]}
        if STACK == 'engine' else
        {'lr_config': dict(policy='fixed', warmup='linear', warmup_iters=30, warmup_ratio=1e-9)})
    job = Job(tmp_path, hooks=[{**SANITY, 'interval': 5}], net='harness.mistakes.Idiomatic',
              env=weights, drive=drive, load_from=str(other_classes), stock_checkpoints=None,
              config={**config, **schedule, 'auto_scale_lr': dict(
                  enable=False, base_batch_size=4 * options.get('accumulate', 1))}, **options)
    assert found(job, job.launch().log) == {}
    job.assert_same_as_uninterrupted(hooks=[], env=weights, drive=drive)


def test_findings_last_over_a_resume_until_the_mistake_is_fixed(tmp_path):
    other_names = tmp_path / 'other_names.pth'
    torch.save(mistakes.trained(nn.ModuleDict({'student': toy.Net()})), other_names)
    job = Job(tmp_path, hooks=[SANITY, RESUME], load_from=str(other_names),
              **{**SHORT, 'config': mistakes.with_milestones(8)})
    messages = found(job, job.launch(at={3: 'SIGTERM'}, expect=75).log)
    assert "keywords='student.', replacement='net.'" in messages['pretrained']
    assert messages.keys() == {'pretrained', 'schedule'}

    job.launch(at={8: 'SIGTERM'}, expect=75, batch_size=2)
    assert re.search('began with a total batch of 4, and it goes on with 2 .*=2',
                     found(job)['resumed_batch_size'])
    assert [each.iteration for each in findings.read(job.work_dir)][:2] == [0, 0]

    # The weights that the run began with cannot be fixed any more.
    job.launch(batch_size=2, accumulate=2, load_from=None, config=mistakes.with_milestones(1))
    assert found(job).keys() == {'pretrained'}


@pytest.mark.parametrize('hooks', [[SANITY], [RESUME, SANITY]], ids=['stock', 'from elsewhere'])
def test_a_resume_with_another_total_batch_is_named(tmp_path, hooks):
    job = Job(tmp_path, hooks=hooks, **{**SHORT, 'stock_checkpoints': 'epoch'})
    job.launch(at={14: 'raise'}, expect=1)
    if RESUME in hooks:
        (job.work_dir / findings.NAME).unlink()
    log = job.launch(batch_size=8, resume=True).log
    assert 'No accumulation gives 4 with 8 samples' in found(job, log)['resumed_batch_size']


def test_ranks_that_part_and_get_the_same_data_are_named(tmp_path):
    def unfreeze(runner):
        mistakes.model_of(runner).net.backbone[0].requires_grad_(True)

    job = Job(tmp_path / 'thawed', hooks=[{**SANITY, 'interval': 4}], ranks=2, at={2: unfreeze},
              net='harness.mistakes.FrozenAtFirst', **SHORT)
    messages = found(job, job.launch().log)
    assert messages.keys() == {'rank_weights', 'same_augmentations'}
    assert 'rank 0 and rank 1: net.backbone.0' in messages['rank_weights']
    assert 'numpy.random' in messages['same_augmentations']
    assert findings.read(job.work_dir)[0][::2] == ('rank_weights', 4)

    job = Job(tmp_path / 'strict', hooks=[RESUME, {**SANITY, 'strict': True}], ranks=2,
              sampler='Remembering', **SHORT)
    log = job.launch(expect=1).log
    assert log.count('SanityError: Sanity check: Rank 0 and rank 1 get the same samples') >= 2
    assert found(job).keys() == {'same_samples'}


@pytest.mark.long
def test_two_ranks_with_an_ema_get_no_finding_and_resume_exactly(tmp_path):
    job = Job(tmp_path, hooks=[{**SANITY, 'interval': 3, 'strict': True}, RESUME], ranks=2,
              ema=True, epochs=2, samples=96, config=mistakes.with_milestones(1))
    logs = job.launch(at={7: 'SIGTERM'}, expect=75).log, job.launch().log
    assert found(job, *logs) == {}
    job.assert_same_as_uninterrupted(hooks=[RESUME])


def test_a_check_that_fails_on_one_rank_neither_ends_nor_hangs_the_job(tmp_path):
    def break_checks():
        if torch.distributed.get_rank():
            rank_weights.RankWeights.report = same_samples.SameSamples.on_step_begin = None
        else:
            (tmp_path / 'work' / findings.NAME).mkdir(parents=True)

    job = Job(tmp_path, hooks=[{**SANITY, 'interval': 2, 'strict': True}], ranks=2,
              diff_rank_seed=True, before=break_checks, **SHORT)
    log = job.launch().log
    assert log.count('cannot be written') == 1 and 'Sanity check:' not in log
    assert log.count("without the check 'rank_weights', which failed on rank 1") == 1
    assert job.result['iter'] == 12


@pytest.mark.parametrize('env', [{}, FIXED], ids=['unsplit', 'split'])
def test_workers_with_the_same_samples_and_augmentations_are_named(tmp_path, env):
    job = Job(tmp_path, hooks=[SANITY], workers=2, dataset='harness.mistakes.UnsplitStream',
              env=env, **SHORT)
    messages = found(job, job.launch().log)
    if env:
        assert messages == {}
    else:
        assert 'The 2 workers of UnsplitStream yield the same samples' in messages['same_samples']
        assert 'the dataset keeps: worker 0, worker 1.' in messages['same_augmentations']


@pytest.mark.skipif(STACK == 'engine', reason="MMEngine's loops call train() after a validation")
def test_a_model_that_a_validation_leaves_in_eval_mode_is_named(tmp_path):
    def validate_by_iterations(runner, train):
        hook = next(hook for hook in runner.hooks if type(hook).__name__ == 'EvalHook')
        hook.by_epoch, hook.interval = False, 5
        train()

    job = Job(tmp_path, hooks=[{**SANITY, 'ignore': 'schedule'}], epochs=1,
              drive=validate_by_iterations)
    assert 'still in eval mode' in found(job, job.launch().log)['validation_state']


@pytest.mark.simulated
def test_it_adds_no_wait_for_the_device_outside_its_checks(tmp_path):
    from harness.simulated_gpu import WAITS

    def waits(*hooks):
        """In the steps from 11 to 23. The checks are judged after steps 10 and 24."""
        job = Job(tmp_path / str(len(hooks)), device='gpu', hooks=list(hooks), **SHORT)
        log = job.launch(at={11: lambda _: WAITS.clear(),
                             24: lambda _: toy.record('waits', by=WAITS)}).log
        assert found(job, log) == {}
        return job.events('waits')[0]['by']

    stock = waits()
    assert stock and waits(SANITY) == stock


@pytest.mark.parametrize('given', ['schedule, Batch-Size', ('schedule', 'batch_size')])
def test_ignore_takes_names_as_people_type_them(given):
    assert SanityCheckHook(ignore=given).ignore == ['schedule', 'batch_size']
    with pytest.raises(ValueError, match="ignore='shedule' is unknown; use one of .*'schedule'"):
        SanityCheckHook(ignore=['shedule'])


def test_a_file_of_format_1_is_read_unless_it_is_damaged_or_foreign(tmp_path):
    assert findings.read(tmp_path) == []
    shutil.copy(Path(__file__).with_name('sanity_format_1.json'), tmp_path / findings.NAME)
    assert [each[::2] for each in findings.read(tmp_path)] == [('schedule', 0)]
    (tmp_path / 'run_id.json').write_text(json.dumps({'run': 'another'}))
    assert findings.read(tmp_path) == []
    (tmp_path / 'run_id.json').unlink()
    (tmp_path / findings.NAME).write_text('{"format": 1, "findings": [{"check": 3}]}')
    assert findings.read(tmp_path) == []

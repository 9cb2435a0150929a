"""Planted faults are named, and healthy runs are left exactly as they were."""
import math
import re
import sys

import pytest
import torch

import mm_trainhooks
from harness import STACK, Job, toy
from harness.faults import at, with_scaler
from mm_trainhooks.gradients import gradient_norms

RESUME = dict(type='AutoResumeHook')
FIND_UNUSED = ({'model_wrapper_cfg.find_unused_parameters': True} if STACK == 'engine'
               else {'find_unused_parameters': True})


def checked(folder, net='Plain', checker=(), others=(RESUME,), **options):
    return Job(folder, **{
        'hooks': [*others, dict(type='GradChecker', **{'interval': 6, **dict(checker)})],
        'net': f'harness.faults.{net}', 'epochs': 1, 'validate': False, 'stock_checkpoints': None,
        'samples': 48 * options.get('ranks', 1), **options})


def said(launch):
    return re.findall(r'GradChecker[: ] ?((?:these|skips|The|find|DDP).*)', launch.log)


def train_and_find_idle_steps(job, **changes):
    """The steps, counted from 1, that changed no parameter. All ranks must agree."""
    def note(runner):
        toy.record('parameters', digest=toy.digest(runner.model.parameters()),
                   finite=all(bool(value.isfinite().all())
                              for value in runner.model.state_dict().values()))

    launch = job.launch(at=dict.fromkeys(range(1, 13), note), **changes)
    ranks = [job.events('parameters', rank) for rank in range(job.options.ranks)]
    assert all(events == ranks[0] for events in ranks)
    assert all(event['finite'] for event in ranks[0])
    digests = [event['digest'] for event in ranks[0]]
    return launch, [step for step in range(2, 13) if digests[step - 1] == digests[step - 2]]


@pytest.mark.parametrize('options', [
    dict(clip=True, ema=True, validate=True, loop='iter'),
    dict(net='Awkward', accumulate=5, checker=dict(on_nonfinite='skip')),
    dict(net='Awkward', ranks=2, accumulate=2),
    dict(checker=dict(interval=1, detect_anomaly=True)),
    dict(net='Steep', lr=1e-30),
], ids=['clipped', 'awkward', 'ddp', 'anomaly', 'steep'])
def test_healthy_run_is_unchanged_and_raises_no_alarm(tmp_path, options):
    job = checked(tmp_path, **options)
    assert said(job.launch()) == []
    job.assert_same_as_uninterrupted(hooks=[RESUME])


def test_resume_stays_exact(tmp_path):
    job = checked(tmp_path, accumulate=2, checker=dict(on_nonfinite='skip'))
    job.launch(at={5: 'SIGTERM'}, expect=75)
    assert said(job.launch()) == []
    job.assert_same_as_uninterrupted(hooks=[RESUME])


@pytest.mark.parametrize('options', [
    {}, dict(clip=True, accumulate=2), dict(ranks=2),
    pytest.param(dict(device='cuda'), marks=pytest.mark.cuda)])
def test_amp_overflows_are_no_fault(tmp_path, options):
    job = checked(tmp_path, 'HalfPrecision', **options)
    assert said(job.launch(drive=with_scaler())) == []
    assert 2**12 < job.events('scale')[0]['value'] < 2**21
    bare = checked(tmp_path / 'bare', 'HalfPrecision', hooks=[RESUME], **options)
    bare.launch(drive=with_scaler())
    assert (job.steps, job.events('scale')) == (bare.steps, bare.events('scale'))


def test_amp_does_not_excuse_a_bad_loss_or_a_scale_that_collapses(tmp_path):
    log = checked(tmp_path / 'a', 'LogOfNegative').launch(1, drive=with_scaler(), env=at(3)).log
    assert 'Loss terms: loss_depth[1] = nan' in log
    job = checked(tmp_path / 'b', 'SqrtAtZero')
    log = job.launch(1, drive=with_scaler(2.0**-10), env=at(*range(1, 13))).log
    assert 'no ordinary AMP overflow: it is number 5 in a row' in log


def test_dead_branch_is_named_once_as_a_module(tmp_path):
    (message,) = said(checked(tmp_path, 'DeadBranch').launch())
    assert 'no gradient in 6 steps on rank 0: net.aux (all 4 parameters).' in message
    assert all(word in message for word in ('freeze', 'remove', 'find_unused_parameters'))


def test_short_run_is_reported_at_its_end(tmp_path):
    (message,) = said(checked(tmp_path, 'DeadBranch', dict(interval=50), others=()).launch())
    assert 'no gradient in 12 steps' in message


def test_dead_branch_is_named_before_ddp_raises(tmp_path):
    job = checked(tmp_path, 'DeadBranch', ranks=2)
    launch = job.launch(expect=1)
    for rank in (0, 1):
        assert f'on rank {rank} these parameters got no gradient: net.aux (all 4' in launch.log
    assert 'Expected to have finished reduction' not in launch.log
    assert job.steps == []


def test_branch_skipped_on_one_rank_is_named_before_ddp_hangs(tmp_path):
    job = checked(tmp_path, 'SkippedBranch', ranks=2)
    (message,) = said(job.launch(expect=1, env=at(5)))
    assert ' iteration 5 ' in message
    assert 'on rank 1 these parameters got no gradient: net.aux (all 4 parameters).' in message
    assert 'Earlier steps reached them, so set find_unused_parameters=True' in message


def test_branch_skipped_within_an_accumulation(tmp_path):
    """MMEngine reduces only in the last step of each; MMCV 1.x in all of them."""
    job = checked(tmp_path, 'SkippedBranch', ranks=2, accumulate=2)
    (message,) = said(job.launch(expect=0 if STACK == 'engine' else 1, env=at(5)))
    assert ('only in some steps on rank 1' if STACK == 'engine' else 'DDP cannot') in message


def test_find_unused_parameters_is_needed_or_not(tmp_path):
    options = dict(net='SkippedBranch', ranks=2, config=FIND_UNUSED, epochs=2)
    (message,) = said(checked(tmp_path / 'needed', **options).launch(env=at(5, 15)))
    assert 'only in some steps on rank 1: net.aux (all 4 parameters).' in message
    (message,) = said(checked(tmp_path / 'unneeded', **options).launch())
    assert 'find_unused_parameters=True seems unneeded' in message


def test_gradient_that_is_always_zero(tmp_path):
    (message,) = said(checked(tmp_path, 'ZeroWeight').launch())
    assert 'exactly zero every time: net.aux (all 4 parameters).' in message


def test_parameter_outside_the_optimizer(tmp_path):
    (message,) = said(checked(tmp_path, 'LateParameter').launch())
    assert 'are in no optimizer: net.gain.' in message


def test_nan_born_in_forward_then_rerun_resumes_from_finite_weights(tmp_path, loop):
    job = checked(tmp_path, 'LogOfNegative', others=[dict(RESUME, save_every=4)], loop=loop)
    log = job.launch(expect=1, env=at(7)).log
    indices = ', '.join(map(str, job.uninterrupted().steps[6]['indices']))
    assert 'The loss is not finite in iteration 7 ' in log
    assert f'Loss terms: loss_depth[1] = nan\n  Samples: dataset indices {indices}\n' in log
    assert job.status['state'] == 'failed'
    job.launch()
    assert job.iterations == [*range(6), *range(4, 12)]
    job.assert_same_as_uninterrupted(repeats=True)


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
def test_nan_born_in_backward_leaves_a_debug_file_with_no_other_hook(tmp_path, device):
    job = checked(tmp_path, 'SqrtAtZero', others=(), clip=True, device=device)
    log = job.launch(expect=1, env=at(3)).log
    assert 'Gradients: net.backbone (all 4 parameters)\n' in log  # clipping would spread it
    assert 'born in backward, at or just behind net.backbone.1.' in log
    assert 'Loss terms' not in log
    saved = torch.load(job.work_dir / 'debug_ep0.pth')
    assert saved['position']['iter'] == 2
    assert f'dataset indices {", ".join(map(str, saved["indices"]))}' in log
    assert all(value.isfinite().all() for value in saved['state_dict'].values())


def test_overflow_in_one_layer_is_caught_in_its_own_step_of_an_accumulation(tmp_path):
    log = checked(tmp_path, 'Overflow', accumulate=4).launch(expect=1, env=at(6)).log
    assert 'The gradient is not finite in iteration 6 ' in log
    assert 'Gradients: net.head.bias\n' in log


def test_bad_sample_is_named_by_its_own_identifier(tmp_path):
    log = checked(tmp_path, dataset='harness.faults.NamedSamples').launch(expect=1).log
    assert re.search(r'Samples: dataset indices .*\b7\b.*; sample_idx .*1007', log)
    assert re.search(r'Not finite in the batch itself: x\S* = inf', log)


def test_sample_that_raises(tmp_path):
    log = checked(tmp_path, dataset='harness.faults.RaisingSample').launch(expect=1).log
    assert re.search(r"OSError in the phase 'data' .* Samples: dataset indices .*\b7\b", log)


def test_all_ranks_stop_and_blame_the_one_with_the_bad_loss(tmp_path):
    messages = said(checked(tmp_path, 'BadInput', ranks=2).launch(expect=1, env=at(3)))
    assert messages == ['The loss is not finite in iteration 3 (epoch 1, batch 3), '
                        'on rank 1.'] * 2


@pytest.mark.parametrize('net, options, unchanged', [
    ('BadInput', dict(clip=True), [5]),
    ('BadInput', dict(accumulate=3), [2, 4, 5, 6, 7, 8, 10, 11]),
    ('ConstantInfinity', dict(ranks=2), [5]),
    ('ConstantInfinity', dict(ranks=2, accumulate=3), [2, 4, 5, 6, 7, 8, 10, 11]),
    ('BadInput', dict(drive=with_scaler(4.0)), [5]),
])
def test_skip_drops_that_update_on_all_ranks(tmp_path, net, options, unchanged):
    job = checked(tmp_path, net, dict(on_nonfinite='Skip'), **options)
    launch, steps = train_and_find_idle_steps(job, env=at(5))
    assert steps == unchanged
    (message,) = said(launch)
    assert message.startswith('skips this update. The loss is not finite in iteration 5 ')


@pytest.mark.parametrize('accumulate', [1, 2])
def test_skip_puts_back_all_buffers(tmp_path, accumulate):
    def note(runner):
        toy.record('buffers', digest=toy.digest(
            buffer for buffer in runner.model.buffers() if buffer.is_floating_point()))

    job = checked(tmp_path, 'HugeInput', dict(on_nonfinite='skip'), accumulate=accumulate)
    assert len(said(job.launch(env=at(5), at={4: note, 5: note, 7: note}))) == 1
    before, skipped, later = job.events('buffers')
    assert before == skipped != later


def test_skip_gives_up_after_too_many_in_a_row(tmp_path):
    job = checked(tmp_path, 'SqrtAtZero', dict(on_nonfinite='skip'), epochs=3)
    log = job.launch(expect=1, env=at(*range(1, 11), *range(12, 37))).log
    assert 'The 10 updates before it were skipped as well' in log
    assert len(job.steps) == 21


def test_warn_only_reports_and_not_every_step(tmp_path):
    job = checked(tmp_path, 'BadInput', dict(on_nonfinite='warn'), others=())
    launch = job.launch(env=at(3))
    assert len(said(launch)) == 2
    assert 'So were 5 more' in launch.log and 'Not finite among the weights' in launch.log
    assert len(job.steps) == 12 and math.isnan(job.steps[-1]['loss'])


def test_anomaly_mode_names_the_operation_and_is_turned_off_again(tmp_path):
    def drive(runner, train):
        with pytest.raises(RuntimeError, match='Backward0.* returned nan'):
            train()
        assert not torch.is_anomaly_enabled()
        assert not any(each._backward_hooks for each in runner.model.parameters())

    job = checked(tmp_path, 'SqrtAtZero', dict(detect_anomaly=True))
    assert 'anomaly mode is on' in job.launch(drive=drive, env=at(2)).log


@pytest.mark.parametrize('options', [{}, dict(clip=True), dict(drive=with_scaler(1024.0))])
def test_norms_are_logged_unscaled_and_unclipped(tmp_path, options):
    def history(runner, name):
        if STACK == 'engine':
            return runner.message_hub.get_scalar(f'train/{name}').data[0].tolist()
        return runner.log_buffer.val_history[name]

    def look(runner):
        toy.record('logged', **{name: history(runner, name)
                                for name in ('grad_norm', 'grad/net.backbone', 'grad/net.head')})

    job = checked(tmp_path, **options)
    assert 'grad/net.head' in job.launch(at={6: look}).log
    (logged,) = job.events('logged')
    assert len(logged['grad_norm']) == 6
    assert logged['grad_norm'][-1] == pytest.approx(
        math.hypot(*logged['grad/net.backbone'], *logged['grad/net.head']), rel=1e-5)
    by_stack = checked(tmp_path / 'stack', hooks=[RESUME], clip=True)
    by_stack.launch(at={1: lambda runner: toy.record('norm', value=history(runner, 'grad_norm'))})
    assert logged['grad_norm'][:1] == pytest.approx(by_stack.events('norm')[0]['value'], rel=1e-5)


def test_module_norms_are_not_averaged_with_those_of_earlier_intervals(tmp_path):
    def look(runner):
        toy.record('norm', value=runner.message_hub.get_scalar('train/grad/net.head').current()
                   if STACK == 'engine' else runner.log_buffer.val_history['grad/net.head'][-1])

    job = checked(tmp_path, config={'log_processor.mean_pattern': 'loss|head'}
                  if STACK == 'engine' else {})
    shown = re.findall(r'grad/net.head: ([\d.]+)', job.launch(at={12: look}).log)
    assert float(shown[-1]) == pytest.approx(job.events('norm')[0]['value'], abs=1e-4)
    assert shown[0] != shown[-1]


def test_a_step_reads_from_the_device_once(tmp_path):
    def drive(runner, train):
        def counted(name, method):
            def call(*args, **kwargs):
                if 'mm_trainhooks.gradients' in sys._getframe(1).f_globals['__name__']:
                    toy.record('read', name=name, iter=runner.iter)
                return method(*args, **kwargs)

            return call

        for name in ('item', 'tolist', 'cpu', 'numpy', '__bool__', '__float__', '__int__'):
            setattr(torch.Tensor, name, counted(name, getattr(torch.Tensor, name)))
        with_scaler()(runner, train)

    job = checked(tmp_path, 'HalfPrecision', dict(on_nonfinite='skip'), accumulate=2, epochs=2)
    job.launch(drive=drive)
    assert [read['iter'] for read in job.events('read')] == list(range(24))


@pytest.mark.cuda
def test_nothing_else_waits_for_the_gpu(tmp_path):
    def drive(*_):
        model = torch.nn.Linear(8, 8).cuda()
        loss = model(torch.ones(8, device='cuda')).sum()
        scaler = torch.cuda.amp.GradScaler()
        scaler.scale(loss).backward()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        torch.cuda.set_sync_debug_mode('warn')
        try:
            with pytest.warns(UserWarning, match='synchronizing') as waits:
                gradient_norms.read(optimizer, [loss], scaler)
        finally:
            torch.cuda.set_sync_debug_mode('default')
        assert len(waits) == 1

    Job(tmp_path).launch(drive=drive)


def test_sparse_and_half_precision_gradients():
    table, half = torch.nn.Embedding(5, 4, sparse=True), torch.nn.Parameter(torch.ones(4).half())
    # No backward here: once autograd has started its threads, jobs cannot be forked.
    table.weight.grad = (2 * torch.eye(5)[:, 1:2].expand(5, 4)).to_sparse(1)
    half.grad = torch.full_like(half, 60000)
    reading = gradient_norms.read(torch.optim.SGD([table.weight, half], lr=1), [], None)
    assert gradient_norms.look_closer(reading) == []
    assert reading.norms == pytest.approx([4, 120000])


@pytest.mark.parametrize('name, value', [
    ('interval', 0), ('interval', '5m'), ('on_nonfinite', 'ignore'),
    ('detect_anomaly', 'often')])
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=f'{name}={value!r}'):
        mm_trainhooks.GradChecker(**{name: value})

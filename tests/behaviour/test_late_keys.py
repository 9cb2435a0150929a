"""Weights that a run makes after building its model do not make it another model."""
import pytest

from harness import STACK, Job, unusual  # noqa: F401 - registers the hooks

RESUME = dict(type='AutoResumeHook')


def job_with(tmp_path, net, *hooks, resume=RESUME, **options):
    return Job(tmp_path, net=f'harness.unusual.{net}', hooks=[resume, *hooks],
               **{'epochs': 2, **options})


def resumed_log(job, *stops, **changes):
    logs = [job.launch(at={stop: 'SIGTERM'}, expect=75).log for stop in stops]
    return ''.join(logs[1:]) + job.launch(**changes).log


@pytest.mark.parametrize('net, options', [
    ('LateBuffer', {}), ('LateBuffer', dict(ranks=2, samples=96)), ('LateParameter', {}),
    pytest.param('LazyHead', {}, marks=pytest.mark.skipif(
        STACK == 'engine', reason='MMEngine cannot start with lazy modules'))])
def test_what_a_step_makes_comes_back(tmp_path, net, options):
    job_with(tmp_path, net, **options).assert_exact_over(5, 17)


@pytest.mark.parametrize('what, stage, loop', [
    *((what, stage, 'epoch') for what in ('teacher', 'pruning', 'parameter')
      for stage in ('before_train', 'before_train_epoch')),
    ('teacher', 'before_train_epoch', 'iter')])
def test_what_a_hook_makes_comes_back(tmp_path, what, stage, loop):
    if STACK == 'legacy' and (stage == 'before_train' or loop == 'iter'):
        pytest.skip('MMCV 1.x has no such stage')
    job_with(tmp_path, 'UsesWhatIsMade', dict(type='ChangesTheModel', what=what, stage=stage),
             loop=loop).assert_exact_over(5, 17)


@pytest.mark.parametrize('net, key', [
    ('LateLayer', 'net.first.weight'), ('LateBufferWithCode', 'net.center'),
    ('PrunedInAStep', 'net.head.weight_orig')])
def test_what_only_code_can_make_is_named_and_made_anew(tmp_path, net, key):
    job = job_with(tmp_path, net)
    lines = resumed_log(job, 5).splitlines()
    assert any('Not bit-exact' in line and key in line for line in lines)
    assert job.iterations == list(range(24))


def test_a_late_buffer_of_another_batch_size_is_made_anew(tmp_path):
    job = job_with(tmp_path, 'LateBatchBuffer')
    assert 'LateBatchBuffer.first is not restored' in resumed_log(job, 6, batch_size=8)


def test_without_carry_a_late_buffer_is_named(tmp_path):
    job = job_with(tmp_path, 'LateBuffer', resume={**RESUME, 'carry': False})
    assert '1 unexpected in the file: net.center' in resumed_log(job, 5)


def test_a_stock_file_with_a_late_key_resumes(tmp_path):
    job = job_with(tmp_path, 'LateBuffer')
    job.launch(hooks=[], at={15: 'SIGKILL'}, expect=-9)
    assert '1 unexpected in the file: net.center' in job.launch().log
    assert job.iterations[15:] == list(range(12, 24))


def test_buffers_that_are_not_persistent_do_not_make_a_stock_file_another_models(tmp_path):
    job = job_with(tmp_path, 'TransientBuffers', validate=False)
    job.launch(at={15: 'SIGKILL'}, expect=-9)
    for path in job.checkpoints:  # as if the kill had come before ours was written
        path.unlink()
    log = job.launch().log
    assert 'epoch_1.pth' in log and 'has not brought back' not in log
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_strict_loader_passes_over_buffers_that_are_not_persistent(tmp_path):
    options = dict(net='harness.stateful.Everything', epochs=1)
    source = Job(tmp_path / 'source', hooks=[], **options)
    source.launch()
    job = Job(tmp_path, hooks=[dict(type='CheckpointLoader', strict=True)], **options,
              load_from=str(source.work_dir / 'epoch_1.pth'))
    log = job.launch().log
    assert 'CheckpointLoader loads' in log and 'net.drift' not in log


def test_a_key_that_the_model_was_built_with_is_still_refused(tmp_path):
    job = job_with(tmp_path, 'LosesABuffer')
    job.launch(at={5: 'SIGTERM'}, expect=75)
    log = job.launch(env={'EDITED': '1'}, expect=1).log
    assert 'belongs to another model: 1 unexpected in the file: net.table.' in log


def test_a_stock_file_with_a_trained_layer_too_many_is_still_refused(tmp_path):
    job = Job(tmp_path, net='harness.toy.NetWithRareBranch')
    job.launch(hooks=[], at={15: 'SIGKILL'}, expect=-9)
    assert 'another model: 2 unexpected' in job.launch(net='harness.toy.Net', expect=1).log

"""A run can always go on from what it wrote itself, and never from what has diverged."""
import contextlib
import io
import os
import signal
from pathlib import Path

import pytest
import torch

from harness import STACK, Job, stateful, toy
from mm_trainhooks.checkpoints import reading


def test_paths_in_the_datasets_meta_and_as_keys_of_a_hooks_state(tmp_path):
    def with_paths(runner, train):
        toy.Samples.metainfo = {**toy.Samples.metainfo, 'root': Path('données')}
        counter = next(hook for hook in runner.hooks if isinstance(hook, toy.Counter))
        counter.state[Path('a b')] = {(Path('c'), 1): 2}
        train()

    job = Job(tmp_path, validate=False, drive=with_paths)
    job.launch(at={15: 'SIGKILL'}, expect=-9)
    assert 'Resuming at iteration 12' in job.launch(at={17: 'SIGTERM'}, expect=75).log
    if torch.__version__ >= '2':
        torch.load(job.checkpoints[-1], weights_only=True)
    job.launch()
    assert "PosixPath('a b'): {(PosixPath('c'), 1): 2}" in job.steps[-1]['counter']
    assert job.result == job.uninterrupted().result


@pytest.mark.parametrize('fault, code', [('kill', -9), ('full disk', 1)])
def test_a_first_stock_save_that_is_cut_short_leaves_no_file(tmp_path, fault, code):
    def fail_halfway():
        def write(self, data, path):
            Path(path).write_bytes(data[:len(data) // 2])
            if fault == 'kill':
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, 'No space left on device')

        if STACK == 'engine':
            from mmengine.fileio import LocalBackend as Backend
        else:
            from mmcv.fileio.file_client import HardDiskBackend as Backend
        Backend.put = write

    job = Job(tmp_path, validate=False, epochs=2)
    job.launch(before=fail_halfway, expect=code)
    assert not (job.work_dir / 'epoch_1.pth').exists()
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)
    assert not list(job.work_dir.glob('.*partial'))


def test_a_failure_to_prune_does_not_undo_the_save(tmp_path):
    def refuse_to_delete():
        unlink = Path.unlink

        def guarded(path, **options):
            if path.suffix == '.pth':
                raise PermissionError(13, 'Permission denied')
            unlink(path, **options)

        Path.unlink = guarded

    job = Job(tmp_path, stock_checkpoints=None, hooks=[dict(type='AutoResumeHook', keep=1)])
    log = job.launch(before=refuse_to_delete, at={17: 'SIGTERM'}, expect=75).log
    assert 'tidying up after it failed' in log and 'was not saved' not in log
    assert job.status['checkpoint'] == job.checkpoints[-1].name


def test_trusting_the_current_folder_trusts_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(reading.TRUST_VARIABLE, '.')
    file = io.BytesIO()
    torch.save({'call': len}, file)
    assert reading.load(io.BytesIO(file.getvalue()), 'local.pth', {})['call'] is len
    with pytest.raises(reading.UntrustedCheckpointError):
        reading.load(io.BytesIO(file.getvalue()), 'https://example.com/a.pth', {})


def test_tensors_that_the_compiler_has_tagged_load(tmp_path):
    tagged = {'moment': torch.ones(2), 'weight': torch.nn.Parameter(torch.ones(2))}
    for tensor in tagged.values():
        tensor._dynamo_static_input_type = 'guarded'
    torch.save(tagged, tmp_path / 'tagged.pth')
    assert repr(reading.read(tmp_path / 'tagged.pth', {})) == repr(tagged)


def test_a_run_that_ends_on_weights_that_are_not_finite_fails_and_does_not_train_again(tmp_path):
    def diverge(runner):
        stateful.net_of(runner).head.weight.data.fill_(float('nan'))

    def twice(runner, train):
        with contextlib.suppress(ArithmeticError):
            train()
        train()

    job = Job(tmp_path, validate=False, epochs=1, stock_checkpoints=None, at={10: diverge})
    assert 'these weights are not finite: net.backbone' in job.launch(expect=1).log
    assert job.status['state'] == 'failed'
    assert 'This runner has diverged' in job.launch(hooks=[dict(type='CheckpointSaver')],
                                                    drive=twice, expect=1).log
    assert not job.checkpoints


def test_an_infinite_moment_is_noticed(tmp_path):
    def overflow(runner):
        state = next(iter(stateful.optimizer_of(runner).state.values()))
        state['exp_avg_sq'] = torch.tensor([float('inf')])
        os.kill(os.getpid(), signal.SIGTERM)

    job = Job(tmp_path)
    log = job.launch(at={17: overflow}, expect=75).log
    assert "not finite: the optimizer's exp_avg_sq" in log
    assert 'iter_0000000012' in job.checkpoints[-1].name


def test_an_owed_validation_follows_the_changed_config(tmp_path, loop):
    def fail(runner):
        raise ValueError('this metric always fails')

    job = Job(tmp_path, loop=loop, at={('val', 12, 0): fail})
    job.launch(expect=1)
    later = 2 if loop == 'epoch' else 24
    job.launch(config={'train_cfg.val_begin': later} if STACK == 'engine'
               else {'evaluation': dict(start=later)})
    assert [event['iter'] for event in job.events('validation')] == [24, 36]


def test_a_loop_that_is_started_past_the_runner_is_refused(tmp_path):
    def drive(runner, train):
        if STACK == 'engine':
            runner.train_loop.run()
        else:
            runner.train(runner.toy_arguments[0][0])

    job = Job(tmp_path)
    assert 'its training loop was started outside' in job.launch(drive=drive, expect=1).log
    assert not job.steps


def test_saves_go_on_past_a_nan_in_batchnorms_statistics(tmp_path):
    def poison(runner):
        stateful.net_of(runner).backbone[1].running_mean[0] = float('nan')

    job = Job(tmp_path, validate=False, epochs=1)
    log = job.launch(at={3: poison, 7: 'SIGTERM'}, expect=75).log
    assert 'These buffers are not finite: net.backbone.1.running_mean.' in log
    job.launch()
    assert job.iterations == list(range(12))
    assert job.checkpoints[-1].name.startswith('iter_0000000012')

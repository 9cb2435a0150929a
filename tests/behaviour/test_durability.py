"""A kill, a full disk or a damaged file costs the iterations since the last good checkpoint."""
import errno
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

from harness import STACK, Job, toy
from harness.jobs import wait_for
from mm_trainhooks.base import files
from mm_trainhooks.checkpoints import reading, store

OFTEN = [dict(type='AutoResumeHook', save_every=5)]
STAGES = {'write': (files, 'write_all'), 'fsync': (os, 'fsync'), 'rename': (os, 'replace'),
          'folder sync': (files, 'sync_folder'), 'link': (os, 'symlink'), 'prune': (Path, 'unlink')}


def numbers(job):
    return [int(path.name[5:15]) for path in job.checkpoints]


@pytest.mark.parametrize('after', [False, True], ids=['before', 'after'])
@pytest.mark.parametrize('stage', STAGES)
def test_kill_at_every_stage_of_a_save(tmp_path, stage, after):
    def plant():
        owner, name = STAGES[stage]
        original, save = getattr(owner, name), store.Store.save

        def fatal(*args, **kwargs):
            wanted = stage != 'prune' or args[0].suffix == '.pth'
            if wanted and threading.current_thread().name == 'doomed':
                if after:
                    original(*args, **kwargs)
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        def doomed_save(self, checkpoint, position, *rest):
            if position.iter == 20:
                threading.current_thread().name = 'doomed'
            return save(self, checkpoint, position, *rest)

        setattr(owner, name, fatal)
        store.Store.save = doomed_save

    job = Job(tmp_path, hooks=OFTEN, stock_checkpoints=None)
    job.launch(before=plant, expect=-9)
    renamed = list(STAGES).index(stage) + after > 2
    log = job.launch().log
    assert f'Resuming at iteration {20 if renamed else 15}' in log
    assert 'Skipping' not in log
    assert not list(job.work_dir.glob('.*partial'))
    assert len(job.checkpoints) == 2
    job.assert_same_as_uninterrupted(repeats=True)


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    weight = torch.load(path)['state_dict']['net.head.weight'].numpy().tobytes()
    data[data.index(weight) + 9] ^= 1
    path.write_bytes(data)


def drop_optimizer(path):
    checkpoint = torch.load(path)
    del checkpoint['optimizer']
    torch.save(checkpoint, path)


def poison(path):
    checkpoint = torch.load(path)
    checkpoint['state_dict']['net.head.bias'][0] = float('nan')
    torch.save(checkpoint, path)


@pytest.mark.parametrize('damage, reason', [
    (lambda path: path.write_bytes(b''), 'empty'),
    (lambda path: path.write_bytes(path.read_bytes()[:-200]), 'truncated'),
    (flip_a_weight, 'CRC'), (drop_optimizer, 'no optimizer state'), (poison, 'net.head.bias')])
def test_an_unusable_file_is_named_kept_and_skipped(tmp_path, damage, reason):
    job = Job(tmp_path, hooks=OFTEN)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    newest = job.checkpoints[-1]
    damage(newest)
    damaged = newest.read_bytes()
    log = job.launch().log
    assert any(newest.name in line and reason in line for line in log.splitlines())
    assert 'Resuming at iteration 15' in log
    assert newest.read_bytes() == damaged
    job.assert_same_as_uninterrupted(repeats=True)


def test_with_no_usable_checkpoint_the_run_never_starts_over(tmp_path):
    job = Job(tmp_path)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    flip_a_weight(job.checkpoints[0])
    assert 'No checkpoint in' in job.launch(expect=1).log
    assert (len(job.steps), job.status['state']) == (5, 'failed')


def limit_checkpoint_size(size):
    """The kernel fails the write, in the writing thread alone, as on a full disk."""
    def plant(runner):
        write = store.write

        def limited(checkpoint, path):
            checkpoint['ballast'] = torch.zeros(size)
            write(checkpoint, path)

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        store.write = limited
    return plant


def test_a_failed_write_is_reported_and_leaves_older_checkpoints_alone(tmp_path):
    job = Job(tmp_path, hooks=OFTEN, validate=False, stock_checkpoints=None)
    job.launch(at={10: 'SIGTERM'}, expect=75)
    log = job.launch(at={11: limit_checkpoint_size(1 << 20), 23: 'SIGTERM'}, expect=1).log
    assert f'iteration 15 (epoch 2, batch 3) was not saved: [Errno {errno.EFBIG}]' in log
    assert len(job.steps) == 23
    assert job.status['state'] == 'failed'
    assert numbers(job) == [5, 10]
    assert not list(job.work_dir.glob('.*partial'))
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True)


def test_training_goes_on_during_a_write_without_changing_it(tmp_path):
    trained = threading.Event()

    def slow_disk():
        write = store.write
        store.write = lambda *args: trained.wait(30) and write(*args)

    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', save_every=5, keep=20)])
    job.launch(before=slow_disk, at={9: lambda runner: trained.set()})
    saved = reading.read(job.checkpoints[0], {})
    assert saved['meta']['iter'] == 5
    assert toy.digest(saved['state_dict'].values()) == job.steps[4]['weights']


def test_nonfinite_weights_never_replace_a_good_checkpoint(tmp_path):
    def spoil(runner):
        next(runner.model.parameters()).data[0, 0] = float('inf')

    job = Job(tmp_path, hooks=OFTEN)
    log = job.launch(at={11: spoil, 27: 'SIGTERM'}, expect=75).log
    assert 'not finite: net.backbone.0.weight' in log
    assert numbers(job) == [5, 10]
    assert 'Resuming at iteration 10' in job.launch().log
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_copied_work_dir_resumes_and_never_touches_the_original(tmp_path):
    def contents(folder):
        return {path: path.read_bytes() for path in folder.rglob('*') if path.is_file()}

    original, copy = Job(tmp_path / 'original'), Job(tmp_path / 'copy')
    original.launch(at={17: 'SIGTERM'}, expect=75)
    before = contents(original.work_dir)
    shutil.copytree(original.folder, copy.folder, symlinks=True, dirs_exist_ok=True)
    copy.launch()
    assert contents(original.work_dir) == before
    copy.assert_same_as_uninterrupted()
    assert len(list(copy.work_dir.glob('best_*'))) == 1
    if STACK == 'engine':
        assert (copy.work_dir / 'last_checkpoint').read_text() == str(copy.checkpoints[-1])


def test_without_symlinks(tmp_path):
    def forbid():
        def symlink(*args):
            raise OSError(errno.EPERM, 'Operation not permitted')
        os.symlink = symlink

    job = Job(tmp_path, stock_checkpoints=None, before=forbid)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.long
def test_a_second_live_job_is_refused_and_a_dead_one_never_blocks(tmp_path):
    job = Job(tmp_path, workers=1, persistent=True)
    first = job.start(at={14: lambda runner: threading.Event().wait(60)})
    wait_for(lambda: len(job.steps) == 14)
    assert f'in use by process {first.pids[0]}' in job.launch(expect=1).log
    assert job.status['state'] == 'running'
    os.kill(first.pids[0], signal.SIGKILL)
    first.wait(-9)
    job.launch()
    job.assert_same_as_uninterrupted(repeats=True, workers=0, persistent=False)


def test_a_step_that_raises_leaves_a_debug_file_and_no_resume_point(tmp_path):
    job = Job(tmp_path, hooks=OFTEN)
    assert 'MemoryError: planted failure' in job.launch(at={17: 'raise'}, expect=1).log
    debug = reading.read(job.work_dir / 'debug_ep1.pth', {})
    assert 'planted failure' in debug['traceback']
    assert (debug['rank'], debug['position']) == (0, dict(iter=16, epoch=1, inner_iter=4))
    assert debug['batch']['index'].tolist() == debug['indices'] == job.steps[16]['indices']
    assert job.status['state'] == 'failed'
    assert 'Resuming at iteration 15' in job.launch().log
    job.assert_same_as_uninterrupted(repeats=True)


class RunsCode:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_file_that_would_run_code_is_refused_until_it_is_trusted(tmp_path):
    job = Job(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    checkpoint = torch.load(job.checkpoints[-1])
    checkpoint['meta']['extra'] = RunsCode(tmp_path / 'ran')
    checkpoint['meta']['config'] = f'import os; os.mkdir({str(tmp_path / "config ran")!r})'
    torch.save(checkpoint, job.checkpoints[-1])
    assert 'set MM_TRAINHOOKS_TRUST' in job.launch(expect=1).log
    assert not (tmp_path / 'ran').exists()
    job.launch(env={'MM_TRAINHOOKS_TRUST': str(job.work_dir)})
    assert (tmp_path / 'ran').exists()
    assert not (tmp_path / 'config ran').exists()

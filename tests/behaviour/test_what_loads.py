"""Which checkpoint a launch goes on from."""
import shutil

import pytest
import torch

from harness import STACK, Job

SKIP_HOOK = [dict(type='SamplerSkipIterationHook')]


def recorder(runner):
    return next(hook for hook in runner.hooks if hasattr(hook, 'options'))


def first_iteration(job, **launch):
    job.forget_events()
    job.launch(**launch)
    return job.iterations[0]


def test_a_finished_run_trains_nothing(tmp_path, loop):
    job = Job(tmp_path, loop=loop, ema=False)
    job.launch()
    weights = job.result['weights']
    job.forget_events()
    assert 'already finished' in job.launch().log
    assert not job.steps
    assert not job.events('validation')
    assert job.result['weights'] == weights
    assert job.status['state'] == 'finished'


def test_own_checkpoints_outrank_load_from(tmp_path):
    pretrained = Job(tmp_path).uninterrupted().checkpoints[-1]
    job = Job(tmp_path / 'job', load_from=str(pretrained))
    job.launch(at={17: 'SIGTERM'}, expect=75)
    assert job.steps[0]['loss'] != Job(tmp_path).uninterrupted().steps[0]['loss']
    assert 'load_from is ignored' in job.launch().log
    job.assert_same_as_uninterrupted()


def test_pretrained_weights_in_the_work_dir_are_no_checkpoint(tmp_path):
    job = Job(tmp_path)
    job.work_dir.mkdir()
    shutil.copy(job.uninterrupted().checkpoints[-1], job.work_dir / 'pretrained.pth')
    assert first_iteration(job) == 0


def test_a_requeued_explicit_resume_never_rewinds(tmp_path):
    source = Job(tmp_path / 'source')
    source.launch(at={5: 'SIGTERM'}, expect=75)
    job = Job(tmp_path / 'job', resume=source.checkpoints[-1])
    assert first_iteration(job, at={17: 'SIGTERM'}, expect=75) == 5
    assert first_iteration(job, at={30: 'SIGTERM'}, expect=75) == 17
    moved = shutil.move(source.checkpoints[-1], tmp_path / 'moved.pth')
    assert first_iteration(job, at={32: 'SIGTERM'}, expect=75) == 30
    assert first_iteration(job, resume=moved) == 32
    assert job.result == source.uninterrupted().result


def test_another_explicit_path_starts_a_line_that_choosing_and_pruning_follow(tmp_path):
    job = Job(tmp_path, hooks=[dict(type='AutoResumeHook', save_every=2)])
    job.launch(at={30: 'SIGTERM'}, expect=75)
    old_line = job.checkpoints
    start = job.work_dir / 'epoch_1.pth'
    assert first_iteration(job, resume=start, at={19: 'SIGTERM'}, expect=75) == 12
    assert [int(path.name[5:15]) for path in job.checkpoints] == [18, 19, 28, 30]
    assert first_iteration(job, at={21: 'SIGTERM'}, expect=75) == 19
    assert first_iteration(job, resume=start, at={23: 'SIGTERM'}, expect=75) == 21
    assert all(path.exists() for path in (start, *old_line))


def test_resume_names_a_folder_or_the_latest_link(tmp_path):
    source = Job(tmp_path / 'source')
    source.launch(at={17: 'SIGTERM'}, expect=75)
    job = Job(tmp_path / 'job')
    assert first_iteration(job, resume=source.work_dir, at={20: 'SIGTERM'}, expect=75) == 17
    assert first_iteration(job, resume=source.work_dir, at={22: 'SIGTERM'}, expect=75) == 20
    assert first_iteration(job, resume=job.work_dir / 'latest_iter.pth') == 22


def test_resume_from_a_missing_path_is_an_error(tmp_path):
    job = Job(tmp_path)
    assert 'does not exist' in job.launch(resume=tmp_path / 'typo.pth', expect=1).log
    assert not job.steps


def test_a_stock_checkpoint_counts_when_it_is_the_newest(tmp_path):
    job = Job(tmp_path, validate=False)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    job.launch(at={15: 'SIGTERM'}, expect=75)
    for path in job.checkpoints:
        path.unlink()
    assert 'epoch_1.pth' in job.launch().log
    job.assert_same_as_uninterrupted(repeats=True)


def test_a_stock_checkpoint_in_mid_accumulation_is_passed_over(tmp_path):
    job = Job(tmp_path, validate=False, accumulate=5)
    job.launch(at={7: 'SIGTERM'}, expect=75)
    job.launch(at={14: 'SIGKILL'}, expect=-9)
    assert 'Resuming at iteration 10' in job.launch().log
    job.assert_same_as_uninterrupted(repeats=True)


@pytest.mark.parametrize('every, resumed_at', [('epoch', 12), (17, 17)])
@pytest.mark.parametrize('hooks, resume',
                         [([dict(type='AutoResumeHook')], None), (SKIP_HOOK, True)])
def test_a_run_without_the_plugin_is_adopted_at_the_right_batch(tmp_path, loop, hooks, resume,
                                                                every, resumed_at):
    job = Job(tmp_path, loop=loop, stock_checkpoints=every)
    job.launch(hooks=[], at={20: 'SIGKILL'}, expect=-9)
    job.forget_events()
    job.launch(hooks=hooks, resume=resume)

    def course(steps):
        return [[step[key] for key in ('iter', 'epoch', 'batch_idx', 'indices', 'lr')]
                for step in steps]

    assert course(job.steps) == course(job.uninterrupted().steps[resumed_at:])
    assert len(job.events('load')) == 4 * (36 - resumed_at)


def test_the_skip_hook_resumes_only_when_asked_and_leaves_signals_alone(tmp_path):
    job = Job(tmp_path, hooks=SKIP_HOOK, stock_checkpoints=5)
    job.launch(at={17: 'SIGTERM'}, expect=-15)
    assert first_iteration(job, at={8: 'SIGTERM'}, expect=-15) == 0
    assert first_iteration(job, resume=True) == 5  # of the run that started over
    assert job.iterations == list(range(5, 36))


def test_the_skip_hook_looks_in_its_out_dir(tmp_path):
    source = Job(tmp_path / 'source')
    source.launch(at={17: 'SIGTERM'}, expect=75)
    job = Job(tmp_path / 'job', hooks=[dict(SKIP_HOOK[0], out_dir=str(source.work_dir))])
    assert first_iteration(job, resume=True) == 17


def test_a_projects_own_skip_hook_does_not_skip_a_second_time(tmp_path):
    def drive(runner, train):
        def skip(runner):
            loader = runner.train_dataloader if STACK == 'engine' else runner.data_loader
            loader.sampler.skip_iter_at_epoch_x(5)

        runner.hooks[-1].before_train_epoch = skip
        train()

    job = Job(tmp_path, sampler='SlicingSamples')
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch(drive=drive)
    job.assert_same_as_uninterrupted()


def test_a_runner_resumed_by_hand_goes_on_at_the_right_batch(tmp_path):
    source = Job(tmp_path / 'source')
    source.launch(at={17: 'SIGTERM'}, expect=75)

    def drive(runner, train):
        runner.resume(str(source.checkpoints[-1]))
        assert runner.iter == 17
        train()

    job = Job(tmp_path / 'job')
    job.launch(drive=drive)
    assert ([step['indices'] for step in job.steps]
            == [step['indices'] for step in source.uninterrupted().steps[17:]])


def test_a_newer_format_is_refused(tmp_path):
    job = Job(tmp_path)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    checkpoint = torch.load(job.checkpoints[-1])
    checkpoint['meta']['mm_trainhooks']['format'] = 4
    torch.save(checkpoint, job.checkpoints[-1])
    assert 'has checkpoint format 4' in job.launch(expect=1).log
    assert len(job.steps) == 17


def test_training_again_after_a_failed_step_ignores_what_is_in_memory(tmp_path, loop):
    def retry(runner, train):
        with pytest.raises(MemoryError):
            train()
        recorder(runner).options.at.clear()
        train()

    job = Job(tmp_path, loop=loop, accumulate=2, hooks=[dict(type='AutoResumeHook', save_every=6)])
    assert 'Resuming at iteration 6 ' in job.launch(at={9: 'raise'}, drive=retry).log
    job.assert_same_as_uninterrupted(repeats=True)
    log = Job(tmp_path / 'early').launch(at={2: 'raise'}, drive=retry, expect=1).log
    assert 'Build a new runner' in log


@pytest.mark.parametrize('ending', [{}, {17: 'cancel'}], ids=['finished', 'cancelled'])
def test_closing_hooks_that_failed_run_again_once(tmp_path, loop, ending):
    def fail_in_closing(runner, train):
        setattr(recorder(runner), 'after_train' if STACK == 'engine' else 'after_run',
                lambda runner: 1 / 0)
        train()

    job = Job(tmp_path, loop=loop)
    job.launch(at=ending, drive=fail_in_closing, expect=1)
    assert job.status['state'] == 'failed'
    assert 'closing hooks' in job.launch().log
    steps = 17 if ending else 36
    assert (len(job.steps), job.stages[-1]) == (steps, ('end', steps))
    assert job.status['state'] == ('cancelled' if ending else 'finished')
    assert 'nothing is trained' in job.launch().log

"""A launch resumes, replaces and removes only what its own line of its own run wrote."""
import argparse
import hashlib
import json
import os
import random
import shutil

import pytest
import torch

from harness import STACK, Job, stateful, toy

RESUME = dict(type='AutoResumeHook')
SAVER = dict(type='CheckpointSaver', save_freq=1)


def stock_hook(**arguments):
    """A job's `config`, with these arguments for the stack's CheckpointHook."""
    if STACK == 'engine':
        return {f'default_hooks.checkpoint.{key}': value for key, value in arguments.items()}
    return dict(checkpoint_config=dict(interval=1, **arguments))


def contents(*folders):
    return {hashlib.sha1(path.read_bytes()).hexdigest(): path for folder in folders
            for path in folder.rglob('[!.]*.pth*') if not path.is_symlink()}


def first_iteration(job, **changes):
    job.forget_events()
    job.launch(**changes)
    return job.iterations[0]


def save_weights(path, seed, **more):
    torch.manual_seed(seed)
    torch.save({'state_dict': toy.Net().state_dict(prefix='net.'), **more}, path)
    return str(path)


def test_two_runs_with_one_out_dir_keep_their_own_files(tmp_path):
    hooks = [{**RESUME, 'out_dir': str(tmp_path / 'big'), 'save_every': 2}]
    first, second = (Job(tmp_path / name, hooks=hooks, epochs=1) for name in 'ab')
    first.launch(at={5: 'SIGTERM'}, expect=75)
    before = contents(tmp_path / 'big')
    assert first_iteration(second, lr=0.01, at={9: 'SIGTERM'}, expect=75) == 0
    assert before.items() <= contents(tmp_path / 'big').items()
    assert first_iteration(second, lr=0.01) == 9
    first.launch()
    first.assert_same_as_uninterrupted(hooks=[RESUME])


def test_a_run_whose_stock_hook_would_overwrite_anothers_files_is_refused(tmp_path):
    config = stock_hook(out_dir=str(tmp_path / 'big'))
    first, second = (Job(tmp_path / name, config=config, epochs=2) for name in 'ab')
    first.launch(at={14: 'SIGTERM'}, expect=75)
    before = contents(tmp_path / 'big')
    for _ in range(2):
        assert f'checkpoints of another run, {first.work_dir}.' in second.launch(expect=1).log
    assert not second.steps and contents(tmp_path / 'big') == before
    assert first_iteration(first) == 14


def test_a_checkpoint_of_another_run_in_the_work_dir_is_neither_resumed_nor_pruned(tmp_path):
    job, other = (Job(tmp_path / name, hooks=[{**RESUME, 'save_every': 1}], epochs=1)
                  for name in 'ab')
    job.launch(at={3: 'SIGTERM'}, expect=75)
    other.launch(at={7: 'SIGTERM'}, expect=75, lr=0.01)
    shutil.copy(other.checkpoints[-1], job.work_dir)
    assert first_iteration(job) == 3
    assert contents(job.work_dir).keys() & contents(other.work_dir).keys()


def test_a_lost_work_dir_and_a_new_out_dir_go_on(tmp_path):
    def saving_to(name):
        return [{**RESUME, 'out_dir': str(tmp_path / name)}]

    job = Job(tmp_path, hooks=saving_to('first'), epochs=1)
    job.launch(at={3: 'SIGTERM'}, expect=75)
    shutil.rmtree(job.work_dir)
    job.launch(at={6: 'SIGTERM'}, expect=75)
    job.launch(hooks=saving_to('second'))
    job.assert_same_as_uninterrupted(hooks=[RESUME])


def test_a_work_dir_that_was_put_aside_is_not_taken_for_a_lost_one(tmp_path):
    job = Job(tmp_path, hooks=[{**RESUME, 'out_dir': str(tmp_path / 'big')}], epochs=1)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    before = contents(tmp_path / 'big')
    job.work_dir.rename(tmp_path / 'work_old')
    assert first_iteration(job) == 0
    assert before.items() <= contents(tmp_path / 'big').items()


def test_a_run_whose_checkpoint_is_out_of_reach_does_not_start_over_unasked(tmp_path):
    hooks = [{**RESUME, 'out_dir': str(tmp_path / 'big'), 'keep': 1}]
    job, copied = (Job(tmp_path / name, hooks=hooks, epochs=1) for name in 'ab')
    job.launch(at={3: 'SIGTERM'}, expect=75)
    shutil.copytree(job.work_dir, copied.work_dir, symlinks=True)
    job.launch(at={6: 'SIGTERM'}, expect=75, lr=0.01)
    (tmp_path / 'big').rename(tmp_path / 'away')
    assert 'which is not there' in job.launch(expect=1).log
    (tmp_path / 'away').rename(tmp_path / 'big')
    assert 'which is not there' in copied.launch(expect=1).log
    (copied.work_dir / 'run_id.json').unlink()
    assert (first_iteration(copied), first_iteration(job, lr=0.01)) == (0, 6)


def test_stock_checkpoints_are_found_after_their_out_dir_is_edited(tmp_path):
    job = Job(tmp_path, epochs=2, validate=False)
    job.launch(at={13: 'SIGKILL'}, expect=-9, config=stock_hook(out_dir=str(tmp_path / 'first')))
    for path in job.checkpoints:
        path.unlink()
    assert first_iteration(job, config=stock_hook(out_dir=str(tmp_path / 'second'))) == 12


def test_a_corrected_load_from_starts_a_new_line_and_a_moved_one_does_not(tmp_path):
    wrong, right = (save_weights(tmp_path / f'{seed}.pth', seed) for seed in (1, 2))
    job = Job(tmp_path, epochs=1)
    job.launch(load_from=wrong)
    before = contents(job.work_dir)
    job.forget_events()
    job.launch(load_from=right, at={5: 'SIGTERM'}, expect=75)
    job.launch(load_from=shutil.copy(right, str(tmp_path / 'moved.pth')))
    job.assert_same_as_uninterrupted(load_from=right)
    assert before.keys() <= contents(job.work_dir).keys()


def test_a_second_stage_in_the_same_work_dir_keeps_the_file_that_it_starts_from(tmp_path):
    job = Job(tmp_path, epochs=1, validate=False)
    job.launch()
    final = job.checkpoints[-1]
    data = final.read_bytes()
    options = dict(load_from=str(final), epochs=2, samples=20, hooks=[{**RESUME, 'save_every': 1}])
    assert first_iteration(job, at={7: 'SIGTERM'}, expect=75, **options) == 0
    assert 'Give each stage of a training its own work dir' in job.launch(expect=1).log
    assert first_iteration(job, **options) == 7
    assert final.read_bytes() == data


@pytest.mark.long
def test_going_back_twice_with_edits_loses_no_file_and_mixes_no_rates(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, SAVER], config=stock_hook(max_keep_ckpts=3))
    job.launch()
    start, before = job.work_dir / 'epoch_1.pth', contents(job.work_dir)
    assert first_iteration(job, resume=start, lr=0.5, at={27: 'SIGTERM'}, expect=75) == 12
    assert first_iteration(job, resume=start, lr=0.5, at={29: 'SIGTERM'}, expect=75,
                           workers=1) == 27
    assert first_iteration(job, resume=start, lr=0.4, at={30: 'SIGTERM'}, expect=75,
                           env={'SLURM_RESTART_COUNT': '1'}) == 29
    before.update(contents(job.work_dir))
    assert first_iteration(job, resume=start, lr=0.01, epochs=5,
                           config=stock_hook(max_keep_ckpts=1)) == 12
    assert before.keys() <= contents(job.work_dir).keys() and start.exists()


@pytest.mark.long
def test_a_new_seed_on_a_branch_is_used_and_the_epoch_sees_each_sample_once(tmp_path):
    job = Job(tmp_path, epochs=2, validate=False)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    start, opening, results = job.checkpoints[-1], job.steps, []
    for seed in (0, 1, 2):
        job.forget_events()
        job.launch(resume=start, seed=seed, at={15: 'SIGTERM'}, expect=75)
        job.launch(resume=start, seed=seed)
        assert job.iterations == list(range(5, 24))
        assert sorted(index for step in opening + job.steps[:7]
                      for index in step['indices']) == list(range(48))
        results.append(job.result['weights'])
    assert len(set(results)) == 3 and results[0] == job.uninterrupted().result['weights']


def test_a_start_from_nothing_keeps_the_log_of_a_run_that_had_only_stock_checkpoints(tmp_path):
    job = Job(tmp_path, validate=False, epochs=2)
    job.launch(at={13: 'SIGKILL'}, expect=-9)
    log = job.work_dir / ('run/vis_data/scalars.json' if STACK == 'engine' else 'run.log.json')
    rows = log.read_text()
    for path in job.work_dir.glob('*.pth'):
        path.unlink()
    job.launch(at={1: 'SIGTERM'}, expect=75)
    assert log.read_text() == rows and rows.count('"loss"') == 3


def scoring(*rounds):
    """A job's `drive`, which gives CheckpointSaver these scores in turn."""
    def drive(runner, train):
        saver = next(each for each in runner.hooks if type(each).__name__ == 'CheckpointSaver')
        take = type(saver).on_validation_end
        type(saver).on_validation_end = lambda self, run, metrics: take(
            self, run, rounds[run.position.iter // 12 - 1])
        train()

    return drive


def best_iteration(path):
    load = dict(weights_only=False) if torch.__version__ >= '2' else {}
    return torch.load(path, **load)['meta']['iter']


def test_a_best_score_keeps_the_name_of_its_metric(tmp_path):
    job = Job(tmp_path, hooks=[RESUME, dict(type='CheckpointSaver')], epochs=3, drive=scoring(
        dict(accuracy=0.5, mIoU=40), dict(mIoU=50), dict(accuracy=0.4, mIoU=0.1)))
    assert "has no 'accuracy'" in job.launch(at={30: 'SIGTERM'}, expect=75).log
    best = job.work_dir / 'model/model_best.pth'
    assert best_iteration(best) == 12
    job.launch(hooks=[RESUME, dict(type='CheckpointSaver', metric='mIoU')])
    assert best_iteration(best) == 36 and best_iteration(f'{best}.accuracy') == 12


def test_a_finished_run_with_an_edited_config_fails_and_names_the_keys(tmp_path):
    job = Job(tmp_path, epochs=1, validate=False)
    job.launch()
    assert 'optimizer.lr. This run was already finished' in job.launch(lr=0.01, expect=1).log
    job.launch(workers=1)
    assert job.status['state'] == 'finished' and len(job.steps) == 12


class Pretrained(toy.Net):
    """As a backbone does, whenever its stack has it initialize its weights."""

    def __init__(self):
        super().__init__()
        if STACK == 'legacy':  # a script does this before it builds the runner
            self.init_weights()

    def init_weights(self):
        runner = __import__('mmengine.runner' if STACK == 'engine' else 'mmcv.runner').runner
        toy.record('loaded', keys=list(runner.CheckpointLoader.load_checkpoint(
            os.environ['PRETRAINED'], map_location='cpu')))


def test_pretrained_weights_go_through_the_allow_list(tmp_path):
    stateful.Pretrained = Pretrained
    job = Job(tmp_path, net='harness.stateful.Pretrained', at={1: 'SIGKILL'})
    plain = save_weights(tmp_path / 'plain.pth', 0)
    odd = save_weights(tmp_path / 'odd.pth', 0, args=argparse.Namespace())
    job.launch(env={'PRETRAINED': plain}, expect=-9)
    assert 'it calls argparse.Namespace' in job.launch(env={'PRETRAINED': odd}, expect=1).log
    job.launch(env={'PRETRAINED': odd, 'MM_TRAINHOOKS_TRUST': odd,
                    'TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD': '1'}, expect=-9)
    assert [event['keys'] for event in job.events('loaded')] == [['state_dict'],
                                                                 ['state_dict', 'args']]


def test_a_damaged_run_id_is_refused_by_name_and_can_be_deleted(tmp_path):
    job = Job(tmp_path, epochs=1)
    job.launch(at={5: 'SIGTERM'}, expect=75)
    path = job.work_dir / 'run_id.json'
    path.write_text(json.dumps({**json.loads(path.read_text()), 'run': None}))
    assert f'{path} is damaged' in job.launch(expect=1).log
    path.unlink()
    assert first_iteration(job) == 5


class Experiment:
    """A work dir, the command that its user runs there, and what that has trained."""

    def __init__(self, folder, **options):
        self.job, self.options = Job(folder), options
        self.trained = set()  # the weights that it may go on from
        self.ever = set()  # also those of its earlier lines
        self.files = {}  # that its present line may prune


def note_start(runner, train):
    def note(runner, **_):
        toy.record('start', iter=runner.iter, weights=toy.digest(runner.model.parameters()))

    counter = next(each for each in runner.hooks if isinstance(each, toy.Counter))
    before = counter.before_train_iter
    counter.before_train_iter = lambda *args, **kwargs: (note(runner), before(*args, **kwargs))
    counter.after_train_iter = lambda runner, **_: toy.record(
        'trained', weights=toy.digest(runner.model.parameters()))
    train()


@pytest.mark.long
@pytest.mark.parametrize('seed', range(int(os.environ.get('WEEKS', 3))))
def test_a_week_of_two_experiments(tmp_path, seed):
    draw = random.Random(seed)
    shared = {'out_dir': str(tmp_path / 'big')} if seed % 3 else {}
    common = dict(hooks=[{**RESUME, 'save_every': 2, **shared}, SAVER], samples=16, epochs=40,
                  drive=note_start, config=stock_hook(max_keep_ckpts=2))
    experiments = [Experiment(tmp_path / name, **common, seed=number, lr=0.05 / (1 + number))
                   for number, name in enumerate('ab')]
    story = []
    for number in range(12):
        this = experiments[number] if number < 2 else draw.choice(experiments)
        action = 'stop' if number < 2 else draw.choice(
            ['stop', 'kill', 'edit', 'go back', 'branch', 'load_from', 'copy', 'move'])
        story.append((this.job.folder.name, action))
        if action in ('copy', 'move'):
            new = Experiment(tmp_path / f'{action}{number}', **this.options)
            new.trained, new.ever = set(this.trained), set(this.ever)
            shutil.copytree(this.job.work_dir, new.job.work_dir, symlinks=True)
            twins = {data for data, path in this.files.items()
                     if action == 'move' or this.job.work_dir in path.parents}
            new.files = {data: path for data, path in contents(new.job.work_dir, tmp_path / 'big')
                         .items() if data in twins}
            experiments.append(new)
            if action == 'move':
                shutil.rmtree(this.job.work_dir)
                experiments.remove(this)
            this = new
        elif action == 'edit':
            this.options['lr'] *= 0.9
            this.files = {} if this.options.get('resume') else this.files
        elif action in ('go back', 'branch', 'load_from'):
            source = this if action == 'go back' else draw.choice(experiments)
            # A user names a file that is going to stay.
            path = draw.choice(sorted(source.job.work_dir.glob('model/epoch_*.pth')))
            kept = shutil.copy(path, tmp_path / f'kept{number}.pt')
            this.options.update(lr=0.9 * this.options['lr'],
                                resume=None if action == 'load_from' else kept,
                                load_from=str(kept) if action == 'load_from' else None)
            this.trained, this.files = set(source.ever), {}
        job = Job(this.job.folder, **this.options)
        before = [(path, data) for folder in {tmp_path / 'big', *(
            each.job.work_dir for each in experiments)} for data, path in contents(folder).items()]
        job.forget_events()
        job.launch(before=stop_after(draw.randrange(6, 10), 9 if action == 'kill' else 15),
                   expect=-9 if action == 'kill' else 75)
        start = job.events('start')[0]
        assert start['weights'] in this.trained or (number < 2 and start['iter'] == 0), story
        this.trained |= {event['weights'] for event in job.events('trained')}
        this.ever |= this.trained
        after = contents(tmp_path / 'big', job.work_dir)
        for path, data in before:
            assert data in this.files or data in (
                after if job.work_dir in path.parents else contents(path.parent)), f'{story} {path}'
        old = {data for _, data in before}
        this.files = {data: path for data, path in after.items()
                      if data not in old or data in this.files}


def stop_after(steps, signal):
    def before():
        record_step, count = toy.record_step, iter(range(steps))

        def record_and_stop(*args):
            record_step(*args)
            if next(count, None) is None:
                os.kill(os.getpid(), signal)

        toy.record_step = record_and_stop

    return before

"""`RecommendedHooks` stands for six hooks, and trains the weights of `AutoResumeHook` alone."""
import re

import pytest

from harness import STACK, Job, stateful, toy
from harness.launched import Launched
from harness.project import Project, fork_trials
from mm_trainhooks import cli, hooks
from mm_trainhooks.base.arguments import UsageError
from mm_trainhooks.launching import hook_list, startup_watch

RECOMMENDED = [dict(type='RecommendedHooks')]
ALONE = [dict(type='AutoResumeHook')]
MEMBERS = ['AutoResumeHook', 'GradChecker', 'HangWatchdogHook', 'IterationTimer',
           'SafeValidationHook', 'SanityCheckHook']


def note_hooks(runner):
    toy.record('hooks', found=sorted((type(hook).__name__, getattr(hook, 'keep', None))
                                     for hook in runner.hooks if type(hook).__name__ in MEMBERS))


def assert_same_training(job, straight):
    assert job.steps == straight.steps
    assert job.result == straight.result


@pytest.mark.long
@pytest.mark.parametrize('loop, ranks', [('epoch', 2), ('iter', 1)])
def test_it_gives_the_same_weights_no_warning_and_a_report(tmp_path, capsys, loop, ranks):
    job = Job(tmp_path, loop=loop, ranks=ranks, hooks=RECOMMENDED)
    log = job.launch(at={1: note_hooks, 8: 'SIGTERM'}, expect=75).log + job.launch().log
    assert [name for name, _ in job.events('hooks')[0]['found']] == MEMBERS
    assert_same_training(job, job.uninterrupted(hooks=ALONE))
    assert not re.findall(r'(?:WARNING|ERROR)\S* - (?!"FileClient"|"HardDiskBackend").*', log)
    assert cli.main(['report', str(job.work_dir)]) == 0
    report = capsys.readouterr().out
    assert 'of each step' in report and 'steps timed' in report


def test_a_listed_hook_keeps_its_arguments_and_an_excluded_one_is_left_out(tmp_path):
    job = Job(tmp_path, epochs=1, validate=False, hooks=[
        dict(type='mm_trainhooks.RecommendedHooks', priority='LOW',
             exclude=('hangwatchdoghook, GradChecker', 'mm_trainhooks.SanityCheckHook')),
        dict(type='AutoResumeHook', keep=7, priority='LOWEST')])
    job.launch(at={1: note_hooks})
    assert job.events('hooks')[0]['found'] == [
        ['AutoResumeHook', 7], ['IterationTimer', None], ['SafeValidationHook', None]]


def test_an_unknown_name_is_refused_before_anything_starts():
    with pytest.raises(ValueError, match="'Watchdog', which is not one.*HangWatchdogHook"):
        hooks.RecommendedHooks(exclude='Watchdog')
    with pytest.raises(UsageError, match="'PrefetchHook', which is not one"):
        hook_list.parse('RecommendedHooks(exclude=[PrefetchHook])')


def test_run_takes_it_too(tmp_path):
    job = Launched(tmp_path, epochs=1, validate=False)
    said = job.run(dict(at={7: 'SIGKILL'}), dict(at={12: note_hooks}),
                   hooks=['RecommendedHooks', 'AutoResumeHook(save_every=5, keep=4)'])
    assert 'starting the command again' in said
    assert dict(job.events('hooks')[0]['found']) == {**dict.fromkeys(MEMBERS), 'AutoResumeHook': 4}
    assert job.result == job.uninterrupted().result
    assert startup_watch.timeout_in('RecommendedHooks') == 600
    assert startup_watch.timeout_in('RecommendedHooks(exclude=[HangWatchdogHook])') is None


@stateful.hook
class Asks(stateful.Hook):
    """Keeps a reference to a stock hook, whose place in the list changes with the config."""

    peer = None

    def before_train_iter(self, runner, **_):
        if runner.iter == 3:
            self.peer = next(hook for hook in runner.hooks if 'Logger' in type(hook).__name__)
        assert self.peer is None or 'Logger' in type(self.peer).__name__


@pytest.mark.long
def test_a_run_may_switch_to_it_and_back(tmp_path):
    theirs = [dict(type='FreezesOnce'), dict(type='Asks')]
    job = Job(tmp_path, hooks=ALONE + theirs, net='harness.stateful.Streaming',
              ema=STACK == 'engine')
    job.launch(at={7: 'SIGTERM'}, expect=75)
    log = job.launch(hooks=RECOMMENDED + theirs, at={29: 'SIGTERM'}, expect=75).log
    log += job.launch().log
    assert_same_training(job, job.uninterrupted())
    assert 'Not bit-exact' not in log


@pytest.mark.long
def test_trials_expand_it(tmp_path, capfd, monkeypatch):
    fork_trials(monkeypatch)
    project = Project(tmp_path / 'healthy', hooks=RECOMMENDED, samples=16, validate=True)
    output = project.verify(capfd)
    assert 'resumes exactly' in output and 'Note' not in output
    scratch = tmp_path / 'scratch'
    output = project._cli(capfd, ('profile', project.config, '--work-dir', scratch), 0)
    assert 'of each step' in output
    assert not project.work_dir.exists() and not list(scratch.rglob('*.pth'))

    broken = Project(tmp_path / 'broken', hooks=RECOMMENDED, net='harness.planted.LogOfNegative',
                     dataset='harness.planted.Marked')
    broken.launch(expect=1)
    before = broken.files()
    assert 'The forward pass made a NaN in net.stem' in broken.replay(capfd)
    assert broken.files() == before

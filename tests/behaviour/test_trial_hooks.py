"""Which of the user's hooks a trial keeps."""
import pytest

from mm_trainhooks.trials import trial_config
from mm_trainhooks.trials.trial import Plan


def hooks_of(task, *entries):
    plan = Plan('folder', task, 'config.py', [], [], {})
    return trial_config._hooks({'custom_hooks': entries}, plan)


@pytest.mark.parametrize('task, kept', [
    ('verify', ['mm_trainhooks.AutoResumeHook', 'ShareAnnotationsHook', 'Theirs']),
    ('profile', ['ShareAnnotationsHook', 'Theirs']), ('replay', ['Theirs'])])
def test_no_trial_recovers(task, kept):
    names = ('mm_trainhooks.RecoveryHook', 'ShareAnnotationsHook', 'Theirs')
    assert [entry['type'] for entry in hooks_of(task, *({'type': name} for name in names))[1:]
            ] == kept


def test_verify_saves_the_state_that_the_users_hook_would():
    given = dict(exact=False, carry=False, forget=['GridMask'])
    _, own = hooks_of('verify', dict(type='AutoResumeHook', out_dir='real', **given))
    assert given.items() <= own.items() and 'out_dir' not in own

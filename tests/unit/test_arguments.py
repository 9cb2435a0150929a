from datetime import timedelta

import pytest

import mm_trainhooks
from mm_trainhooks.base import arguments


@pytest.mark.parametrize('text, seconds', [
    ('90s', 90), ('15m', 900), ('3h50m', 13800), ('1.5 hours', 5400), ('03:50:00', 13800),
    ('1-12:00:00', 129600), (' 2 Days, 1 HR ', 176400), ('3h 50min', 13800), (45, 45), (0.5, 0.5),
    ('45', 45), (timedelta(minutes=2), 120)])
def test_durations_read_as_people_type_them(text, seconds):
    assert arguments.duration('time_limit', text) == seconds


@pytest.mark.parametrize('name, given, fix', [
    ('AutoResumeHook', dict(save_every='15x'), "try '15m' or 500"),
    ('AutoResumeHook', dict(save_every=0), '1 or more'),
    ('AutoResumeHook', dict(save_every=True), 'whole number'),
    ('AutoResumeHook', dict(time_limit='10:00'), "ambiguous; write '10h0m' or '10m0s'"),
    ('AutoResumeHook', dict(time_limit='3h50'), "'3h50m'"),
    ('AutoResumeHook', dict(time_limit=-1), 'longer than zero'),
    ('AutoResumeHook', dict(time_limit=float('nan')), 'longer than zero'),
    ('AutoResumeHook', dict(keep=0), '1 or more'),
    ('AutoResumeHook', dict(interval=2.5), 'whole number'),
    ('AutoResumeHook', dict(exact='maybe'), 'True or False'),
    ('AutoResumeHook', dict(exit_code=256), 'from 0 to 255'),
    ('AutoResumeHook', dict(out_dir='s3://bucket/run'), 'local or mounted'),
    ('AutoResumeHook', dict(out_dir=__file__), 'give a folder'),
    ('SamplerSkipIterationHook', dict(out_dir=3), 'give a folder'),
    ('CheckpointSaver', dict(rule='max'), "'greater', 'less'"),
    ('CheckpointSaver', dict(metric='score'), "rule='greater'"),
    ('CheckpointSaver', dict(save_freq=0), '1 or more'),
    ('CheckpointLoader', dict(keywords=['a']), 'not a string'),
    ('HangWatchdogHook', dict(val_timeout='soon'), "'15m'")])
def test_a_bad_argument_fails_with_its_name_its_value_and_a_fix(name, given, fix):
    with pytest.raises(ValueError) as raised:
        getattr(mm_trainhooks, name)(**given)
    (key, value), = given.items()
    assert f'{key}={value!r}' in str(raised.value)
    assert fix in str(raised.value)

"""The names that the manual shows. To change one needs an upgrade step in the changelog."""
import importlib
import inspect
import re

import pytest

import mm_trainhooks
from harness import STACK, manual
from mm_trainhooks.cli import main

ARGUMENTS = {
    'AutoResumeHook': "interval=50, out_dir=None, save_every='15m', time_limit=None, keep=2, "
                      'exact=True, exit_code=75, carry=True, forget=(), one_log=True, '
                      'numba_cache=True, overlap=0',
    'CheckpointLoader': "keywords='', replacement=None, strict=False",
    'CheckpointSaver': 'save_freq=None, metric=None, rule=None',
    'DataCacheOperator': 'data_root, split, max_bytes=None',
    'GradChecker': "interval=50, on_nonfinite='raise', detect_anomaly=False",
    'HangWatchdogHook': "timeout='10m', val_timeout='2h'",
    'InformationWriter': '',
    'IterationTimer': 'warmup_iter=1',
    'PrefetchHook': 'depth=2',
    'RecommendedHooks': 'exclude=()',
    'RecoveryHook': 'max_samples=None, max_steps=20, max_rollbacks=3, spike=4.0',
    'RuntimeProfiler': 'forward=True, backward=True, interrupt=False, warm_up=2, sort_by=None, '
                       'row_limit=30',
    'RuntimeProfilerV2': 'interrupt=False, wait=1, warmup=1, active=10, repeat=1, sort_by=None, '
                         'row_limit=30',
    'SafeValidationHook': 'background=True, precheck=2',
    'SamplerSkipIterationHook': 'out_dir=None',
    'SanityCheckHook': 'interval=500, strict=False, ignore=()',
    'ShareAnnotationsHook': 'exclude=()',
    'SkipIterationSampler': 'dataset, shuffle=True, seed=None, round_up=True, batch_size=None',
    'InfiniteSkipIterationSampler': 'dataset, shuffle=True, seed=None, batch_size=None',
    'SkipIterationBatchSampler': 'sampler, batch_size, drop_last=False',
}
RUNNERS = ['EpochRunnerWithCancel', 'IterBasedRunnerWithCancel']
LOOPS = ['EpochBasedTrainLoopWithCancel', 'IterBasedTrainLoopWithCancel']
FLAGS = {
    'demo': 'work_dir',
    'train': 'config --work-dir --hooks --resume --amp --sync_bn --auto-scale-lr --ceph '
             '--cfg-options --launcher --local_rank --local-rank',
    'verify': 'config --iters --keep --allow-noise --cfg-options COMMAND',
    'status': 'work_dir --json',
    'stop': 'work_dir --cancel',
    'replay': 'WORK_DIR --pdb --cfg-options COMMAND',
    'profile': 'CONFIG|WORK_DIR --work-dir --cfg-options --timeout',
    'report': 'work_dir --out',
    'run': '--hooks --work-dir --on-exit COMMAND',
}


def test_every_name_and_command_of_the_manual_is_listed_here():
    text = ''.join(page.read_text(encoding='utf-8') for page in manual.PAGES)
    listed = {*ARGUMENTS, *RUNNERS, *LOOPS}
    shown = set(re.findall(r'mm_trainhooks\.([A-Z][a-z]\w+)', text)) - {'WithCancel'}
    assert shown | set(mm_trainhooks.__all__) <= listed
    assert all(f'`{name}`' in text for name in listed)
    assert set(re.findall(r'(?:^|`)mm-trainhooks ([a-z]+)', text, re.M)) <= set(FLAGS)


def test_loops_and_the_constructor_of_runners_stay_registered():
    if STACK == 'engine':
        from mmengine.registry import LOOPS as REGISTRY
    else:
        from mmcv.runner.builder import RUNNER_BUILDERS as REGISTRY
    assert all(REGISTRY.get(f'mm_trainhooks.{name}')
               for name in (LOOPS if STACK == 'engine' else ['WithCancel']))


@pytest.mark.parametrize('name', ARGUMENTS)
def test_arguments_keep_their_names_order_and_defaults(name):
    released = list(filter(None, ARGUMENTS[name].split(', ')))
    _, *parameters = inspect.signature(getattr(mm_trainhooks, name).__init__).parameters.values()
    assert [str(each.replace(annotation=each.empty))
            for each in parameters[:len(released)]] == released
    assert all(each.default is not each.empty for each in parameters[len(released):])


@pytest.mark.parametrize('command', FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, '--help'])
    assert set(FLAGS[command].split()) <= {
        word.strip('[],') for word in capsys.readouterr().out.split()}


@pytest.mark.parametrize('module, names', [
    ('cli', 'main'), ('run', 'UnsupportedError ResumeError Suspended'),
    ('stopping.clusters', 'Cluster RequeueError register detect'),
    ('stacks.engine.digits', 'Digits PackDigit DigitsNet DigitsAccuracy')])
def test_names_stay_where_they_are(module, names):
    if module.endswith('digits'):
        pytest.importorskip('mmcv.transforms')
    assert set(names.split()) <= set(vars(importlib.import_module(f'mm_trainhooks.{module}')))


def test_runners_keep_their_members():
    for name in RUNNERS:
        assert {'should_stop', 'stop', 'step'} <= set(dir(getattr(mm_trainhooks, name)))

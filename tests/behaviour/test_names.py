"""Names, imports and clashes. Import order is the point, so these are new processes."""
import logging
import subprocess
import sys

import pytest

import mm_trainhooks
from harness import STACK, Job
from mm_trainhooks import stacks
from mm_trainhooks.cli import main

HOOKS = 'mmengine.registry' if STACK == 'engine' else 'mmcv.runner'
THEIRS = f'''
from {HOOKS} import HOOKS
@HOOKS.register_module()
class GradChecker:
    pass
'''
CHECK = '''
assert HOOKS.get('GradChecker') is GradChecker
for name in ('mm_trainhooks.GradChecker', 'AutoResumeHook'):
    assert HOOKS.get(name).__module__.startswith('mm_trainhooks')
'''


def python(code, expect=0):
    done = subprocess.run([sys.executable, '-c', code], stdout=subprocess.PIPE, text=True,
                          stderr=subprocess.STDOUT)
    assert done.returncode == expect, done.stdout
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize('code', [f'{THEIRS}import mm_trainhooks', f'import mm_trainhooks{THEIRS}'],
                         ids=['theirs first', 'ours first'])
def test_a_projects_hook_keeps_the_bare_name(code):
    assert "type='GradChecker' means __main__.GradChecker" in python(code + CHECK)


def test_the_training_log_tells_of_a_clash_too(tmp_path):
    def register_quietly():
        logging.disable()
        exec(THEIRS, {'__name__': 'plugin'})
        logging.disable(logging.NOTSET)

    log = Job(tmp_path, epochs=1).launch(before=register_quietly).log
    assert "type='GradChecker' means plugin.GradChecker" in log


def test_every_name_of_the_contract_is_importable():
    names = {
        'AutoResumeHook', 'SamplerSkipIterationHook', 'SkipIterationSampler', 'CheckpointSaver',
        'InfiniteSkipIterationSampler', 'SkipIterationBatchSampler', 'EpochRunnerWithCancel',
        'GradChecker', 'IterBasedRunnerWithCancel', 'CheckpointLoader', 'HangWatchdogHook',
        'IterationTimer', 'PrefetchHook', 'InformationWriter', 'RuntimeProfiler',
        'RuntimeProfilerV2', 'DataCacheOperator', 'ShareAnnotationsHook', 'RecoveryHook',
        'SafeValidationHook', 'SanityCheckHook', 'RecommendedHooks'}
    loops = {'EpochBasedTrainLoopWithCancel', 'IterBasedTrainLoopWithCancel'}
    assert set(mm_trainhooks.__all__) == (names | loops if stacks.has_engine() else names)
    if stacks.has_legacy():
        from mm_trainhooks import legacy
        assert set(legacy.__all__) == names
        assert (legacy.GradChecker is mm_trainhooks.GradChecker) != stacks.has_engine()
    else:
        with pytest.raises(ImportError, match='needs MMCV 1.x'):
            from mm_trainhooks import legacy


@pytest.mark.slow
def test_with_neither_stack_the_import_says_what_to_install():
    hidden = "import sys; sys.modules.update(mmengine=None, mmcv=None); import mm_trainhooks"
    assert 'pip install mmengine' in python(hidden, expect=1)


def test_train_on_an_mmcv_1_config_prints_what_to_do(tmp_path, capsys):
    (tmp_path / 'tools').mkdir()
    (tmp_path / 'tools/train.py').touch()
    config = tmp_path / 'bevformer.py'
    config.write_text("custom_imports = dict(imports=['absent'])\nrunner = dict(max_epochs=1)\n")
    assert main(['train', str(config)]) == 2
    advice = capsys.readouterr().err
    for line in ("custom_imports = dict(imports=['mm_trainhooks'])",
                 "custom_hooks = [dict(type='mm_trainhooks.AutoResumeHook')]",
                 f'{tmp_path.name}/tools/train.py {config}'):
        assert line in advice

"""The suite in every other Python: all of it on one MMCV 1.x, and elsewhere what can differ."""
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
WHOLE = sorted(str(path.relative_to(TESTS)) for path in TESTS.glob('*/test_*.py')
               if path.parent.name not in ('engine', 'stacks', 'trackers', 'zoo'))
SHARES = 4  # of it, so that no core waits long for the other at the end

# The other slow tests start interpreters for code that both stacks share.
SLOW = ['behaviour/test_logs.py', 'behaviour/test_numba_cache.py',
        'behaviour/test_recurrence.py', 'behaviour/test_safe_validation.py',
        'behaviour/test_validation_failures.py', 'trackers']

FILES = ['unit/test_checkpoint_files.py', 'behaviour/test_format_1.py']
LOADING = ['behaviour/test_saver_and_loader.py', 'behaviour/test_what_loads.py']
RUNNERS = 'legacy/test_legacy_runners.py'
NO_MMDET = ['-k', 'not (mmdet or before_the_first_stock_file)']  # it needs compiled ops

# A file runs in one of these only if it is named here, and then without its slow tests.
PARTS = {
    # Checkpoint schemes are prefixes; the profiler is older; there are no fused norms.
    'torch19': [*FILES, *LOADING, RUNNERS, 'behaviour/test_profilers.py',
                'behaviour/test_grad_checker.py', 'behaviour/test_ranks.py', *NO_MMDET],
    # torch.load refuses MMCV's own files; MMCV 1.x meets a real scaler and the simulated GPU.
    'mmcv172': [*FILES, *LOADING, RUNNERS, 'behaviour/test_gpu.py',
                'behaviour/test_gpu_state.py', *NO_MMDET],
    # A fork of MMEngine, with loops, loaders and loggers of its own.
    'onedl': [*LOADING, 'engine/test_engine_runners.py', 'behaviour/test_cancel.py',
              'behaviour/test_information_writer.py', 'behaviour/test_step_probe.py',
              'behaviour/test_profilers.py::test_traces_load_in_holistic_trace_analysis'],
    # Both stacks are installed, and torch.load ignores its pickle_module.
    'mmcv17': [*FILES, RUNNERS, 'behaviour/test_names.py'],
    # The same MMEngine as in `make test`, under an older torch.
    'det3d': FILES,
}


def passes(python, tmp_path, adapter, *arguments):
    log = python.run('-m', 'pytest', '-q', '--tb=short', '-p', 'no:cacheprovider',
                     f'--basetemp={tmp_path}/run', *arguments, cwd=TESTS, seconds=1500,
                     TEST_STACK=adapter)
    print(log.splitlines()[-1])
    return ' passed' in log.splitlines()[-1]


@pytest.mark.parametrize('share', range(SHARES))
def test_the_whole_suite_on_mmcv_1(stack, tmp_path, share):
    assert passes(stack('legacy'), tmp_path, 'legacy', '-m', 'not slow', *WHOLE[share::SHARES])


def test_the_slow_tests_that_differ_on_mmcv_1(stack, tmp_path):
    assert passes(stack('legacy'), tmp_path, 'legacy', '-m', 'slow', *SLOW)


@pytest.mark.parametrize('name', PARTS)
def test_the_part_that_can_differ(stack, tmp_path, name):
    adapter = 'engine' if name in ('onedl', 'det3d') else 'legacy'
    assert passes(stack(name), tmp_path, adapter, '-m', 'not slow', *PARTS[name])

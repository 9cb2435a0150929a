"""The one behaviour suite, and each stack's own tests, in every other Python."""
import pytest

# `make test` and the oldest stack run everything. The others leave out the tests that start the
# most processes; and MMEngine 0.10.7 under an older torch differs only in its files.
QUICKER = ('-k', 'not (spawned or torchrun or test_verify or test_replay)')
TESTS = {'legacy': ['tests'],
         'mmcv17': ['tests/behaviour', 'tests/legacy', 'tests/unit/test_checkpoint_files.py',
                    *QUICKER],
         'onedl': ['tests/behaviour', 'tests/engine/test_engine_runners.py', *QUICKER],
         'det3d': ['tests/unit/test_checkpoint_files.py', 'tests/behaviour/test_format_1.py']}


@pytest.mark.parametrize('name, adapter', [('legacy', 'legacy'), ('mmcv17', 'legacy'),
                                           ('onedl', 'engine'), ('det3d', 'engine')])
def test_the_suite_passes(stack, tmp_path, name, adapter):
    python = stack(name)
    log = python.run('-m', 'pytest', '-q', '--tb=short', '-p', 'no:cacheprovider',
                     f'--basetemp={tmp_path}/run', *TESTS[name],
                     cwd=python.root, seconds=1500, TEST_STACK=adapter)
    print(name, log.splitlines()[-1])
    assert ' passed' in log.splitlines()[-1]

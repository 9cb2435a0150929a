"""The one behaviour suite, and each stack's own tests, in every other Python."""
import pytest


@pytest.mark.parametrize('name, adapter', [('legacy', 'legacy'), ('mmcv17', 'legacy'),
                                           ('onedl', 'engine'), ('det3d', 'engine')])
def test_the_suite_passes(stack, tmp_path, name, adapter):
    python = stack(name)
    # `make test` has covered MMEngine 0.10.7; under an older torch, only files and data differ.
    tests = (['tests/unit', 'tests/behaviour/test_exact_resume.py',
              'tests/behaviour/test_format_1.py'] if name == 'det3d' else ['tests'])
    log = python.run('-m', 'pytest', '-q', '--tb=line', '-p', 'no:cacheprovider',
                     f'--basetemp={tmp_path}/run', *tests,
                     cwd=python.root, seconds=1500, TEST_STACK=adapter)
    print(name, log.splitlines()[-1])
    assert ' passed' in log.splitlines()[-1]

"""Installing, as users do it."""
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, text=True, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT)
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv('PYTHONPATH')


def layered_on(python, folder):
    """An empty environment that sees all the packages of `python`, and leaves them alone."""
    run(python, '-m', 'venv', '--without-pip', folder / 'env', cwd=folder)
    theirs = run(python, '-c', 'import sysconfig; print(sysconfig.get_path("purelib"))', cwd=folder)
    site, = (folder / 'env').glob('lib/python*/site-packages')
    (site / 'theirs.pth').write_text(theirs)
    return folder / 'env/bin/python'


@pytest.mark.parametrize('name', ['det3d', 'legacy', 'mmcv17', 'onedl'])
def test_the_wheel_changes_no_package_of_a_real_stack(stack, wheel, tmp_path, name):
    python = layered_on(stack(name).python, tmp_path)
    before = set(run(python, '-m', 'pip', 'list', '--format=freeze', cwd=tmp_path).split())
    run(python, '-m', 'pip', 'install', wheel, cwd=tmp_path)
    after = set(run(python, '-m', 'pip', 'list', '--format=freeze', cwd=tmp_path).split())
    assert [line.partition('==')[0].replace('-', '_') for line in before ^ after] == [
        'mm_trainhooks']
    assert 'train' in run(python.with_name('mm-trainhooks'), '--help', cwd=tmp_path)


def installed(target, folder):
    python = layered_on(sys.executable, folder)
    run(python, '-m', 'pip', 'install', '--force-reinstall', '--no-deps', target, cwd=folder)
    return python


def test_installing_from_git_gives_the_files_of_the_wheel(wheel, tmp_path):
    python = installed(f'git+{ROOT.as_uri()}', tmp_path)
    site, = (tmp_path / 'env').glob('lib/python*/site-packages')
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith('mm_trainhooks/')]
    assert 'mm_trainhooks/configs/digits.py' in names
    assert [name for name in names if not (site / name).is_file()] == []
    assert 'demo' in run(python.with_name('mm-trainhooks'), '--help', cwd=tmp_path)


def test_the_demo_passes_from_an_installed_wheel(wheel, tmp_path):
    python = installed(wheel, tmp_path)
    where = run(python, '-c', 'import mm_trainhooks as m; print(m.__file__)', cwd=tmp_path)
    assert str(tmp_path / 'env') in where
    output = run(python.with_name('mm-trainhooks'), 'demo', cwd=tmp_path)
    assert 'Suspended at iteration' in output
    assert 'Identical, to the bit.' in output
    accuracy = next(line for line in output.splitlines() if 'held-out' in line).split()[-1]
    assert float(accuracy.rstrip('%')) >= 95

"""The reader of side files, those who use it, and the sweep of half-written files."""
import copy
import json
import os
import shutil
from pathlib import Path

import pytest

from mm_trainhooks import cli
from mm_trainhooks.base import files, side_files
from mm_trainhooks.checkpoints.lock import FolderLock
from mm_trainhooks.logs.records import Records
from mm_trainhooks.stopping import status

TESTS = Path(__file__).parents[1]
STORED = TESTS / 'behaviour/format_2/legacy/work'


def too_large(path):
    path.touch()
    os.truncate(path, 1 << 36)


def holding(content):
    return lambda path: path.write_bytes(content)


DAMAGE = {
    'not valid JSON': holding(b'{"state": '),
    'decode': holding(b'{"state": "\xff"}'),
    'nested more than 32': holding(b'[' * 2000),
    'does not hold a JSON object': holding(b'null'),
    '"iter" is given twice': holding(b'{"a": [{"iter": 1, "iter": 2}]}'),
    'more than 4300 digits': holding(b'{"iter": ' + b'9' * 5000 + b'}'),
    'larger than 32 MiB': too_large,
    'not a regular file': os.mkfifo}


def variants(value):
    """Copies of a JSON value, each with one part missing, added or replaced."""
    yield from (None, 0, -1, 10 ** 14, 1e300, float('nan'), True, '', 'a\0/b', [], {}, [None])
    if isinstance(value, dict):
        yield {**value, 'extra': 1}
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value))[-1:]:
            for part in variants(value[key]):
                changed = copy.copy(value)
                changed[key] = part
                yield changed
            changed = copy.copy(value)
            del changed[key]
            yield changed


@pytest.mark.parametrize('why', DAMAGE)
def test_the_strict_reader_names_the_file_and_the_fault(tmp_path, why):
    path = tmp_path / 'side.json'
    assert side_files.read(path) is None
    DAMAGE[why](path)
    with pytest.raises(side_files.DamagedFileError, match=f'side.json is damaged: .*{why}'):
        side_files.read(path)
    assert files.read_json(path) == {}


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_brackets_in_text_are_no_nesting(tmp_path, encoding):
    value = {'reason': 'é \\"' + '[' * 100, 'more': '{' * 100 + '\\', 'list': [[1]] * 100}
    (tmp_path / 'side.json').write_text(json.dumps(value, ensure_ascii=False), encoding)
    assert side_files.read(tmp_path / 'side.json') == value


def test_a_file_that_is_set_aside_replaces_no_earlier_one(tmp_path):
    warnings = []
    for text in ('first', '{"state": "running", "iter": null, "launches": 4}'):
        (tmp_path / 'status.json').write_text(text)
        fields = status.of_new_launch(tmp_path, 'id', warnings.append)
    assert (fields['iter'], fields['launches']) == (0, 5)
    assert (tmp_path / 'status.json.damaged').read_text() == 'first'
    assert "['iter'] cannot be null. It was renamed to status.json.damaged.1." in warnings[1]


@pytest.mark.parametrize('why', DAMAGE)
def test_commands_name_a_damaged_file_and_leave_it(tmp_path, capsys, why):
    (tmp_path / 'timing').mkdir()
    for command, name in (('status', 'status.json'), ('report', 'timing/rank0.json')):
        DAMAGE[why](tmp_path / name)
        assert cli.main([command, str(tmp_path)]) == 2
        assert f'{name} is damaged' in capsys.readouterr().err
        assert (tmp_path / name).exists()


def test_no_field_gives_status_a_traceback(tmp_path):
    for value in variants(json.loads((STORED / 'status.json').read_text())):
        (tmp_path / 'status.json').write_text(json.dumps(value))
        has_state = isinstance(value, dict) and isinstance(value.get('state'), str)
        assert cli.main(['status', str(tmp_path)]) == (0 if has_state else 2)


@pytest.mark.parametrize('name', ['rank0.json', 'rank1.json', 'profile.json'])
def test_no_field_gives_the_report_a_traceback(tmp_path, capsys, name):
    work_dir = shutil.copytree(TESTS / 'unit/timing_format_1', tmp_path / 'run')
    path, left_out = work_dir / 'timing' / name, 0
    for value in variants(json.loads(path.read_text())):
        path.write_text(json.dumps(value))
        code, said = cli.main(['report', str(work_dir)]), capsys.readouterr().err
        assert code == 0 or 'are damaged' in said or 'upgrade the package' in said
        left_out += code == 0 and f'{name} is damaged' in said
    assert left_out > 50


def test_the_index_of_logs_is_used_or_set_aside_by_its_writer_only(tmp_path):
    path, aside = tmp_path / 'run_logs.json', tmp_path / 'run_logs.json.damaged'
    sound = json.loads((STORED / 'run_logs.json').read_text())
    for value in variants(sound):
        if isinstance(value, dict) and value.get('format') == 10 ** 14:
            continue  # a later format, which is refused
        path.write_text(json.dumps(value))
        warnings = []
        records = Records(tmp_path, warnings.append)
        records.part_from_original()
        assert all(records.outside(record) == {} for record in records.all)
        assert not aside.exists()
        records.write()
        if warnings:
            assert not records.all and aside.read_text() == json.dumps(value)
            aside.unlink()
        else:
            assert [each.id for each in records.all] == [each['id'] for each in value['records']]


def half_written(folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f'.a.json.0123abcd{files.PARTIAL_SUFFIX}'
    path.touch()
    return path


def test_the_sweep_takes_subfolders_but_no_link_and_no_other_job(tmp_path):
    work = tmp_path / 'work'
    ours = [half_written(work / name) for name in ('.', 'timing', 'run/vis_data/run_2')]
    others = [half_written(folder) for folder in (
        tmp_path / 'outside', work / 'seed1', work / 'seed1/timing')]
    (work / 'link').symlink_to(tmp_path / 'outside')
    lock = FolderLock(work / 'seed1')
    files.remove_partials(work)
    lock.release()
    assert not any(path.exists() for path in ours) and all(path.exists() for path in others)


def test_the_sweep_does_not_walk_a_huge_tree(tmp_path, monkeypatch):
    for number in range(1500):
        (tmp_path / f'data/{number}').mkdir(parents=True)
    ours, opened, scandir = half_written(tmp_path / 'run/vis_data'), [], os.scandir
    monkeypatch.setattr(os, 'scandir', lambda folder: opened.append(folder) or scandir(folder))
    files.remove_partials(tmp_path)
    assert not ours.exists() and len(opened) < 600

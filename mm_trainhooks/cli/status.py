"""Show how far one run or many runs are, and whether they are still alive."""
from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from ..base.arguments import UsageError
from ..base.text import name_some, printable
from ..validation import summary
from .overview import Overview
from .work_dir import has_status, read_status

_DEEPEST = 3  # as in work_dirs/project/experiment/seed
_MOST_FOLDERS = 20000
_COLUMNS = ('run', 'state', 'progress', 'time left', 'last score', 'best', 'metric', 'incidents',
            'findings', 'resume check')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path, nargs='+',
                        help='a work dir, several of them, or a folder that holds work dirs')
    parser.add_argument('--json', action='store_true', help='print every field, for scripts')


def _subfolders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries
                      if not entry.name.startswith('.') and os.path.isdir(entry))
    return []


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a work dir, or else the work dirs below it."""
    runs, level, seen = [], [folder], 0
    for depth in range(_DEEPEST + 1):
        below: list[Path] = []
        for path in level:
            if has_status(path):
                runs.append(path)
            elif depth < _DEEPEST:
                below += _subfolders(path)
            if seen + len(below) > _MOST_FOLDERS:
                raise UsageError(f'{folder} holds more than {_MOST_FOLDERS:,} folders; name the '
                                 'work dirs, or a folder that is closer to them')
        level, seen = below, seen + len(below)
    return sorted(runs)


def _overview(work_dir: Path) -> Overview:
    """One damaged run must not hide the others."""
    try:
        return Overview(work_dir, read_status(work_dir))
    except UsageError as error:
        return Overview(work_dir, {'state': 'unknown', 'reason': str(error), 'iter': 0})


def _as_json(run: Overview) -> dict[str, Any]:
    def result(pair: tuple[int, float] | None) -> dict[str, Any] | None:
        return pair and {'iteration': pair[0], 'value': pair[1] if math.isfinite(pair[1]) else None}

    scores = run.scores
    return {**run.fields, 'seconds_left': run.seconds_left,
            'incidents': [each.stored() for each in run.incidents],
            **({'incidents_error': run.incidents_error} if run.incidents_error else {}),
            'findings': [each._asdict() for each in run.findings],
            'metric': scores.metric, 'last_score': result(scores.last),
            'best_score': result(scores.best),
            'pending_scores': [each.iteration for each in scores.pending],
            'missing_scores': [{'iteration': each.iteration, 'reason': each.reason}
                               for each in scores.missing],
            'seconds_saved': scores.seconds_saved}


def _cells(name: str, run: Overview) -> list[str]:
    fields, scores = run.fields, summary.brief(run.work_dir, run.fields)
    progress = fields.get('max_iters') and f'{run.percent}% of {fields["max_iters"]}'
    owed = ', '.join(f'{scores[word]} {word}' for word in ('pending', 'missing') if scores[word])
    return [printable(str(cell or '-')).replace('\n', ' ') for cell in (
        name, fields['state'] + ', requeued' * bool(fields.get('requeued')), progress,
        run.time_left, (scores['last'] or '-') + f' ({owed})' * bool(owed), scores['best'],
        scores['metric'], '?' if run.incidents_error else len(run.incidents),
        len(run.findings), fields.get('resume_check'))]


def _print_table(runs: dict[Path, Overview]) -> None:
    paths = list(map(os.path.abspath, runs))
    root = os.path.commonpath(list(map(os.path.dirname, paths)))
    named = {os.path.relpath(path, root): run for path, run in zip(paths, runs.values())}
    rows = [list(_COLUMNS), *(_cells(name, run) for name, run in named.items())]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print('  '.join(map(str.ljust, row, widths)).rstrip())
    causes = [f'{name}: {" ".join(run.fields["reason"].split())[:200]}'
              for name, run in named.items()
              if run.fields['state'] in ('failed', 'unknown') and run.fields.get('reason')]
    if causes:
        print(printable('\n' + '\n'.join(causes)))


def _show_one(work_dir: Path, as_json: bool) -> None:
    overview = Overview(work_dir, read_status(work_dir))
    if as_json:
        print(json.dumps(_as_json(overview), indent=2))
    else:
        for label, text in overview.rows():
            print(printable(f'{label + ":":<13}{text}'))


def run(args: argparse.Namespace) -> int:
    given = [path.expanduser() for path in args.work_dir]
    found = {path: _runs_in(path) for path in given}
    if len(given) == 1 and found[given[0]] in ([], given):
        _show_one(given[0], args.json)
        return 0
    for path in given:
        if not os.path.lexists(path):
            raise UsageError(f'{path} is not a folder; give the work dir of a run')
    # A link such as work_dirs/latest shows its run only once.
    unique: dict[str, Path] = {}
    for path in sorted((path for paths in found.values() for path in paths), key=os.path.islink):
        unique.setdefault(os.path.realpath(path), path)
    runs = {path: _overview(path) for path in sorted(unique.values())}
    if not runs:
        raise UsageError(f'no run with AutoResumeHook has started in {name_some(map(str, given))}')
    if args.json:
        print(json.dumps([{'work_dir': str(path), **_as_json(each)} for path, each in runs.items()],
                         indent=2))
    else:
        _print_table(runs)
    empty = [str(path) for path, paths in found.items() if not paths and os.path.isdir(path)]
    if empty:
        print(printable(f'No run with AutoResumeHook has started in {name_some(empty)}.'),
              file=sys.stderr)
    return 0

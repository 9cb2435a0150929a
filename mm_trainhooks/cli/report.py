"""Show a run's curves and where its time goes, here and in one HTML page."""
from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from ..base import files, side_files
from ..base.arguments import UsageError
from ..timing.report import page, summary
from ..timing.report.charts import Mark
from ..timing.report.history import History
from ..timing.report.training import Training
from .overview import Overview
from .work_dir import read_status

PAGE_NAME = 'report.html'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--out', type=Path, metavar='FILE',
                        help=f'where the page goes; WORK_DIR/{PAGE_NAME} by default')


def _marks(run: Overview) -> list[Mark]:
    return [
        *(Mark('stop', at, at, f'resumed at iteration {at:,}')
          for at in run.fields.get('resumed_at', ())),
        *(Mark('incident', first, last, str(each))
          for each in run.incidents for first, last in each.iterations),
        *(Mark('incident', each.iteration, each.iteration, f'no score for {each}: {each.reason}')
          for each in run.scores.missing),
        *(Mark('finding', each.iteration, each.iteration, each.message) for each in run.findings)]


def _training(work_dir: Path) -> Training:
    fields = {}
    with contextlib.suppress(UsageError):  # a run without AutoResumeHook has no status
        fields = read_status(work_dir)
    run = Overview(work_dir, fields, with_curves=True)
    scores, curves, facts = run.scores, run.scores.curves, {}
    if 'loss' in curves.last_row:
        facts['loss'] = f'{curves.last_row["loss"]:.4g}'
    if scores.metric and scores.last:
        facts[scores.metric.rpartition('/')[2]] = f'{scores.last[1]:.4g}'
    headline = 'The log of this run.'
    if fields:
        headline = (f'{fields["state"].capitalize()} at iteration {fields["iter"]:,}'
                    + (f' of {fields["max_iters"]:,}.' if fields.get('max_iters') else '.'))
    rows = run.rows()
    if rows and 'loss' in facts:
        rows.append(('last loss', facts['loss']))
    return Training(headline, facts, rows, curves.points, curves.last_row, scores.all,
                    scores.metric, _marks(run))


def show(work_dir: Path, out: Path | None = None, since_request: bool = False) -> None:
    if not work_dir.is_dir():
        raise UsageError(f'{work_dir} is not a folder; give the work dir of a run')
    training = _training(work_dir)
    try:
        history = History(work_dir, since_request)
        text, html = summary.render(history, training.rows), page.render(history, training)
    except side_files.NewerFormatError as error:
        raise UsageError(f'{error}; upgrade the package') from None
    # Values that are sound one by one may still contradict each other.
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f'the files in {work_dir / "timing"} are damaged: {error!r}') from None
    if not history.launches and not history.profile and not (training.rows or training.points):
        if history.left_out:
            raise UsageError('; '.join(history.left_out))
        raise UsageError(f'{work_dir} has no status, no log of scalars and no timing records; give '
                         'the work dir of a run')
    for reason in history.left_out:
        print(f'{reason}. The report leaves this file out.', file=sys.stderr)
    html = html.encode(errors='replace').decode()  # a stored name may not be valid Unicode
    path = work_dir / PAGE_NAME if out is None else out / PAGE_NAME if out.is_dir() else out
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path == out and (out.is_symlink() or (out.exists() and not out.is_file())):
            out.write_text(html, 'utf-8')  # a rename would destroy /dev/stdout
        else:
            files.write_text(path, html)
    except BrokenPipeError:
        return  # the page went to a reader that has seen enough
    except OSError as error:
        print(text)
        raise UsageError(f'{path} could not be written ({error.strerror}); choose another place '
                         'with mm-trainhooks report --out') from None
    print(f'{text}\n\nPlots: {path}')


def run(args: argparse.Namespace) -> int:
    show(args.work_dir.expanduser(), args.out and args.out.expanduser())
    return 0

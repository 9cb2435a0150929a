"""Say where a run's time goes and what to change, here and in one HTML page."""
from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..base import files, side_files
from ..base.arguments import UsageError
from ..recovery import ledger

PAGE_NAME = 'report.html'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dir', type=Path)
    parser.add_argument('--out', type=Path, metavar='FILE',
                        help=f'where the page goes; WORK_DIR/{PAGE_NAME} by default')


def show(work_dir: Path, out: Path | None = None, since_request: bool = False) -> None:
    from ..timing.report import page, summary
    from ..timing.report.history import History

    if not work_dir.is_dir():
        raise UsageError(f'{work_dir} is not a folder; give the work dir of a run')
    try:
        incidents = [(first, last, str(each)) for each in ledger.read(work_dir)
                     for first, last in each.iterations]
    except (ledger.LedgerError, OSError) as error:
        incidents = []
        print(f'The plots show no incidents: {error}')
    try:
        history = History(work_dir, since_request)
        text, html = summary.render(history), page.render(history, incidents)
    except side_files.NewerFormatError as error:
        raise UsageError(f'{error}; upgrade the package') from None
    # Values that are sound one by one may still contradict each other.
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f'the files in {work_dir / "timing"} are damaged: {error!r}') from None
    if not history.launches and not history.profile:
        if history.left_out:
            raise UsageError('; '.join(history.left_out))
        raise UsageError(
            f"{work_dir} has no timing records. Add dict(type='mm_trainhooks.IterationTimer') to "
            'custom_hooks, or run mm-trainhooks profile on the running job or its config')
    for reason in history.left_out:
        print(f'{reason}. The report leaves this file out.', file=sys.stderr)
    path = work_dir / PAGE_NAME if out is None else out / PAGE_NAME if out.is_dir() else out
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path == out and (out.is_symlink() or (out.exists() and not out.is_file())):
            out.write_text(html, 'utf-8', 'surrogateescape')  # a rename would destroy /dev/stdout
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
    show(args.work_dir, args.out)
    return 0

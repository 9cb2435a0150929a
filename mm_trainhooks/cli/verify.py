"""Check that a config resumes exactly, with a few short runs in a scratch folder.

Exits with 0 if it does, 1 if something differs or is lost, and 2 if the runs could not be
made.
"""
from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

from ..base.arguments import UsageError
from ..base.text import name_some
from ..trials.launch import TrainingCommand, log_path
from ..trials.verify.coverage import describe_stop, not_reached
from ..trials.verify.differences import KEEP_STATE, Comparison, Finding, Trace
from ..trials.verify.itinerary import Itinerary
from .scratch import add_trial_arguments, training_command
from .work_dir import empty_folder

_FEWEST_ITERATIONS = 2
_MOST_STOPS = 3  # see Itinerary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', type=Path)
    parser.add_argument('--iters', type=int, default=20, metavar='N',
                        help='iterations from the start, and again in the last epoch, with a '
                             'stop halfway (default: 20)')
    parser.add_argument('--keep', type=Path, metavar='FOLDER',
                        help='an empty folder to keep the runs in; by default they are deleted')
    add_trial_arguments(parser)


def _show(heading: str, finding: Finding, ranks: int) -> None:
    rank = f' on rank {finding.rank}' if ranks > 1 else ''
    print(f'\n{heading}, first in iteration {finding.step + 1}{rank}.')
    print(f'Source: {finding.source}.')
    for line in finding.details:
        print(f'  {line}')


class _Runs:
    """Two straight runs, and one with stops."""

    def __init__(self, command: TrainingCommand, iterations: int, scratch: Path) -> None:
        self._command, self._iterations, self._scratch = command, iterations, scratch
        self.tour_failure: str | None = None
        self.outcome = self._train_straight()
        self.route = Itinerary(**self.outcome['itinerary'])
        self._launch('again', 'Training them again')
        stops = self._train_with_stops()
        self.traces = [Trace(scratch / name) for name in ('straight', 'again', 'interrupted')]
        self.stops = [text for stop, text in stops.items() if stop in self.traces[2].stops]
        if not self.stops:
            raise UsageError(f'there was no point to stop at within {len(self.traces[0])} '
                             'iterations, as happens while gradients are accumulated; raise '
                             '--iters')
        if len({len(trace) for trace in self.traces}) > 1:
            raise UsageError(f'the runs trained {", ".join(str(len(t)) for t in self.traces)} '
                             'iterations; if a hook ends training early, lower --iters')

    def _launch(self, name: str, news: str, key: str = 'first') -> dict[str, Any]:
        print(f'{news} ...', flush=True)
        return self._command.launch(
            self._scratch / name, 'verify', iterations=self._iterations, launch_key=key,
            interrupt=name == 'interrupted', tour=self.tour_failure is None)

    def _train_straight(self) -> dict[str, Any]:
        folder = self._scratch / 'straight'
        try:
            return self._launch('straight', f'Training {self._iterations} iterations, then a few '
                                            'after a validation and in the last epoch')
        except UsageError as error:
            # On MMCV 1.x a validation may come before its iteration is recorded.
            if len(Trace(folder)) < max(self._iterations - 1, 1):
                raise
            lines = str(error).splitlines()
            self.tour_failure = next((line for line in lines if re.search(r'\w+Error: ', line)),
                                     lines[-1])
        folder.rename(self._scratch / 'failed')
        return self._launch('straight', 'That failed after the first iterations; training only '
                                        'those')

    def _train_with_stops(self) -> dict[int, str]:
        outcome = self._launch('interrupted', 'Training them a third time, with stops')
        stops: dict[int, str] = {}
        for number in range(2, 2 + _MOST_STOPS):
            if outcome['finished']:
                break
            trace = Trace(self._scratch / 'interrupted')
            stops[len(trace)] = describe_stop(trace, len(trace), self.route, outcome['validated'])
            outcome = self._launch('interrupted', f'Resuming {stops[len(trace)]}', f'no. {number}')
        return stops

    def warnings(self) -> list[str]:
        log = log_path(self._scratch / 'interrupted').read_text(errors='replace')
        return list(dict.fromkeys(re.findall(r'Not bit-exact: .*', log)))


def _verify(command: TrainingCommand, iterations: int, scratch: Path) -> int:
    runs = _Runs(command, iterations, scratch)
    comparison, straight = Comparison(*runs.traces), runs.traces[0]
    ranks = len(straight.ranks)
    lost = [] if comparison.after_stop else comparison.lost_state()
    same = ('samples, batches, learning rates, losses and weights were the same, to the bit, in '
            f'all {len(straight)} iterations' + (f' on {ranks} ranks' if ranks > 1 else ''))
    if comparison.without_stop:
        _show('Two runs differ even without a stop', comparison.without_stop, ranks)
    if comparison.after_stop:
        _show('The resumed run differs', comparison.after_stop, ranks)
    elif comparison.without_stop:
        print('\nThe stops added no difference in what the two straight runs agree on.')
    elif lost:
        print(f'\n{command.config.name} loses state, though {same}.')
    else:
        print(f'\n{command.config.name} resumes exactly: {same}.')
    if lost:
        print(f'The checkpoint does not hold {name_some(lost)}. {KEEP_STATE} If training never '
              "depends on one, name it in AutoResumeHook's `forget`, as 'Class.attribute'.")

    print(f'Stopped {"; ".join(runs.stops)}.')
    gaps = not_reached(straight, runs.stops, runs.route)
    if gaps:
        print(f'Not reached: {"; ".join(gaps)}.')
    if runs.tour_failure is not None:
        print(f'Note: with a short validation and short epochs, training failed: '
              f'{runs.tour_failure}')
    if not runs.outcome['had_hook']:
        print('Note: the config has no AutoResumeHook, so these runs added it.')
    if not runs.outcome['exact']:
        print('Note: AutoResumeHook has exact=False, so samples and steps are not seeded.')
    for warning in runs.warnings():
        print(f'The run itself warned: {warning}')
    return int(bool(comparison.without_stop or comparison.after_stop or lost))


def run(args: argparse.Namespace) -> int:
    if not args.config.is_file():
        raise UsageError(f'there is no config file at {args.config}')
    if args.iters < _FEWEST_ITERATIONS:
        raise UsageError(f'--iters {args.iters} leaves no room for a stop; give '
                         f'{_FEWEST_ITERATIONS} or more')
    command = training_command(args.config, args)
    if args.keep is None:
        with tempfile.TemporaryDirectory(prefix='mm_trainhooks-verify-') as folder:
            return _verify(command, args.iters, Path(folder))
    return _verify(command, args.iters, empty_folder('--keep', args.keep))

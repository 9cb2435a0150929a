"""Check that a config resumes exactly, with a few short runs in a scratch folder.

Exits with 0 if it does, 1 if something differs, and 2 if the runs could not be made.
"""
from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path

from ..base.arguments import UsageError
from ..base.text import name_some
from ..trials.launch import TrainingCommand, log_path
from ..trials.verify.differences import Comparison, Finding, Trace
from .scratch import add_trial_arguments, training_command
from .work_dir import empty_folder

_FEWEST_ITERATIONS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', type=Path)
    parser.add_argument('--iters', type=int, default=20, metavar='N',
                        help='iterations in each run; the stop comes halfway (default: 20)')
    parser.add_argument('--keep', type=Path, metavar='FOLDER',
                        help='an empty folder to keep the runs in; by default they are deleted')
    add_trial_arguments(parser)


def _show(heading: str, finding: Finding, ranks: int) -> None:
    rank = f' on rank {finding.rank}' if ranks > 1 else ''
    print(f'\n{heading}, first in iteration {finding.step + 1}{rank}.')
    print(f'Source: {finding.source}.')
    for line in finding.details:
        print(f'  {line}')


def _verify(command: TrainingCommand, iterations: int, scratch: Path) -> int:
    def launch(name: str, news: str, interrupt: bool = False, key: str = 'first') -> dict:
        print(f'{news} ...', flush=True)
        return command.launch(scratch / name, 'verify', iterations=iterations,
                              interrupt=interrupt, launch_key=key)

    outcome = launch('straight', f'Training about {iterations} iterations')
    launch('again', 'Training them again')
    launch('interrupted', 'Training them a third time, with a stop halfway', interrupt=True)
    iterations = max(outcome['iterations'], len(Trace(scratch / 'straight')))
    stop = len(Trace(scratch / 'interrupted'))
    if stop >= iterations:
        raise UsageError(f'there was no point to stop at within {iterations} iterations, as '
                         'happens while gradients are accumulated; raise --iters')
    launch('interrupted', f'Resuming after iteration {stop}', key='second')
    traces = [Trace(scratch / name) for name in ('straight', 'again', 'interrupted')]
    if {len(trace) for trace in traces} != {iterations}:
        raise UsageError(f'the runs trained {", ".join(str(len(trace)) for trace in traces)} '
                         f'iterations and not {iterations}; if a hook ends training early, lower '
                         '--iters')

    comparison = Comparison(*traces)
    ranks = len(traces[0].ranks)
    differs = bool(comparison.without_stop or comparison.after_stop)
    if comparison.without_stop:
        _show('Two runs differ even without a stop', comparison.without_stop, ranks)
    if comparison.after_stop:
        _show('The resumed run differs', comparison.after_stop, ranks)
    elif differs:
        print('\nThe stop added no difference in what the two straight runs agree on.')
    else:
        on_ranks = f' on {ranks} ranks' if ranks > 1 else ''
        print(f'\n{command.config.name} resumes exactly: samples, batches, learning rates, losses '
              f'and weights were the same, to the bit, in all {iterations} iterations{on_ranks}.')

    lost = [] if comparison.after_stop else comparison.lost_state()
    if lost:
        print(f'Note: the checkpoint does not hold {name_some(lost)}. That is harmless only if '
              'training never depends on it.')
    if not outcome['had_hook']:
        print('Note: the config has no AutoResumeHook, so these runs added it.')
    if not outcome['exact']:
        print('Note: AutoResumeHook has exact=False, so samples and steps are not seeded.')
    if differs:
        log = log_path(scratch / 'interrupted').read_text(errors='replace')
        for warning in dict.fromkeys(re.findall(r'Not bit-exact: .*', log)):
            print(f'The run itself warned: {warning}')
    return int(differs)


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

"""Makes the runs of `verify`, prints what they showed, and gives its exit status."""
from __future__ import annotations

from pathlib import Path

from ...base.text import name_some
from ...resume.check.comparing import Noise
from ..launch import TrainingCommand
from .coverage import not_reached
from .differences import KEEP_STATE, KERNELS, Comparison, Finding, with_operations
from .runs import Runs


def verify(command: TrainingCommand, iterations: int, scratch: Path, allow_noise: bool) -> int:
    runs = Runs(command, iterations, scratch)
    comparison = Comparison(*runs.traces, Noise(**runs.outcome['noise']))
    straight, name = runs.traces[0], command.config.name
    ranks, varies = len(straight.ranks), comparison.without_stop
    lost = [] if comparison.after_stop else comparison.lost_state()
    only_noise = bool(varies and varies.source == KERNELS and not (
        comparison.beyond_kernels or comparison.after_stop or lost))
    if varies:
        if varies.source == KERNELS:
            varies = with_operations(varies, runs.varying_operations(varies))
        _show('Two runs differ even without a stop', varies, ranks)
    if comparison.beyond_kernels:
        print(f'  Kernels do not explain it all: {comparison.beyond_kernels}.')

    same = ('samples, batches, learning rates, losses and weights were the same, to the bit, in '
            f'all {len(straight)} iterations' + (f' on {ranks} ranks' if ranks > 1 else ''))
    if comparison.after_stop:
        _show('The resumed run differs', comparison.after_stop, ranks)
    elif varies:
        print('\nThe stops added no difference in what the two straight runs agree on.')
    elif lost:
        print(f'\n{name} loses state, though {same}.')
    else:
        print(f'\n{name} resumes exactly: {same}.')
    if lost:
        print(f'The checkpoint does not hold {name_some(lost)}. {KEEP_STATE} If training never '
              "depends on one, name it in AutoResumeHook's `forget`, as 'Class.attribute'.")
    if only_noise and not runs.traces[2].overlaps:
        only_noise = False
        print('Lost state could hide behind this noise, because each stop came at the end of an '
              'epoch or before a validation. Try another --iters.')
    if only_noise:
        print(f'{name} resumes as exactly as its kernels allow: no state was seen to be lost.'
              + ('' if allow_noise else ' With --allow-noise, this exits with 0.'))
    _show_limits(runs)
    return 0 if only_noise and allow_noise else int(bool(varies or comparison.after_stop or lost))


def _show(heading: str, finding: Finding, ranks: int) -> None:
    rank = f' on rank {finding.rank}' if ranks > 1 else ''
    print(f'\n{heading}, first in iteration {finding.step + 1}{rank}.')
    print(f'Source: {finding.source}.')
    for line in finding.details:
        print(f'  {line}')


def _show_limits(runs: Runs) -> None:
    print(f'Stopped {"; ".join(runs.stops)}.')
    gaps = not_reached(runs.traces[0], runs.stops, runs.route)
    if gaps:
        print(f'Not tested: {"; ".join(gaps)}.')
    if runs.tour_failure is not None:
        print(f'Note: with a short validation and short epochs, training failed: '
              f'{runs.tour_failure}')
    if not runs.outcome['had_hook']:
        print('Note: the config has no AutoResumeHook, so these runs added it.')
    if not runs.outcome['exact']:
        print('Note: AutoResumeHook has exact=False, so samples and steps are not seeded.')
    for reason in runs.inexact:
        print(f'The run itself warned: Not bit-exact: {reason}.')

"""What holds a run back, and what to try. Advice has config keys between backticks."""
from __future__ import annotations

import math
from typing import NamedTuple

from ...base import units
from .. import parts, phases, stragglers, wait_table
from ..records import REST
from .history import History

# The share of a step, or of the wall time, from which each is worth a change.
_OVERHEAD_SHARE = 0.2
_WALL_SHARE = 0.15
_LEAST_WALL_SECONDS = 60
# Transforms that explain less of the loading than this are not its cause.
_EXPLAINED_SHARE = 1 / 3
# A healthy step waits a few times. Each wait drains the device's queue, so hundreds keep it idle.
_MANY_WAITS = 100

_KEYS = {
    'mmengine': {
        'workers': 'train_dataloader.num_workers',
        'persistent': 'train_dataloader.persistent_workers',
        'batch': 'train_dataloader.batch_size',
        'amp': "optim_wrapper.type='AmpOptimWrapper'",
        'accumulate': 'optim_wrapper.accumulative_counts',
        'log': 'default_hooks.logger.interval',
        'validate': 'train_cfg.val_interval',
        'save': 'default_hooks.checkpoint.interval',
    },
    'mmcv': {
        'workers': 'data.workers_per_gpu',
        'persistent': 'data.persistent_workers',
        'batch': 'data.samples_per_gpu',
        'amp': "fp16=dict(loss_scale='dynamic')",
        'accumulate': 'optimizer_config.cumulative_iters',
        'log': 'log_config.interval',
        'validate': 'evaluation.interval',
        'save': 'checkpoint_config.interval',
    },
}
_STEP_ADVICE = {
    'to_device': 'Add `PrefetchHook`, which copies the next batch while this one trains, and move '
                 'work from the data preprocessor into the pipeline.',
    'loss': 'Reading and averaging the losses makes the host and the ranks wait; return fewer.',
    'sync': 'Either exchanging gradients is slow, or ranks take turns at being slow, as with '
            'samples of uneven size. Both shrink if you raise `{batch}` or `{accumulate}`.',
    'optimizer': 'Raise `{batch}`, or give the optimizer `foreach=True` or `fused=True`.',
    'hooks': 'Raise `{log}`, and the intervals of the hooks in `custom_hooks`.',
}
_WALL_ADVICE = {
    'validation': 'Raise `{validate}`.',
    'saving': 'Raise `{save}`; the saves of `AutoResumeHook` run in the background.',
    'between_epochs': 'Hooks that run after each epoch are slow; make epochs longer.',
    'repeated': 'Launches died well after their last save; lower `save_every` of `AutoResumeHook`.',
}
_STARTUP_ADVICE = {
    'imports': 'Python reads thousands of small files, which is slow on a network file system. Put '
               'the environment on a local disk or into a container image, and let Python write '
               'its `__pycache__` folders.',
    'dataset': 'Each rank reads and parses the annotation files. Put them on a faster disk, or '
               'store them in a form that needs no conversion.',
    'first_batch': "The loader's workers start, and may compile code with numba. Keep the "
                   '`numba_cache` of `AutoResumeHook` on, and start workers with fork, not spawn.',
    'starting': 'Ask for a longer time limit, so that the job starts less often.',
}


class Finding(NamedTuple):
    culprit: str  # a key of phases.STEP or phases.WALL, 'rank N', 'memory' or 'waits'
    headline: str
    advice: str


def findings(history: History) -> list[Finding]:
    """The verdict comes first. A run that was not timed may have none."""
    if not history.launch:
        return _on_waits(history)
    keys = _KEYS[history.launch['stack']]
    shares = {phase: seconds / history.step_seconds for phase, seconds in history.means.items()}
    found = []
    straggler = stragglers.find(history.rank_means, history.launch['steps'])
    if straggler:
        found.append(_on_straggler(history, straggler))
        shares = {phase: share for phase, share in shares.items()
                  if phase not in (straggler.phase, 'sync', 'loss')}
    for phase in sorted(shares, key=shares.__getitem__, reverse=True):
        if phase == 'data' and shares[phase] >= phases.DATA_SHARE:
            found.append(Finding(phase, f'{shares[phase]:.0%} of each step waits for data.',
                                 _on_data(history, keys)))
        elif phase in _STEP_ADVICE and shares[phase] >= _OVERHEAD_SHARE:
            found.append(Finding(phase, _share_of_step(phase, shares[phase]),
                                 _STEP_ADVICE[phase].format(**keys)))
    if not found:
        found.append(_on_model(history, shares, keys))
    found += _on_waits(history)
    found += [Finding('memory', each['headline'], each['advice']) for each in history.memory_growth]
    # `profile` asks about the steps, and its own short launch is nearly all start-up.
    return found if history.since_request else found + _on_wall(history.wall, keys)


def _on_wall(wall: dict[str, float], keys: dict[str, str]) -> list[Finding]:
    running = sum(wall.values()) - wall.get('stopped', 0)

    def is_costly(seconds: float) -> bool:
        return seconds >= max(_WALL_SHARE * running, _LEAST_WALL_SECONDS)

    found = [Finding(kind, f'{wall[kind] / running:.0%} of the running time: {phases.WALL[kind]}.',
                     advice.format(**keys))
             for kind, advice in _WALL_ADVICE.items() if is_costly(wall.get(kind, 0))]
    startup = {kind: wall.get(kind, 0) for kind in _STARTUP_ADVICE}
    if is_costly(sum(startup.values())):
        kind = max(startup, key=startup.__getitem__)
        largest = '' if kind == 'starting' else (
            f'The largest part is {phases.WALL[kind].partition(": ")[2]}. ')
        found.append(Finding(kind, f'{sum(startup.values()) / running:.0%} of the running time: '
                             'starting up.', largest + _STARTUP_ADVICE[kind]))
    return found


def _on_waits(history: History) -> list[Finding]:
    waits = history.waits
    if waits.get('total', 0) < _MANY_WAITS:
        return []
    worst = waits['lines'][0]
    return [Finding(
        'waits', f'{"Each" if waits["measured"] else "On a GPU, each"} step waits for the device '
                 f'{wait_table.total(waits)} times{history.profile_note}.',
        f'The worst line is `{wait_table.place(worst)}`, with {worst["count"]:,} of them, in '
        f'{wait_table.calls(worst)}. Work on whole tensors there, or move them to the CPU once, '
        'before the loop.')]


def _share_of_step(phase: str, share: float) -> str:
    return f'{share:.0%} of each step goes to {phases.STEP[phase]}.'


def _on_straggler(history: History, straggler: stragglers.Straggler) -> Finding:
    host = history.ranks[straggler.rank]['host']
    causes = ('its storage, its share of the CPUs, and whether it is dealt larger samples'
              if straggler.phase in ('data', 'to_device') else
              'hooks that run on that rank alone' if straggler.phase == 'hooks' else
              'a throttled or shared device, and whether it is dealt larger samples')
    return Finding(f'rank {straggler.rank}', f'{straggler}.', f'It runs on {host}. Check {causes}.')


def _on_data(history: History, keys: dict[str, str]) -> str:
    launch, wait = history.launch, history.means['data']
    workers = launch['num_workers']
    at_starts = launch['epoch_start_wait'] > launch['phases']['data'] / 2
    if at_starts and not launch.get('by_epoch', True):
        return ('Most of it is at the start of each pass over the data, where the stock loop '
                'sleeps and workers start again. Use an infinite sampler, or `RepeatDataset`.')
    if at_starts and workers:
        return ('Most of it is at the start of an epoch. ' + (
            'Make epochs longer with `RepeatDataset`.' if launch['persistent_workers']
            else f'Set `{keys["persistent"]}=True`.'))
    # A loader that is waited for works all the time; one without workers only while waited for.
    loading = history.step_seconds * workers if workers else wait
    wanted = max(math.ceil(loading / max(history.step_seconds - wait, 1e-6)), workers + 1)
    hosts = [each['host'] for each in history.ranks.values()]
    most = max(launch['cpus'] // hosts.count(launch['host']), 1)
    advice = (f'Raise `{keys["workers"]}` from {workers} to {min(wanted, most)}'
              + (f'; {wanted} would keep up, but a rank has only {most} CPUs.' if wanted > most
                 else '.') if workers < most else
              f'`{keys["workers"]}` is {workers}, with {most} CPUs for a rank. Ask for more CPUs '
              f'and raise it to {wanted}, or make samples cheaper to load.')
    busy = history.step_seconds * min(workers, most) if workers else wait
    return f'{advice} {_on_transforms(history, busy * launch["steps"] / launch["samples"])}'


def _on_transforms(history: History, loading: float) -> str:
    """`loading` is the least that a sample has cost in training."""
    if not history.transforms:
        return '`mm-trainhooks profile` finds the slowest transform.'
    profiled = sum(seconds for _, seconds in history.transforms)
    slow_samples = history.profile.get('slow_samples', {})
    name = max(slow_samples, key=lambda name: slow_samples[name]['seconds'], default='')
    slow = slow_samples.get(name)
    if slow and slow['seconds'] / slow['of'] >= _EXPLAINED_SHARE * max(profiled, loading / 2):
        return (f'Rare samples are slow in {"the dataset itself" if name == REST else name}: '
                f'{slow["count"]} of {slow["of"]} took '
                f'{units.interval(slow["seconds"] / slow["count"])} there{history.profile_note}, '
                f'against the usual {units.interval(slow["usual"])}.')
    if profiled < _EXPLAINED_SHARE * loading:
        return (f'A typical sample loads in {units.interval(profiled)}{history.profile_note}, '
                f'against {units.interval(loading)} in training. Look for rare slow samples, or '
                'for batches that are slow to collate and pass on.')
    name, seconds = history.transforms[0]
    cost = (f'{units.interval(seconds)} a sample, {seconds / profiled:.0%} of the loading'
            f'{history.profile_note}')
    if name == REST:
        return f'The dataset itself, outside its transforms, takes {cost}.'
    return f'The slowest transform is {name}: {cost}.'


def _on_parts(history: History) -> str:
    if not history.parts:
        return ''
    row = parts.dominant(history.parts)
    if row is history.parts[0]:
        return "Most of its time goes to the model's own code, outside its modules. "
    longer = max(('forward', 'backward'), key=row.__getitem__)
    return (f'Its slowest part is {parts.title(row, "name")}: '
            f'{parts.seconds(row) / parts.seconds(history.parts[0]):.0%} of its time, '
            f'{"mostly" if row[longer] > 0.75 * parts.seconds(row) else "more of it"} in {longer}'
            f'{history.profile_note}. ')


def _on_model(history: History, shares: dict[str, float], keys: dict[str, str]) -> Finding:
    phase = max(('forward', 'backward', 'step'), key=lambda phase: shares.get(phase, 0))
    amp = '' if history.launch.get('mixed_precision') else f'`{keys["amp"]}` or '
    advice = (f'The loader keeps up, so the model sets the pace. {_on_parts(history)}'
              f'On a GPU, try {amp}a larger `{keys["batch"]}`. ')
    if history.operators:
        name, seconds = history.operators[0]
        advice += (f'The slowest operator is {name}: {units.interval(seconds)} a profiled step'
                   f'{history.profile_note}.')
    else:
        advice += '`mm-trainhooks profile` finds the slowest parts and operators.'
    return Finding(phase, _share_of_step(phase, shares.get(phase, 0)), advice)

"""The wait for the first batch of a launch and of an epoch, in real PointPillars with numba on.

mmdet3d's own tools/train.py trains the tests' shrunk config on 8 synthetic frames, with one worker
that does not persist. Stock trains two epochs; it compiles in any launch, resumed or not. Ours is
stopped in its first epoch, and relaunched for the rest of three. Each figure is one measurement.
CPU is the trainer's and the worker's time in that wait, so it leaves out MMCV's sleep of 2 s.
"""
import json
import tempfile
from pathlib import Path

from . import _stacks
from ._report import goal, table

# The environment, its data and config, its sleep before an epoch, its flags, its key for epochs.
STACKS = [('det3d', 'modern', 'pointpillars.py', 0,
           ['--cfg-options', 'train_dataloader.num_workers=1',
            'train_dataloader.persistent_workers=False'], 'train_cfg.max_epochs'),
          ('legacy', 'legacy', 'pointpillars_mmcv1.py', 2,
           ['--no-validate', '--cfg-options', 'data.workers_per_gpu=1',
            'data.persistent_workers=False'], 'runner.max_epochs')]


def _steps(work_dir):
    return list(map(json.loads, (work_dir / 'steps.jsonl').read_text().splitlines()))


def _measure(folder, name, flavour, base, flags, epochs_key):
    def launch(who, hooks, epochs, **env):
        hooks = [dict(type=hook) for hook in ('NoteSteps', 'SignalOnCue', *hooks)]
        config = folder / f'{who}.py'
        config.write_text(f'_base_ = {str(_stacks.PROJECT / base)!r}\ncustom_hooks = {hooks!r}\n')
        return dict(env=env, arguments=[str(config), '--work-dir', str(folder / who), *flags,
                                        f'{epochs_key}={epochs}'])

    ours = ['mm_trainhooks.AutoResumeHook']
    _stacks.run(name, folder, _stacks.PROJECT / 'make_kitti.py', f'data/{flavour}', '--stack',
                flavour, '--frames', 8)
    _stacks.run(name, folder, _stacks.PROJECT / 'launches.py', json.dumps([
        launch('stock', [], 2), launch('ours', ours, 3, STOP_AT='2'), launch('ours', ours, 3)]),
        NUMBA_DISABLE_JIT='0')
    stock, ours = _steps(folder / 'stock'), _steps(folder / 'ours')
    return (stock[0], ours[2], next(step for step in stock if step['epoch'] == 1),
            next(step for step in ours if step['epoch'] == 2))


def main():
    waits = {}
    for name, flavour, base, _, flags, epochs_key in STACKS:
        with tempfile.TemporaryDirectory(prefix='mm_trainhooks-benchmark-') as folder:
            waits[name] = _measure(Path(folder), name, flavour, base, flags, epochs_key)
    table(['', 'MMEngine', 'MMCV 1.x'], (
        [title, *(f'{step["wait"]:.2f} s (CPU {step["cpu"]:.2f} s)' for step in steps)]
        for title, *steps in zip(
            ['`before_run` to the first step: stock', 'Ours, at a relaunch',
             'Between epochs: stock', 'Ours'], *waits.values())))
    for name, _, _, sleep, _, _ in STACKS:
        goal(f'{name}: seconds at a relaunch', waits[name][1]['wait'] - sleep, at_most=1)
        goal(f'{name}: seconds between epochs', waits[name][3]['wait'] - sleep, at_most=1)


if __name__ == '__main__':
    main()

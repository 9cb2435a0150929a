"""RecoveryHook on the digits example: a divergence that it mends, and runs that it leaves alone.

The divergence is three steps at 10,000 times the learning rate, in the example as it is. The
healthy runs have a narrower net, batches of 8 and no augmentation, which makes them quick and their
loss noisier. The long one has five cycles of its rate, and then five restarts.
"""
import contextlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from mmengine.runner import Runner

from mm_trainhooks.base.contents import digest
from mm_trainhooks.recovery import ledger
from mm_trainhooks.stacks.engine.digits import DigitsNet

from . import _training  # noqa: F401 - one thread, and a quick start
from ._report import goal, table

CONFIG = Path(__file__).parents[1] / 'configs/digits.py'
LONG, SHORT = 50_000, 1_000


class Jolt(Hook):
    def before_train_iter(self, runner, **_):
        self._group = runner.optim_wrapper.optimizer.param_groups[0]
        self._rate = self._group['lr']
        if 150 <= runner.iter < 153:
            self._group['lr'] *= 1e4

    def after_train_iter(self, runner, **_):
        self._group['lr'] = self._rate


@MODELS.register_module()
class ShiftedDigitsNet(DigitsNet):
    def __init__(self, width, shift=0, late_from=None):
        super().__init__(width)
        self.shift, self.late_from = shift, late_from

    def forward(self, *args, mode='tensor', **kwargs):
        result = super().forward(*args, mode=mode, **kwargs)
        if mode == 'loss':
            result['loss_cls'] = result['loss_cls'] + self.shift
            if self.late_from and self.backbone[0][1].num_batches_tracked > self.late_from:
                result['loss_late'] = 5 + self.head[2].weight.abs().mean()
        return result


def small(steps, **more):
    return {'model.type': 'ShiftedDigitsNet', 'model.width': 4, 'train_dataloader.batch_size': 8,
            'train_dataloader.dataset.pipeline': [dict(type='Resize', scale=(16, 16)),
                                                  dict(type='PackDigit')],
            'train_dataloader.sampler': dict(type='InfiniteSampler'),
            'train_cfg': dict(_delete_=True, by_epoch=False, max_iters=steps, val_interval=steps),
            'log_processor': dict(by_epoch=False), **more}


def cycles_and_restarts():
    leg = LONG // 20
    return [*(dict(type='CosineAnnealingLR', by_epoch=False, begin=number * leg,
                   end=(number + 1) * leg, eta_min=1e-5 if number % 2 == 0 else 0.02)
              for number in range(10)),
            dict(type='CosineRestartLR', by_epoch=False, begin=LONG // 2, periods=[2 * leg] * 5,
                 restart_weights=[4] * 5, eta_min=1e-6)]


HEALTHY = {
    'A cyclic rate, then restarts': small(LONG, param_scheduler=cycles_and_restarts()),
    'A loss that turns negative': small(SHORT, **{'model.shift': -0.5}),
    'A loss near zero': small(SHORT, **{'train_dataloader.dataset.indices': 24}),
    'A term that switches on late': small(SHORT, **{'model.late_from': 600}),
}


def launch(work_dir, hook, changes, jolt):
    """The accuracy, the weights and the last loss; None if it asks for another launch."""
    cfg = Config.fromfile(CONFIG)
    cfg.merge_from_dict({
        'work_dir': work_dir, 'custom_hooks': [dict(type=f'mm_trainhooks.{hook}')],
        'train_dataloader.num_workers': 0, 'train_dataloader.persistent_workers': False,
        'default_hooks.checkpoint': None, 'log_level': 'ERROR', **changes})
    runner = Runner.from_cfg(cfg)
    if jolt:
        runner.register_hook(Jolt())
    with contextlib.suppress(SystemExit):
        runner.train()
        scalars = runner.message_hub.log_scalars
        return (scalars['val/digits/accuracy'].current(), digest(runner.model.state_dict()),
                scalars['train/loss'].mean(50))
    return None


def train(hook, changes, jolt=False):
    with tempfile.TemporaryDirectory() as folder:
        result = None
        while result is None:
            result = launch(folder, hook, changes, jolt)
        return (*result, ledger.read(Path(folder)))


def main():
    torch.set_num_threads(1)
    hooks = ('AutoResumeHook', 'RecoveryHook')
    with ProcessPoolExecutor(min(2, os.cpu_count())) as pool:
        clean, ruined, mended = pool.map(train, (hooks[0], *hooks), [{}] * 3, (False, True, True))
        table(['Run', 'Accuracy', 'Incidents'],
              [(name, f'{accuracy:.2f}%', '; '.join(map(str, incidents)) or 'none')
               for name, (accuracy, _, _, incidents) in (
                   ('Clean', clean), ('Diverged', ruined), ('With RecoveryHook', mended))])
        goal('Points of accuracy lost', clean[0] - mended[0], at_most=1)
        rows = []
        for name, changes in reversed(HEALTHY.items()):
            without, (_, weights, loss, incidents) = pool.map(train, hooks, [changes] * 2)
            assert not incidents, f'{name}: {incidents}'
            assert weights == without[1], f'{name}: the weights differ'
            rows.append((name, f'{changes["train_cfg"]["max_iters"]:,}', f'{loss:.3g}', 0, 'equal'))
            print(f'{name}: no incident, equal weights', flush=True)
    table(['Healthy run', 'Steps', 'Last loss', 'Incidents', 'Weights'], rows)


if __name__ == '__main__':
    main()

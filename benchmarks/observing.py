"""What observed state adds to a step and to a save.

The model has the modules of a RetinaNet on ResNet-50: mmcv's ConvModule for each convolution, so
with as many plain attributes. Runs with `carry=True` and `carry=False` train in one process, in
turns of a few steps. A step computes next to nothing, so that any cost would show. Of a save, it
times collecting the checkpoint, which is the part that `carry` changes. Times are CPU times.
"""
import tempfile
import time

import torch
from mmcv.cnn import ConvModule
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper
from torch import nn
from torch.utils.data import DataLoader

import mm_trainhooks
from mm_trainhooks.resume.resumer import Resumer

from . import _training  # noqa: F401 - one thread, and a quick start
from ._report import goal, ratio, summary, table

STEPS_A_TURN, TURNS = 10, 20


def _convolution(inputs, outputs, size):
    return ConvModule(inputs, outputs, size, norm_cfg=dict(type='BN'))


class Detector(BaseModel):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(_convolution(3, 64, 7), *(
            nn.Sequential(_convolution(4 * width, width, 1), _convolution(width, width, 3),
                          _convolution(width, 4 * width, 1))
            for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)) for _ in range(blocks)))
        self.neck_and_head = nn.Sequential(*(_convolution(256, 256, 3) for _ in range(22)))
        self.anchors = [torch.rand(9, 4) for _ in range(5)]
        self.used = nn.Linear(8, 1)
        self.memory = None

    def forward(self, x, mode):
        self.memory = x
        return {'loss': self.used(x).square().mean()}


def build(work_dir, carry):
    model = Detector()
    return mm_trainhooks.EpochRunnerWithCancel(
        model, work_dir, experiment_name=f'carry_{carry}', log_level='ERROR',
        train_dataloader=DataLoader([{'x': torch.ones(8)}] * 10**4),
        train_cfg=dict(by_epoch=True, max_epochs=1), default_hooks=dict(checkpoint=None),
        optim_wrapper=OptimWrapper(torch.optim.SGD(model.used.parameters(), 0.01)),
        custom_hooks=[mm_trainhooks.AutoResumeHook(carry=carry, save_every=None)])


def timed(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    with tempfile.TemporaryDirectory() as folder:
        runners = {carry: build(f'{folder}/{carry}', carry) for carry in (False, True)}
        steps = {carry: [] for carry in runners}
        for _ in range(TURNS):
            for carry, runner in runners.items():
                steps[carry] += [timed(runner.step) for _ in range(STEPS_A_TURN)]
        collectors = {carry: runner._last_run.find(Resumer).collector
                      for carry, runner in runners.items()}
        saves = {carry: [] for carry in runners}
        for _ in range(TURNS):
            for carry, collector in collectors.items():
                saves[carry].append(timed(collector.collect))
        added = [with_it - without for without, with_it in zip(*saves.values())]
        modules = len(list(runners[True].model.modules()))
        table([f'{modules} modules', 'A step', 'Collecting a checkpoint'],
              [[f'`carry={carry}`', summary(steps[carry]), summary(saves[carry])]
               for carry in runners])
        goal('A step with it, over one without', ratio(steps[True], steps[False]), at_most=1.02)
        goal('Added to a save, ms', 1e3 * ratio(added, [1]), at_most=30)
        for runner in runners.values():
            runner._last_run.close()


if __name__ == '__main__':
    main()

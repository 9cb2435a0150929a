"""What the resume check adds to a step of ResNet-18, inside its window and outside it.

A difference of 1% between two jobs is lost in a machine's noise. So one job trains, and the time
in the check's own methods is compared with the rest of the same step. That includes writing the
record. A save slows the next steps by itself, so the check follows only every second save. Times
are CPU times.
"""
import collections
import time

import torch

from mm_trainhooks.resume.check.checker import ResumeCheck

from . import _training
from ._report import goal, ratio, summary, table
from .step_overhead import ResNet18

BATCH_SIZE, SAVE_EVERY, SAVES = 8, 5, 8
STEP, CHECK = {}, collections.Counter()  # seconds, by iteration


class Stopwatch(_training.Hook):
    """For each step: the seconds of the step, and those of the check."""

    def __init__(self):
        for name in ('on_step_begin', 'on_step_outputs', 'on_step_end'):
            setattr(ResumeCheck, name, self._timed(getattr(ResumeCheck, name)))

    def _timed(self, method):
        def timed(check, run, step):
            began = time.thread_time()
            method(check, run, step)
            CHECK[step.position.iter] += time.thread_time() - began
        return timed

    def before_train_iter(self, runner, **_):
        STEP[runner.iter] = -time.thread_time()

    def after_train_iter(self, runner, **_):
        STEP[runner.iter] += time.thread_time()


def work(pipe, folder):
    data = torch.rand(4 * BATCH_SIZE, 3, 224, 224)
    runner, train = _training.build(
        folder, ResNet18(), _training.endless_loader(data, BATCH_SIZE),
        [dict(type='AutoResumeHook', save_every=SAVE_EVERY)], iters=SAVE_EVERY * (SAVES + 1))
    record = ResumeCheck.record_next_steps
    ResumeCheck.record_next_steps = lambda check: runner.iter % (2 * SAVE_EVERY) or record(check)
    runner.register_hook(Stopwatch(), 'LOWEST')
    train()
    pipe.send((STEP, CHECK))


def main():
    with _training.Forked(work) as job:
        steps, checks = job.receive()
    inside = [steps[number] for number in checks]
    control = [steps[number - SAVE_EVERY] for number in checks]
    others = [seconds for number, seconds in steps.items() if number % SAVE_EVERY >= 3]
    print(f'{_training.STACK}; batches of {BATCH_SIZE} images of 224 x 224\n')
    table(['', 'The step', 'The check'], [
        ['After a save, with the check', summary(inside), summary(list(checks.values()))],
        ['After a save, without it', summary(control), 'off'],
        ['Other steps', summary(others), 'not called']])
    goal('Added to a step in the window, %', 100 * ratio(list(checks.values()), inside), at_most=1)
    goal('Steps after a save in which the check runs', len(checks) / (SAVES // 2), at_most=3)


if __name__ == '__main__':
    main()

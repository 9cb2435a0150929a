"""Step time late in a run that logs 20 scalars an iteration.

The scalar history is filled as if 100 or 500,000 iterations had been trained, and then a small
network really trains. The contenders take turns of 50 steps, each with one log line. A run that
begins at 100 would leave that region, so each round of 4 turns is a new launch. The 32 samples of
a batch are loaded in the trainer, so AutoResumeHook's time includes seeding each of them.
"""
import io

import numpy as np
import torch

from . import _training
from ._report import goal, ratio, summary, table
from ._training import Mlp, build, endless_loader, take_turns

EARLY, LATE, SCALARS, ROUNDS = 100, 500_000, 20, 8
_BY_THE_STACK = ['lr'] * _training.ENGINE + ['time', 'data_time', 'loss']
_LOSSES = [f'loss_{number}' for number in range(SCALARS - len(_BY_THE_STACK))]


class Chatty(Mlp):
    def forward(self, batch):
        return dict.fromkeys(_LOSSES, super().forward(batch)['loss_fit'])


def _age(runner, iterations):
    for name in _BY_THE_STACK + _LOSSES:
        values = np.random.rand(iterations)
        if _training.ENGINE:
            runner.message_hub.update_scalar(f'train/{name}', 0.0)
            runner.message_hub.log_scalars[f'train/{name}'] = _training.stack.HistoryBuffer(
                values, np.ones(iterations, int))
        else:
            runner.log_buffer.val_history[name] = values.tolist()
            runner.log_buffer.n_history[name] = [1] * iterations


class Ageing(_training.Hook):
    def __init__(self, iterations):
        self.iterations = iterations

    def before_train_iter(self, runner, **_):
        if not runner.iter:
            _age(runner, self.iterations)


def _contender(hooks, iterations):
    return lambda work_dir: build(work_dir, Chatty(128), endless_loader(torch.randn(4096, 16), 32),
                                  [*hooks, Ageing(iterations)], iters=10**6)


def _checkpoint_bytes(hooks):
    def work(pipe, work_dir):
        class Measure(_training.Hook):
            def after_train_iter(self, runner, **_):
                file = io.BytesIO()
                torch.save(runner.message_hub.state_dict(), file)
                pipe.send(file.tell())
                raise SystemExit

        _contender([*hooks, Measure()], LATE)(work_dir)[1]()

    with _training.Forked(work) as job:
        return job.receive()


def main():
    import mm_trainhooks  # noqa: F401 - once, for all forks

    hooks = {'stock': [], 'AutoResumeHook': ['AutoResumeHook']}
    keys = [(name, iterations) for name in hooks for iterations in (EARLY, LATE)]
    times = {key: [] for key in keys}
    for number in range(ROUNDS):
        # Stock is so slow late in a run that one round of it says enough.
        contenders = {key: _contender(hooks[key[0]], key[1]) for key in keys
                      if key != ('stock', LATE) or not number}
        for key, seconds in take_turns(contenders, steps=50, turns=4).items():
            times[key] += seconds
    print(f'{_training.STACK}\n')
    table(['Contender', 'Iteration', 'Step'],
          [(name, f'{at:,}', summary(seconds)) for (name, at), seconds in times.items()])
    if _training.ENGINE:
        table(['Contender', f'History in a stock checkpoint at {LATE:,}'],
              [(name, f'{_checkpoint_bytes(hooks[name]) / 1e6:.3g} MB') for name in hooks])
    goal(f'Ours at {LATE:,} over ours at {EARLY}',
         ratio(times['AutoResumeHook', LATE], times['AutoResumeHook', EARLY]), at_most=1.05)


if __name__ == '__main__':
    main()

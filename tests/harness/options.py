import os
from dataclasses import dataclass, field

from mm_trainhooks import stacks

STACK = os.environ.get('TEST_STACK') or ('engine' if stacks.has_engine() else 'legacy')


@dataclass
class Options:
    """By default: 3 epochs of 12 iterations, each followed by a validation of 3 batches."""

    hooks: list = field(default_factory=lambda: [dict(type='AutoResumeHook')])
    loop: str = 'epoch'  # or 'iter'
    epochs: int = 3  # the iteration loop runs for 12 times this many iterations
    samples: int = 48
    batch_size: int = 4
    ranks: int = 1
    workers: int = 0
    persistent: bool = False
    start_method: str = 'fork'
    sampler: object = None  # 'finite', 'grouping', a name in toy.py, or the stack's own config
    seed: object = 0
    diff_rank_seed: bool = False
    accumulate: int = 1
    clip: bool = False
    ema: bool = False
    validate: bool = True
    plateau: bool = False  # MMEngine only
    workflow: object = None  # MMCV 1.x only
    stock_checkpoints: object = 'epoch'  # 'epoch', a number of iterations, or None
    cancel_runner: bool = False
    resume: object = None  # True or a path, as --resume
    load_from: object = None
    lr: float = 0.05
    device: str = 'cpu'  # 'cuda', or the simulated 'gpu', 'gpu:1' or 'gpu:{rank}'
    net: str = 'harness.toy.Net'  # dotted names, so that a config can hold them
    dataset: str = 'harness.toy.Samples'
    config: dict = field(default_factory=dict)  # MMEngine: merged in. MMCV 1.x: trainer arguments

    # What happens during one launch. A key of `at` is the number of an iteration, from 1, whose
    # after_train_iter acts; ('val', iteration, batch); or ('after_train_epoch', iteration).
    # A value is 'SIGTERM', 'group SIGTERM', 'cancel', 'raise', or a function of the runner.
    at: dict = field(default_factory=dict)
    on_rank: object = None  # which rank acts; None for all
    env: dict = field(default_factory=dict)
    before: object = None  # called in the job's process, before anything is built
    drive: object = None  # called as drive(runner, train) in place of train()

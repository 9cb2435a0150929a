"""One rank of a job. For a real launch: python -m harness.main JOB_FOLDER OPTIONS_PICKLE."""
import importlib
import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from .options import STACK

stack = importlib.import_module(f'harness.{STACK}_job')


def run_rank(folder, options):
    rank = int(os.environ.get('RANK', 0))
    os.environ.update(options.env, TOY_TRACE=str(folder / f'trace_{rank}.jsonl'))
    torch.set_num_threads(1)
    if options.ranks > 1:
        os.environ.setdefault('LOCAL_RANK', str(rank))
        dist.init_process_group('gloo', os.environ.get('TOY_RENDEZVOUS', 'env://'), rank=rank,
                                world_size=options.ranks)
    options.device = options.device.format(rank=rank)
    if options.before:
        options.before()
    stack.train(options, folder / 'work')


if __name__ == '__main__':
    run_rank(Path(sys.argv[1]), pickle.loads(Path(sys.argv[2]).read_bytes()))

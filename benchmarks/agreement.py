"""What it costs each iteration that ranks agree on stopping, over gloo on loopback.

Ranks alternate between contenders in blocks of 200 iterations. An iteration is a 2 ms sleep, which
stands for waiting on a GPU, and then an all-reduce as DDP's, which leaves ranks in step. Timed is
the call itself, on the rank where it takes longest. Then, the bytes that each further rank adds to
a checkpoint of a model with ResNet-50's BatchNorm layers.
"""
import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from mm_trainhooks.base.ranks import Ranks
from mm_trainhooks.checkpoints import rank_state
from mm_trainhooks.stopping.agreement import Agreement

from ._report import goal, ratio, summary, table

RESNET_50_WIDTHS = [64] + [
    width for base, blocks in ((64, 3), (128, 4), (256, 6), (512, 3))
    for width in [base, base, 4 * base] * blocks + [4 * base]]


def rank_main(rank, size, folder):
    torch.set_num_threads(1)
    dist.init_process_group('gloo', f'file://{folder}/rendezvous', rank=rank, world_size=size)
    ranks = Ranks()
    agreement, word = Agreement(ranks), torch.zeros(1)
    contenders = {'ours': lambda: agreement.exchange(0),
                  'broadcast_object_list': lambda: dist.broadcast_object_list([False]),
                  'all_reduce': lambda: dist.all_reduce(word)}
    seconds = {name: [] for name in contenders}
    for _ in range(7):
        for name, agree in contenders.items():
            spent = 0
            for _ in range(200):
                time.sleep(0.002)
                dist.all_reduce(word)
                started = time.perf_counter()
                agree()
                spent += time.perf_counter() - started
            agreement.finish()
            slowest = torch.tensor(spent / 200)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            seconds[name].append(slowest.item())

    torch.manual_seed(rank)
    model = torch.nn.ModuleList(map(torch.nn.BatchNorm2d, RESNET_50_WIDTHS))
    for layer in model:
        layer(torch.randn(2, layer.num_features, 1, 1))
    stored = rank_state.gather(ranks, {}, lambda: rank_state.module_parts({'model': model}, None))
    if rank == 0:
        table([f'{size} ranks', 'Time an iteration'],
              [[name, summary(values)] for name, values in seconds.items()])
        goal('Ours over broadcast_object_list',
             ratio(seconds['ours'], seconds['broadcast_object_list']), at_most=0.5)
        print(f'Each further rank adds {stored[-1].numel() / 1e3:.0f} kB to a checkpoint.\n',
              flush=True)
    dist.barrier()


def main():
    os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
    for size in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            mp.start_processes(rank_main, (size, folder), size, start_method='fork')


if __name__ == '__main__':
    main()

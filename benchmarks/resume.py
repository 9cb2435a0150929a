"""From `before_run` to the first batch of a resumed iteration-based run, on MMEngine.

Batches of 4 from an InfiniteSampler over 50,000 samples that take 5 ms each, with 2 workers.
Each contender resumes from a checkpoint that it wrote itself, which holds as long a scalar
history as it would have kept; the iterations before that are not really trained. Each launch is
forked from a warm process, and the contenders alternate. Stock takes so long, nearly all of it
waiting for samples, that its three launches run at the same time, before the others. Every first
batch is checked against the sampler's order. Until `before_train` a contender reads and restores
its checkpoint, and ours also chooses and checks it; from there it skips, starts workers and loads.

torchdata's StatefulDataLoader runs in the same Runner, with a hook that saves its state and a loop
that leaves out stock's skipping. onedl-mmengine replaces mmengine, so it runs in the Python
$STACKS/onedl/bin/python (see tests/stacks/make-envs).
"""
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from . import _training
from ._report import goal, ratio, summary, table
from ._training import Forked, Hook, Mlp, build, endless_loader

NEAR, FAR, BATCH, SAMPLES, LAUNCHES = 3000, 1_000_000, 4, 50_000, 11
# Stock MMEngine cannot otherwise read its own checkpoints from torch 2.6.
os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'


class Samples:
    metainfo = {}

    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        return torch.full((16,), index / SAMPLES, dtype=torch.float32)


class LoaderState(Hook):
    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['loader'] = runner.train_dataloader.state_dict()

    def after_load_checkpoint(self, runner, checkpoint):
        runner.train_dataloader.load_state_dict(checkpoint['loader'])


def _torchdata(work_dir, seconds, **arguments):
    from mmengine.dataset import InfiniteSampler
    from mmengine.runner import IterBasedTrainLoop
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Loop(IterBasedTrainLoop):
        def run(self):
            self.runner.call_hook('before_train')
            self.runner.call_hook('before_train_epoch')
            for batch in self.dataloader:
                self.run_iter(batch)

    dataset = Samples(seconds)
    # The loop's constructor starts the loader that it is given, so it gets the real one later.
    runner, _ = build(work_dir, Mlp(16), endless_loader(dataset, BATCH), [LoaderState()],
                      train_cfg=dict(type=Loop, max_iters=2 * FAR), **arguments)
    runner.train_loop.dataloader = StatefulDataLoader(
        dataset, BATCH, sampler=InfiniteSampler(dataset, seed=0), num_workers=2)
    return runner


def _runner(kind, work_dir, seconds, **arguments):
    if kind == 'torchdata':
        return _torchdata(work_dir, seconds, **arguments)
    loader = endless_loader(Samples(seconds), BATCH, num_workers=2)
    return build(work_dir, Mlp(16), loader, ['AutoResumeHook'] * (kind == 'ours'), iters=2 * FAR,
                 **arguments)[0]


def _write_stock_checkpoint(kind, iteration, work_dir):
    from mmengine.logging import HistoryBuffer

    runner = _runner(kind, work_dir, 0)
    runner.train_loop._iter = iteration - 1  # as during that iteration, when stock hooks save
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    runner.optim_wrapper.update_params(runner.model.net(torch.ones(1, 16))['loss_fit'])
    for name in ('lr', 'data_time', 'time', 'loss', 'loss_fit'):
        runner.message_hub.update_scalar(f'train/{name}', 0.0)
        runner.message_hub.log_scalars[f'train/{name}'] = HistoryBuffer(
            np.random.rand(iteration), np.ones(iteration, int))
    if kind == 'torchdata':
        for _ in itertools.islice(runner.train_dataloader, iteration):
            pass
    path = work_dir / f'iter_{iteration}.pth'
    runner.save_checkpoint(str(work_dir), path.name, by_epoch=False)
    return path


def prepare(kind, iteration, folder):
    """Leave a work dir in `folder` that stands at `iteration`."""
    class Suspend(Hook):
        def before_train_iter(self, runner, **_):
            os.kill(os.getpid(), signal.SIGTERM)

    def work(pipe, scratch):
        if kind != 'ours':
            _write_stock_checkpoint(kind, iteration, folder)
        else:
            path = _write_stock_checkpoint('stock', iteration - 1, scratch)
            runner = _runner(kind, folder, 0, resume=True, load_from=str(path))
            runner.register_hook(Suspend())
            with contextlib.suppress(SystemExit):
                runner.train()
        pipe.send(None)

    with Forked(work) as job:
        job.receive()


def start(kind, iteration, folder):
    def work(pipe, work_dir):
        shutil.copytree(folder, work_dir, symlinks=True)
        runner = _runner(kind, work_dir, 0.005, **({} if kind == 'ours' else dict(
            resume=True, load_from=str(work_dir / f'iter_{iteration}.pth'))))
        call_hook, began = runner.call_hook, []

        def timing(stage, **arguments):
            if stage in ('before_run', 'before_train'):
                began.append(time.perf_counter())
            elif stage == 'before_train_iter':
                now = time.perf_counter()
                seconds = [now - began[0], began[1] - began[0], now - began[1]]
                indices = (arguments['data_batch'][:, 0] * SAMPLES).round().int().tolist()
                pipe.send((seconds, runner.iter, indices))
                sys.exit()
            call_hook(stage, **arguments)

        runner.call_hook = timing
        runner.train()

    return Forked(work)


def launch(kind, iteration, folder):
    with start(kind, iteration, folder) as job:
        return job.receive()


def serve(folder):
    """In the fork's Python: one launch for each line of input."""
    prepare('stock', NEAR, folder)
    print(json.dumps(_training.stack.__version__), flush=True)
    for _ in sys.stdin:
        print(json.dumps(launch('stock', NEAR, folder)), flush=True)


def _onedl(folder, cleanup):
    stacks = Path(os.environ.get('STACKS') or '~/.cache/mm_trainhooks/stacks').expanduser()
    python = stacks / 'onedl/bin/python'
    if not python.exists():
        print(f'onedl-mmengine is left out: there is no {python}. Set STACKS.')
        return {}
    server = cleanup.enter_context(subprocess.Popen(
        [python, '-m', __spec__.name, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        text=True, cwd=Path(__file__).parents[1]))

    def ask():
        print(file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    return {(f'onedl-mmengine {json.loads(server.stdout.readline())}', NEAR): ask}


@functools.lru_cache
def _true_batch(iteration):
    from mmengine.dataset import InfiniteSampler

    return list(itertools.islice(InfiniteSampler(Samples(0), seed=0),
                                 BATCH * iteration, BATCH * (iteration + 1)))


def _seconds(answer, iteration):
    seconds, *place = answer
    assert place == [iteration, _true_batch(iteration)], f'resumed at the wrong place: {place}'
    return seconds


def main():
    if not _training.ENGINE:
        print("This needs MMEngine: MMCV 1.x's own resume starts the data again.")
        return
    import mm_trainhooks  # noqa: F401 - once, for all forks

    with contextlib.ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))

        def contender(kind, iteration):
            folder = root / f'{kind}_{iteration}'
            prepare(kind, iteration, folder)
            return lambda: launch(kind, iteration, folder)

        peers = _onedl(root / 'onedl', cleanup)
        if importlib.util.find_spec('torchdata'):
            import torchdata.stateful_dataloader
            peers[f'torchdata {torchdata.__version__}', NEAR] = contender('torchdata', NEAR)
        else:
            print('torchdata is left out: pip install torchdata.')
        contenders = {**peers, **{('AutoResumeHook', iteration): contender('ours', iteration)
                                  for iteration in (NEAR, FAR)}}
        prepare('stock', NEAR, root / 'stock')
        with contextlib.ExitStack() as together:
            jobs = [together.enter_context(start('stock', NEAR, root / 'stock')) for _ in range(3)]
            times = {('stock', NEAR): [_seconds(job.receive(), NEAR) for job in jobs]}
        for _ in range(LAUNCHES):
            for key, resume in contenders.items():
                times.setdefault(key, []).append(_seconds(resume(), key[1]))
    print(f'{_training.STACK}\n')
    table(['Contender', 'Resumed at', 'To the first batch', 'Of that, until `before_train`',
           'And from there'],
          [(name, f'{at:,}', *map(summary, zip(*parts))) for (name, at), parts in times.items()])
    times = {key: [seconds[0] for seconds in parts] for key, parts in times.items()}
    ours = times['AutoResumeHook', NEAR]
    goal('Stock over ours', ratio(times['stock', NEAR], ours), at_least=100)
    if peers:
        best = min(peers, key=lambda key: statistics.median(times[key]))
        goal(f'Ours over the best peer, {best[0]}', ratio(ours, times[best]), at_most=1.2)
    goal(f'Ours at {FAR:,} over ours at {NEAR:,}', ratio(times['AutoResumeHook', FAR], ours),
         at_most=3)


if __name__ == '__main__':
    serve(Path(sys.argv[1])) if sys.argv[1:] else main()

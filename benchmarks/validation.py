"""For how long a validation's metric stalls training, and what the trainer's memory peaks at.

The tests' toy job runs on both stacks, with and without SafeValidationHook, and with `save_best`.
Its first validation has 6,019 samples of 300 boxes, as nuScenes' has, and a metric that sleeps for
8 s. That metric needs no memory, which is the worst case for the ratio. The stall is the time from
the gathering of the predictions to the next step, plus the longest delay of any later step, since
the scores arrive in one of those.
"""
import importlib
import json
import resource
import statistics
import sys
import tempfile
import time

from . import _stacks
from ._report import goal, table

SAMPLES, BOXES, METRIC_SECONDS = 6019, 300, 8
_STEP_SECONDS = 0.1
_HOOKS = {'stock': [], 'ours': [dict(type='SafeValidationHook')]}


def _drive(runner, train):
    import torch

    from harness import STACK, main, toy

    share, moments = -(-SAMPLES // toy.rank_and_size()[1]), []

    def predict(net, x, y):
        # Each of the ten samples of a rank stands for many.
        count = share * len(y) // 10 if 0 < runner.iter <= 12 else 0
        boxes = [dict(boxes=torch.randn(BOXES, 9), scores=torch.rand(BOXES),
                      labels=torch.zeros(BOXES, dtype=torch.int64)) for _ in range(count)]
        return [boxes[place::len(y)] for place in range(len(y))]

    def score(owner, results, logger=None):
        time.sleep(METRIC_SECONDS if any(results) else 0)
        return {'accuracy': 0.5}

    def noting_its_end(gather):
        def call(*args, **kwargs):
            results = gather(*args, **kwargs)
            moments.extend([time.monotonic()] * (not moments))
            return results
        return call

    def step(net, x, y, forward=toy.Net.forward):
        if runner.iter >= 12:
            moments.append(time.monotonic())
            time.sleep(_STEP_SECONDS)
        return forward(net, x, y)

    toy.Net.score, toy.Net.forward = predict, step
    if STACK == 'engine':
        main.stack.ToyMetric.compute_metrics = score
        del main.stack.Recorder.after_val_epoch
        for name in ('mmengine.evaluator.metric', 'mm_trainhooks.stacks.engine.validation'):
            module = importlib.import_module(name)
            module.collect_results = noting_its_end(module.collect_results)
        runner.train_loop.dynamic_milestones = [0, 14]
        runner.train_loop.dynamic_intervals = [12, 1000]
    else:
        main.stack.Validation.evaluate = score
        hook = next(hook for hook in runner.hooks if hasattr(hook, 'test_fn'))
        hook._should_evaluate = lambda runner: runner.iter == 11
        hook.test_fn = noting_its_end(hook.test_fn)
    train()
    first, *later = (after - before for before, after in zip(moments, moments[1:]))
    toy.record('measured', first=first, later=max(later) - statistics.median(later),
               peak=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def _measure():
    sys.path.insert(0, str(_stacks.ROOT / 'tests'))
    from harness import Job

    found = []
    for ranks in (1, 2):
        for name, hooks in _HOOKS.items():
            with tempfile.TemporaryDirectory() as folder:
                job = Job(folder, hooks=hooks, ranks=ranks, loop='iter', epochs=10, drive=_drive,
                          stock_checkpoints=1000)
                job.launch()
                found.append({'ranks': ranks, 'name': name, **job.events('measured')[0]})
    print(json.dumps(found))


def main():
    rows, stalls, ratios = [], [], []
    for stack, environment in (('MMEngine', 'det3d'), ('MMCV 1.x', 'legacy')):
        found = json.loads(_stacks.run(
            environment, _stacks.ROOT, '-m', 'benchmarks.validation', 'measure').splitlines()[-1])
        for stock, ours in zip(found[::2], found[1::2]):
            stalls.append(ours['first'] + ours['later'])
            ratios.append(ours['peak'] / stock['peak'])
            rows.append([stack, ours['ranks'], f'{stock["first"] + stock["later"]:.2f} s',
                         f'{stalls[-1]:.2f} s', f'{stock["peak"]:.0f} MiB',
                         f'{ours["peak"]:.0f} MiB', f'{ratios[-1]:.2f}'])
    table(['Stack', 'Ranks', 'Stall, stock', 'Stall, ours', 'Peak, stock', 'Peak, ours', 'Ratio'],
          rows)
    goal('Longest stall in seconds', max(stalls), at_most=1)
    goal("Largest peak of rank 0's memory, over stock's", max(ratios), at_most=1.2)


if __name__ == '__main__':
    _measure() if sys.argv[1:] else main()

"""The toy job on MMCV 1.x, put together in the order of mmdet's `train_detector`."""
import copy
import functools
import logging
import random
import sys
import time
import types

import mmcv.runner.epoch_based_runner
import mmcv.runner.iter_based_runner
import numpy as np
import torch
import torch.distributed as dist
from mmcv import Config
from mmcv.parallel import DataContainer, MMDataParallel, MMDistributedDataParallel, collate
from mmcv.runner import DistEvalHook, DistSamplerSeedHook, EvalHook, Hook, build_runner
from torch.utils.data import DataLoader

import mm_trainhooks.legacy as ours
from mm_trainhooks.base.patching import callers
from mm_trainhooks.base.ranks import rank_and_size

from . import toy

try:
    from mmdet.datasets import samplers as mmdet_samplers
except ImportError:
    mmdet_samplers = None

for module in (mmcv.runner.epoch_based_runner, mmcv.runner.iter_based_runner):
    # The stock runners sleep for 2 s in every epoch.
    module.time = types.SimpleNamespace(sleep=lambda seconds: None, time=time.time)


def _batch_of(runner):
    """mmcv 1.4.0 keeps it in a local. We add no `data_batch`: the package must do without."""
    for frame in callers() if mmcv.__version__ == '1.4.0' else ():
        if frame.f_code.co_name == 'train' and 'data_batch' in frame.f_locals:
            return frame.f_locals['data_batch']
    return runner.data_batch


def _collate(samples, batch_size):
    samples = [{**sample, 'x': DataContainer(sample['x'], stack=True, pad_dims=None)}
               for sample in samples]
    return collate(samples, batch_size)


class ToyModel(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = toy.resolve(net)()

    def forward(self, x, y, return_loss=True, **_):
        # DDP on the CPU doesn't scatter, and MMDataParallel there adds a dimension.
        x = (x.data[0] if isinstance(x, DataContainer) else x).reshape(-1, 8)
        device = next(self.parameters()).device
        if device.type == 'gpu':  # nothing scatters to the simulated one
            x, y = x.to(device), y.to(device)
        return self.net(x, y.reshape(-1)) if return_loss else self.net.score(x, y.reshape(-1))

    def _parse_losses(self, losses):
        means = {name: sum(part.mean() for part in (value if isinstance(value, list) else [value]))
                 for name, value in losses.items()}
        means['loss'] = sum(value for name, value in means.items() if 'loss' in name)
        return means['loss'], {name: value.item() for name, value in means.items()}

    def train_step(self, data, optimizer=None):
        loss, log_vars = self._parse_losses(self(**data))
        return {'loss': loss, 'log_vars': log_vars, 'num_samples': data['y'].numel()}

    val_step = train_step


class Validation(toy.Samples):
    def evaluate(self, results, logger=None):
        score = sum(results) / len(results)
        toy.record('validation', iter=self.trained(), score=score)
        return {'accuracy': score}


class Counter(toy.Counter, Hook):
    pass


class Recorder(Hook):
    def __init__(self, options, counter):
        self.options, self.counter = options, counter

    def after_train_iter(self, runner):
        toy.record_step(runner, _batch_of(runner), runner.inner_iter, runner.optimizer,
                        runner.outputs['loss'].detach(), self.counter)
        toy.act(self.options, runner.iter + 1, runner)

    def after_val_iter(self, runner):
        toy.record('val_step', iter=runner.iter, loss=float(runner.outputs['loss']))
        toy.act(self.options, ('val', runner.iter, runner.inner_iter), runner)

    def after_val_epoch(self, runner):
        toy.record('stage', name='after_val_epoch', iter=runner.iter)

    def after_epoch(self, runner):
        toy.record('stage', name='after_train_epoch', iter=runner.iter)
        toy.act(self.options, ('after_train_epoch', runner.iter), runner)

    def after_run(self, runner):
        toy.record('stage', name='end', iter=runner.iter)


def _sampling(options, dataset, seed):
    rank, size = rank_and_size()
    kind, batch_size = options.sampler, options.batch_size
    if callable(kind):
        return kind(dataset, seed)
    if options.dataset.endswith('Stream'):
        return dict(batch_size=batch_size)
    endless = options.loop == 'iter' and kind != 'finite'
    if kind == 'grouping' and mmdet_samplers and endless:
        return dict(batch_sampler=mmdet_samplers.InfiniteGroupBatchSampler(
            dataset, batch_size, size, rank, seed=seed))
    if kind == 'mmdet':
        return dict(batch_size=batch_size, sampler=(
            mmdet_samplers.GroupSampler(dataset, batch_size) if size == 1 else
            mmdet_samplers.DistributedGroupSampler(dataset, batch_size, size, rank, seed=seed)))
    if kind not in (None, 'finite', 'grouping'):
        sampler = getattr(toy, kind)(dataset)
    elif endless:
        sampler = ours.InfiniteSkipIterationSampler(dataset, seed=seed)
    else:
        sampler = torch.utils.data.DistributedSampler(dataset, size, rank, seed=seed)
    if kind == 'grouping':
        return dict(batch_sampler=toy.Buckets(sampler, batch_size))
    return dict(batch_size=batch_size, sampler=sampler)


def _loader(options, dataset, **sampling):
    if options.workers:
        sampling.update(persistent_workers=options.persistent,
                        multiprocessing_context=options.start_method)
    return DataLoader(dataset, num_workers=options.workers, **sampling,
                      collate_fn=functools.partial(_collate, batch_size=options.batch_size))


def _validation_loader(options):
    rank, size = rank_and_size()
    dataset = Validation(10 * size, training=False)
    return _loader(options, dataset, batch_size=options.batch_size,
                   sampler=torch.utils.data.DistributedSampler(dataset, size, rank, shuffle=False))


def _add_evaluation(runner, options):
    def trained():
        return runner.iter + (options.loop == 'iter')

    def test(model, loader, **_):
        model.eval()
        results = []
        for number, batch in enumerate(loader):
            toy.act(options, ('val', trained(), number), runner)
            with torch.no_grad():
                results += model.module(return_loss=False, **{
                    **batch, 'x': batch['x'].data[0].to(options.device),
                    'y': batch['y'].to(options.device)})
        parts = [results] * options.ranks
        if options.ranks > 1:
            dist.all_gather_object(parts, results)
        return sum(parts, [])

    Validation.trained = staticmethod(trained)
    kind = DistEvalHook if options.ranks > 1 else EvalHook
    by_epoch = options.loop == 'epoch'
    runner.register_hook(
        kind(_validation_loader(options), interval=1 if by_epoch else 12, by_epoch=by_epoch,
             save_best='accuracy', rule='greater', test_fn=test,
             **options.config.get('evaluation', {})),
        priority=options.config.get('evaluation_priority', 'LOW'))


def config(options):
    by_epoch = options.loop == 'epoch'
    every = options.stock_checkpoints
    optimizer_config = dict(grad_clip=dict(max_norm=0.5) if options.clip else None)
    if options.accumulate > 1:
        optimizer_config.update(type='GradientCumulativeOptimizerHook',
                                cumulative_iters=options.accumulate)
    runner = (dict(type='EpochBasedRunner', max_epochs=options.epochs) if by_epoch
              else dict(type='IterBasedRunner', max_iters=12 * options.epochs))
    if options.cancel_runner:
        runner['constructor'] = 'mm_trainhooks.WithCancel'
    return {
        'runner': runner,
        'batch_size': options.batch_size,
        'optimizer': dict(lr=options.lr, momentum=0.9),
        'optimizer_config': optimizer_config,
        'lr_config': dict(policy='CosineAnnealing', min_lr=1e-3, warmup='linear', warmup_iters=20,
                          warmup_ratio=0.1),
        'momentum_config': dict(policy='cyclic', target_ratio=(0.9, 1)),
        'checkpoint_config': every and dict(
            by_epoch=by_epoch and every == 'epoch',
            interval=(1 if by_epoch else 12) if every == 'epoch' else every),
        'log_config': dict(interval=4, hooks=[dict(type='TextLoggerHook')]),
        'custom_hooks': [*copy.deepcopy(options.hooks),
                         *[dict(type='EMAHook', momentum=0.1, priority=49)] * options.ema],
        **options.config}


def _seed(options):
    box = [np.random.randint(2**31) if options.seed is None else options.seed]
    if options.ranks > 1:
        dist.broadcast_object_list(box)
    own = box[0] + options.diff_rank_seed * rank_and_size()[0]
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(own)
    return box[0], own


def train(options, work_dir):
    if options.device.startswith('gpu'):
        from . import simulated_gpu
        simulated_gpu.add_to_mmcv()
    logger = logging.Logger('toy')
    logger.addHandler(logging.StreamHandler(sys.stdout))
    shared_seed, own_seed = _seed(options)
    cfg = config(options)
    text = ''.join(f'{key} = {value!r}\n' for key, value in cfg.items())
    cfg = Config(cfg)
    model = ToyModel(options.net).to(options.device)
    dataset = toy.resolve(options.dataset)(options.samples)
    loaders = {'train': _loader(options, dataset, **_sampling(options, dataset, shared_seed)),
               'val': _validation_loader(options)}
    model = (MMDistributedDataParallel(model, broadcast_buffers=False,
                                       find_unused_parameters=cfg.get('find_unused_parameters',
                                                                      False))
             if options.ranks > 1 else MMDataParallel(model))
    optimizer = cfg.get('make_optimizer', torch.optim.SGD)(model.parameters(), **cfg.optimizer)
    runner = build_runner(cfg.runner, dict(
        model=model, optimizer=optimizer, work_dir=str(work_dir), logger=logger,
        meta=dict(seed=own_seed, config=text, exp_name='toy')))
    runner.register_training_hooks(cfg.lr_config, cfg.optimizer_config, cfg.checkpoint_config,
                                   cfg.log_config, cfg.momentum_config,
                                   custom_hooks_config=cfg.custom_hooks)
    if options.loop == 'epoch' and not options.dataset.endswith('Stream'):
        runner.register_hook(DistSamplerSeedHook())
    counter = Counter()
    runner.register_hook(counter)
    runner.register_hook(Recorder(options, counter))
    if options.validate and not options.workflow:
        _add_evaluation(runner, options)
    if options.resume:
        latest = work_dir / 'latest_iter.pth'
        latest = latest if latest.exists() else work_dir / 'latest.pth'
        runner.resume(str(latest if options.resume is True else options.resume), map_location='cpu')
    elif options.load_from:
        runner.load_checkpoint(options.load_from)
    workflow = options.workflow or [('train', 1)]
    runner.toy_arguments = [loaders[mode] for mode, _ in workflow], workflow
    run = functools.partial(runner.run, *runner.toy_arguments)
    if options.drive:
        options.drive(runner, run)
    else:
        run()
    toy.record('result', iter=runner.iter, weights=toy.digest(model.state_dict().values()),
               best=None if runner.rank else runner.meta.get('hook_msgs', {}).get('best_score'))

"""The toy job on MMEngine."""
import copy

import mmengine.hooks.runtime_info_hook
import mmengine.runner.runner
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS, RUNNERS
from mmengine.utils.dl_utils import mmcv_full_available
from mmengine.visualization import Visualizer

from . import toy

# What each job would do anew, and at more cost than its training.
mmengine.runner.runner.collect_env = dict  # asks compilers their versions
mmengine.runner.runner.get_git_hash = mmengine.hooks.runtime_info_hook.get_git_hash = str
mmcv_full_available()  # imports mmcv
_figure = Visualizer._initialize_fig(None, dict(frameon=False))
Visualizer._initialize_fig = lambda self, config: _figure


@MODELS.register_module()
class ToyModel(BaseModel):
    def __init__(self, net):
        super().__init__()
        self.net = toy.resolve(net)()

    def forward(self, x, y, mode, **_):
        return self.net(x, y) if mode == 'loss' else self.net.score(x, y)


@DATASETS.register_module('ToyDataset')
def build_dataset(name, **arguments):
    return toy.resolve(name)(**arguments)


@METRICS.register_module()
class ToyMetric(BaseMetric):
    default_prefix = 'toy'

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {'accuracy': sum(results) / len(results)}


class Counter(toy.Counter, Hook):
    pass


class Recorder(Hook):
    def __init__(self, options, counter):
        self.options, self.counter = options, counter

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.batch_idx = batch_idx

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        assert batch_idx == self.batch_idx
        wrapper = runner.optim_wrapper
        wrapper = next(iter(wrapper.values())) if hasattr(wrapper, 'values') else wrapper
        toy.record_step(runner, data_batch, batch_idx, wrapper.optimizer,
                        outputs['loss'].detach(), self.counter)
        toy.act(self.options, runner.iter + 1, runner)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        toy.act(self.options, ('val', runner.iter, batch_idx), runner)

    def after_val_epoch(self, runner, metrics=None):
        toy.record('validation', iter=runner.iter, score=metrics['toy/accuracy'])

    def after_train_epoch(self, runner):
        toy.record('stage', name='after_train_epoch', iter=runner.iter)
        toy.act(self.options, ('after_train_epoch', runner.iter), runner)

    def after_train(self, runner):
        toy.record('stage', name='end', iter=runner.iter)


def _loader(options, training):
    dataset = dict(type='ToyDataset', name=options.dataset if training else 'harness.toy.Samples',
                   size=options.samples if training else 10 * options.ranks, training=training)
    loader = dict(dataset=dataset, batch_size=options.batch_size, num_workers=options.workers,
                  collate_fn=dict(type='default_collate'),
                  sampler=dict(type='DefaultSampler', shuffle=training))
    if options.workers:
        loader.update(persistent_workers=options.persistent,
                      multiprocessing_context=options.start_method)
    if not training:
        return loader
    if options.loop == 'iter' and options.sampler != 'finite':
        loader['sampler'] = dict(type='InfiniteSampler')
    if options.sampler == 'grouping':
        loader['batch_sampler'] = dict(type='harness.toy.Buckets')
    elif isinstance(options.sampler, dict):
        loader.update(options.sampler)
    elif options.sampler not in (None, 'finite'):
        loader['sampler'] = dict(type=f'harness.toy.{options.sampler}')
    if options.dataset.endswith('Stream'):
        loader['sampler'] = None
    return loader


def config(options, work_dir):
    by_epoch = options.loop == 'epoch'
    total = options.epochs if by_epoch else 12 * options.epochs
    span = dict(T_max=total, by_epoch=by_epoch, convert_to_iter_based=by_epoch)
    schedulers = [dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=8),
                  dict(type='CosineAnnealingLR', eta_min=1e-3, **span),
                  dict(type='CosineAnnealingMomentum', eta_min=0.8, **span),
                  dict(type='MultiStepLR', milestones=[1, 2], gamma=0.9)]
    if options.plateau:
        schedulers.append(dict(type='ReduceOnPlateauLR', monitor='toy/accuracy', rule='greater',
                               patience=0, threshold=10, factor=0.5, end=100))
    every = options.stock_checkpoints
    checkpoint = every and dict(
        type='CheckpointHook', by_epoch=by_epoch and every == 'epoch',
        interval=(1 if by_epoch else 12) if every == 'epoch' else every,
        save_best='toy/accuracy' if options.validate else None, rule='greater')
    cfg = Config(dict(
        work_dir=str(work_dir),
        custom_imports=dict(imports=['harness.engine_job']),
        model=dict(type='ToyModel', net=options.net),
        train_dataloader=_loader(options, True),
        train_cfg=(dict(by_epoch=True, max_epochs=total) if by_epoch
                   else dict(by_epoch=False, max_iters=total, val_interval=12)),
        optim_wrapper=dict(type='OptimWrapper',
                           optimizer=dict(type='SGD', lr=options.lr, momentum=0.9),
                           accumulative_counts=options.accumulate,
                           clip_grad=dict(max_norm=0.5) if options.clip else None),
        param_scheduler=schedulers,
        default_hooks=dict(checkpoint=checkpoint,
                           logger=dict(type='LoggerHook', interval=4,
                                       log_metric_by_epoch=by_epoch)),
        log_processor=dict(by_epoch=by_epoch),
        custom_hooks=[*copy.deepcopy(options.hooks),
                      *[dict(type='EMAHook', momentum=0.1, update_buffers=True)] * options.ema],
        randomness=dict(seed=options.seed, diff_rank_seed=options.diff_rank_seed),
        resume=bool(options.resume),
        load_from=options.load_from if options.resume in (None, True) else str(options.resume),
    ), format_python_code=False)
    if options.validate:
        cfg.update(val_dataloader=_loader(options, False), val_cfg={},
                   val_evaluator=dict(type='ToyMetric'))
    if options.cancel_runner:
        cfg.runner_type = 'EpochRunnerWithCancel' if by_epoch else 'IterBasedRunnerWithCancel'
    if options.ranks > 1:
        cfg.update(launcher='pytorch', model_wrapper_cfg=dict(
            type='MMDistributedDataParallel', device_ids=None, broadcast_buffers=False))
    cfg.merge_from_dict(options.config)
    return cfg


def train(options, work_dir):
    if options.device == 'cpu':
        mmengine.runner.runner.get_device = lambda: 'cpu'
    elif options.device.startswith('gpu'):
        from . import simulated_gpu
        simulated_gpu.add_to_mmengine(options.device)
    cfg = config(options, work_dir)
    runner = RUNNERS.get(cfg.get('runner_type', 'Runner')).from_cfg(cfg)
    counter = Counter()
    runner.register_hook(counter)
    runner.register_hook(Recorder(options, counter))
    if options.drive:
        options.drive(runner, runner.train)
    else:
        runner.train()
    averages = [hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)]
    toy.record('result', iter=runner.iter,
               weights=toy.digest(torch.nn.ModuleList([runner.model, *averages])
                                  .state_dict().values()),
               best=runner.message_hub.get_info('best_score'))

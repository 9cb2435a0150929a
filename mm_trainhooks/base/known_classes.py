"""All that we know about other projects' classes, by name, since they may not be installed.

General mechanisms come first. A name belongs here only where none of them can see the matter.
"""
from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, TypeVar

from .patching import class_names

T = TypeVar('T')

STACK_PACKAGES = {'mmengine', 'mmcv', 'mm_trainhooks'}

# torch's, which their owner steps. MMEngine's go on the runner's list, which takes a switch.
SCHEDULERS = {'_LRScheduler', 'LRScheduler'}

# What an attribute may point to, and that holds no state of its owner.
MACHINERY = {'Packed', 'SharedBytes',  # our replacements for annotations
             'Runner', 'BaseRunner', 'BaseLoop', 'Optimizer', 'BaseOptimWrapper', 'OptimWrapper',
             '_ParamScheduler', '_LRScheduler', 'LRScheduler', 'GradScaler', 'ManagerMixin',
             'Evaluator', 'Config', 'Registry', 'FileClient', 'SummaryWriter', 'RemovableHandle',
             'ProcessGroup'}
# Projects use these names for their data too, so they count only in torch and its device plugins.
MACHINERY_OF_TORCH = {'Stream', 'Event'}
# Where declared state points to one of these, each launch has its own.
OF_THE_LAUNCH = {'Runner', 'BaseRunner', 'BaseLoop', 'ManagerMixin', 'Logger', 'Evaluator',
                 'Config', 'Registry', 'FileClient', 'SummaryWriter', 'ProcessGroup'}
SYSTEM_PACKAGES = {'_io', 'io', '_csv', 'csv', 'logging', '_thread', 'threading', 'queue',
                   'multiprocessing', 'concurrent', 'subprocess', 'tempfile', 'socket', 'weakref',
                   'wandb', 'mlflow', 'matplotlib', 'numba'}

# Hooks that keep the books of a launch, and that others call to log or to save.
BOOKKEEPERS = {'LoggerHook', 'CheckpointHook', 'EvalHook', 'IterTimerHook'}
# Where their estimate of the time left begins. It looks like a setting, but each launch moves it.
START_OF_ESTIMATE = 'start_iter'
# What torch and the stacks keep on an optimizer or its wrapper, and save or count anew.
ON_ANY_STEPPER = frozenset({'state', 'param_groups', 'defaults', 'step', 'grad_scale', 'found_inf',
                            '_step_count', '_global_step', '_inner_count', '_opt_called',
                            '_warned_capturable_if_run_uncaptured'})

# Hooks and modules that keep state and save none, with the attributes that hold it.
UNSAVED = {'EarlyStoppingHook': ('wait_count', 'best_score'),
           'BatchSyncRandomResize': ('_input_size',),
           'YOLOX': ('_input_size', '_progress_in_iter')}

# For each stack: hooks that act at the start of one epoch only, and how to get that epoch from
# the hook and the number of epochs.
SWITCHES: dict[str, dict[str, Callable[[Any, int], int]]] = {
    'mmengine': {'DisableObjectSampleHook': lambda hook, epochs: hook.disable_after_epoch},
    'mmcv': dict.fromkeys(('YOLOXModeSwitchHook', 'SyncNormHook'),
                          lambda hook, epochs: epochs - hook.num_last_epochs - 1)}

# Samplers count only if they are of these packages, since projects copy and edit them.
SAMPLER_PACKAGES = {'torch', 'mmengine', 'mmcv', 'mmdet', 'mmdet3d', 'mmseg', 'mm_trainhooks'}
PLAIN_BATCHERS = {'BatchSampler', 'SkipIterationBatchSampler'}
BATCHERS = PLAIN_BATCHERS | {'AspectRatioBatchSampler'}
GLOBALLY_DRAWN = {'RandomSampler', 'GroupSampler'}
ONCE_THROUGH = GLOBALLY_DRAWN | {'DefaultSampler', 'SkipIterationSampler', 'SequentialSampler',
                                 'DistributedSampler', 'DistributedGroupSampler'}
ENDLESS_SLICES = {'InfiniteSampler', 'InfiniteSkipIterationSampler', 'InfiniteBatchSampler'}
ENDLESS = ENDLESS_SLICES | {'InfiniteGroupBatchSampler'}

# Datasets and transforms go by an attribute, which their copies under other names have too.
DRAWN_WHEN_BUILT = 'sample_indices'  # CBGSDataset
EARLIER_SAMPLES = 'results_cache'  # CachedMosaic, CachedMixUp
USES_EARLIER_SAMPLES = 'use_cached'  # mmyolo's mixers, which have the cache either way
OBJECT_DATABASE = 'db_sampler'  # ObjectSample


def entries(table: Mapping[str, T], instance: Any) -> Iterator[T]:
    """What `table` has for the instance's class and its bases."""
    return (table[name] for name in sorted(class_names(instance) & table.keys()))

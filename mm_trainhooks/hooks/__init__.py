"""What configs name. Each is written once; `stacks` makes a hook of each stack from it."""
from .auto_resume import AutoResumeHook
from .checkpoint_loader import CheckpointLoader
from .checkpoint_saver import CheckpointSaver
from .data_cache import DataCacheOperator
from .grad_checker import GradChecker
from .hang_watchdog import HangWatchdogHook
from .information_writer import InformationWriter
from .iteration_timer import IterationTimer
from .prefetch import PrefetchHook
from .recovery import RecoveryHook
from .runtime_profiler import RuntimeProfiler
from .runtime_profiler_v2 import RuntimeProfilerV2
from .sampler_skip import SamplerSkipIterationHook
from .share_annotations import ShareAnnotationsHook

PUBLIC = (
    AutoResumeHook,
    CheckpointLoader,
    CheckpointSaver,
    DataCacheOperator,
    GradChecker,
    HangWatchdogHook,
    InformationWriter,
    IterationTimer,
    PrefetchHook,
    RecoveryHook,
    RuntimeProfiler,
    RuntimeProfilerV2,
    SamplerSkipIterationHook,
    ShareAnnotationsHook,
)

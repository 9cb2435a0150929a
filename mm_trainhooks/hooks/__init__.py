"""What configs name. Each is written once; `stacks` makes a hook of each stack from it."""
from .auto_resume import AutoResumeHook
from .checkpoint_loader import CheckpointLoader
from .checkpoint_saver import CheckpointSaver
from .sampler_skip import SamplerSkipIterationHook

PUBLIC = (
    AutoResumeHook,
    CheckpointLoader,
    CheckpointSaver,
    SamplerSkipIterationHook,
)

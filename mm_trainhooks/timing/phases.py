"""The names that time is booked under. They are keys in the timing files."""

# The parts of a step, in order, with what a person would call them.
STEP = {
    'data': 'waiting for data',
    'to_device': 'copy to device',
    'forward': 'forward',
    'loss': 'loss parsing',
    'backward': 'backward',
    'sync': 'waiting for ranks',
    'optimizer': 'optimizer',
    'step': 'rest of train_step',
    'hooks': 'hooks',
}

# The parts of the wall time. The last two are worked out by the report.
WALL = {
    'training': 'training',
    'validation': 'validation',
    'saving': 'saving',
    'between_epochs': 'between epochs',
    'profiling': 'profiled steps',
    'paused': 'paused',
    'starting': 'starting up',
    'repeated': 'training lost to restarts',
    'stopped': 'stopped or queued',
}

# What comes back again and again, and so belongs in an estimate of the time left.
RECURRING = ('validation', 'saving', 'between_epochs')

# The share of a step from which a wait for data is worth a change.
DATA_SHARE = 0.15

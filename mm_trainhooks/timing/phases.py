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
    'imports': 'starting up: imports',
    'dataset': 'starting up: building the dataset',
    'first_batch': 'starting up: the first batch',
    'starting': 'starting up: the rest',
    'repeated': 'training lost to restarts',
    'stopped': 'stopped or queued',
}

# The report takes these out of `starting`, for the launches that have recorded them.
STARTUP = ('imports', 'dataset', 'first_batch')

# What comes back again and again, and so belongs in an estimate of the time left.
RECURRING = ('validation', 'saving', 'between_epochs')

# The share of a step from which a wait for data is worth a change.
DATA_SHARE = 0.15

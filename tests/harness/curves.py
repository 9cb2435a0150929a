"""A job's logs, read as their users read them."""
import json

from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from .options import STACK

_TIMINGS = ('time', 'data_time')
_KINDS = {'engine': dict(json='LocalVisBackend', tensorboard='TensorboardVisBackend',
                         wandb='WandbVisBackend', mlflow='MLflowVisBackend',
                         clearml='ClearMLVisBackend'),
          'legacy': dict(json='TextLoggerHook', tensorboard='TensorboardLoggerHook',
                         wandb='WandbLoggerHook', mlflow='MlflowLoggerHook',
                         clearml='ClearMLLoggerHook')}[STACK]


def logging_to(interval=4, **loggers):
    """A job's `config`, for the JSON log and these loggers, each with its arguments."""
    each = [dict(type=_KINDS.get(name, name), **arguments)
            for name, arguments in {'json': {}, **loggers}.items()]
    if STACK == 'engine':
        return {'visualizer': dict(type='Visualizer', vis_backends=each),
                'default_hooks.logger.interval': interval}
    return dict(log_config=dict(interval=interval, hooks=each))


def json_path(work_dir, name='run'):
    return work_dir / (f'{name}/vis_data/scalars.json' if STACK == 'engine' else f'{name}.log.json')


def json_logs(work_dir):
    found = work_dir.glob('*/vis_data/*.json' if STACK == 'engine' else '*.log.json')
    return sorted(path for path in found if not path.is_symlink())


def rows(path):
    return [{key: value for key, value in json.loads(line).items() if key not in _TIMINGS}
            for line in path.read_text().splitlines()]


def tensorboard_runs(folder):
    """For each run that `tensorboard --logdir folder` shows, each tag's steps and values."""
    reader = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    return {run: {tag: [(event.step, event.value) for event in reader.Scalars(run, tag)]
                  for tag in tags['scalars'] if tag not in _TIMINGS}
            for run, tags in reader.Runs().items()}

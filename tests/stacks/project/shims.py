"""Lets stock OpenMMLab train on a CPU, and stops it on cue. Loaded through `custom_imports`."""
import os
import signal

import mmcv
import numpy as np
import torch

# mmdet3d 1.4.0's DataBaseSampler uses np.long, which numpy 1.24 to 1.26 lacks.
if np.lib.NumpyVersion(np.__version__) >= '1.24.0' and 'long' not in vars(np):
    np.long = int

if mmcv.__version__.startswith('1.'):
    from mmcv.runner import HOOKS, Hook

    if not torch.cuda.is_available():
        torch.nn.Module.cuda = lambda self, *_, **__: self  # train_detector calls it
else:
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS


@HOOKS.register_module()
class SignalOnCue(Hook):
    """Sends SIGTERM to the job, workers too, in iteration $STOP_AT; logs every iteration."""

    def after_train_iter(self, runner, **_):
        with open(os.path.join(runner.work_dir, 'iterations.txt'), 'a') as file:
            file.write(f'{runner.iter}\n')
        if os.environ.get('STOP_AT') == str(runner.iter + 1):
            assert os.getsid(0) == os.getpid(), 'only a session that this job leads is signalled'
            os.killpg(0, signal.SIGTERM)

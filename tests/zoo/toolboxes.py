"""Imports the toolboxes once, so that each launch is a fork and not a new interpreter."""
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path
from unittest import mock

NAMES = ('mmdet', 'mmdet3d', 'mmseg', 'mmpretrain', 'mmyolo', 'mmpose', 'mmagic')
# mmagic imports these for its diffusion models and metrics, none of which is trained here.
_UNUSED = ('diffusers', 'transformers', 'lpips', 'controlnet_aux', 'resize_right', 'safetensors',
           'huggingface_hub')


class _Empty(types.ModuleType):
    """Has any class that is asked of it, and no schedulers or models for mmagic to register."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith('__'):
            raise AttributeError(name)
        if name in ('models', 'schedulers', 'pipelines'):
            return _Empty(name)
        return type(name, (), {}) if name[0].isupper() else lambda first=None, *_, **__: first


class _EmptyPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition('.')[0] in _UNUSED:
            return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


def _allow_ranks_without_gpus():
    import torch
    from torch.nn.parallel import DistributedDataParallel

    wrap = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda *args, device_ids=None, **more: wrap(*args, **more)
    torch.cuda.set_device = lambda device: None


def load():
    os.environ.update(NO_ALBUMENTATIONS_UPDATE='1', NUMBA_DISABLE_JIT='1', CUDA_VISIBLE_DEVICES='')
    import albumentations
    import cv2
    import mmcv
    import mmengine.runner.runner
    import numpy as np
    import yapf.yapflib.yapf_api

    cv2.setNumThreads(0)  # threads don't survive a fork
    np.long = int  # mmdet3d 1.4's DataBaseSampler uses it, and numpy 1.26 lacks it
    albumentations.augmentations.transforms = albumentations  # where mmpose 1.3 looks
    with mock.patch.object(mmcv, '__version__', '2.0.1'):  # mmyolo's cap; it works with 2.1
        importlib.import_module('mmyolo')
    for name in NAMES:
        if name == 'mmagic':  # last, or the others would take these packages for installed
            sys.meta_path.append(_EmptyPackages())
        for part in ('datasets', 'engine', 'evaluation', 'models', 'visualization'):
            if importlib.util.find_spec(f'{name}.{part}'):
                importlib.import_module(f'{name}.{part}')
    # mmagic 1.2 fails while it notes, for the log, how CycleGAN's layers were initialised.
    for name, module in list(sys.modules.items()):
        if name.startswith('mmagic.') and 'generation_init_weights' in vars(module):
            module.generation_init_weights = lambda *_, **__: None
    _allow_ranks_without_gpus()

    # Laying out the config and describing the machine, both for the log, take seconds a launch.
    yapf.yapflib.yapf_api.FormatCode = lambda text, **_: (text, False)
    mmengine.config.config.FormatCode = yapf.yapflib.yapf_api.FormatCode
    mmengine.runner.runner.collect_env = dict


def folder(toolbox):
    """Holds the toolbox's own configs/ and tools/."""
    return Path(sys.modules[toolbox].__file__).parent / '.mim'

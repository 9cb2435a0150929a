"""The hooks, samplers and runners for MMCV 1.x, also where MMEngine is installed beside it."""
from . import stacks

if not stacks.has_legacy():
    raise ImportError('mm_trainhooks.legacy needs MMCV 1.x (mmcv-full or mmcv, below 2.0). With '
                      'MMEngine, import the same names from mm_trainhooks.')

from .stacks.legacy import PUBLIC as _PUBLIC

globals().update(_PUBLIC)
__all__ = sorted(_PUBLIC)

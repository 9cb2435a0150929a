"""Stop an OpenMMLab job anywhere, run the same command, get the same weights.

Importing the package registers its hooks, samplers, runners and loops. Each is also an attribute
here: MMEngine's class, or the MMCV 1.x class where only that stack is installed.
"""
from . import stacks

__version__ = '0.1.0'

_public = stacks.register_all()
globals().update(_public)
__all__ = sorted(_public)

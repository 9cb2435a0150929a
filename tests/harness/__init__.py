"""Runs small real training jobs, on whichever stack is installed.

    job = Job(tmp_path, loop='iter', workers=2)
    job.launch(at={17: 'SIGTERM'}, expect=75)
    job.launch()
    job.assert_same_as_uninterrupted()

`options.py` lists what a job takes. With both stacks installed, TEST_STACK=legacy picks MMCV 1.x.
"""
from .jobs import Job, Launch
from .options import STACK, Options

__all__ = ['STACK', 'Job', 'Launch', 'Options']

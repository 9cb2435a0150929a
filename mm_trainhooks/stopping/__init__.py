"""Requests to stop: where they come from, and how ranks agree on them."""
from . import clusters
from .adlr import Adlr
from .slurm import Slurm

# ADLR's clusters run Slurm too, and their SDK must do the requeueing.
clusters.register(Slurm)
clusters.register(Adlr)

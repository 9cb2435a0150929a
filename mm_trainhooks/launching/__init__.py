"""`mm-trainhooks run`: gives a command's runners our hooks, and starts it again until it is done.

Only `client.py`, which is the part inside the job, may import torch.
"""
VARIABLE = 'MM_TRAINHOOKS_RUN'  # in the environment of the command

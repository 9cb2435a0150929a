"""MMEngine imports this module on meeting `type='mm_trainhooks.NAME'`, which registers us."""

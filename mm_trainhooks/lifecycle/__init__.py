"""Joins the domain packages into resuming, saving and stopping. Hooks share these."""

"""Launches of a user's command in a scratch folder: verify, replay and profile."""

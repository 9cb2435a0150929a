"""The resume check: a step that is trained twice is compared."""

"""Loading data by position: seeding, skipping and workers."""

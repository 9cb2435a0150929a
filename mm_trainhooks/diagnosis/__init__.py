"""Finding out why a run is broken, stuck or slow."""

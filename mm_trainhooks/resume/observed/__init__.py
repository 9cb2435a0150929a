"""State that nobody declared: what training changed in modules, hooks and the runner."""

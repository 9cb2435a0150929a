"""Where the time goes: phase timing, profiling, and the report on both."""

"""Threads, timers, waits and forks. Nothing here knows of runs."""

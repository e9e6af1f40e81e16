"""Delivers a run's events to iterators, listeners and `async for`."""

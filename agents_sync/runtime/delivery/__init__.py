"""Getting events from a run to iterators, listeners and event loops."""

"""One run of a runnable: its turn, its tasks and their journal."""

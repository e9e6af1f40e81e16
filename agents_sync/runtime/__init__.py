"""Runs, their tasks and their consumers. The public names are in `agents_sync`."""

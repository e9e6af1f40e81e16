"""The ready routes, for any framework."""

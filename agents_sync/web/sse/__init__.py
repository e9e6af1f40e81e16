"""A run's events as a stream that a browser can leave and rejoin."""

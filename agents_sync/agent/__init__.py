"""`Agent` and its loop. The public names are in `agents_sync`."""

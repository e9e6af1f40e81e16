"""`Runnable` and the operators over it. The public names are in `agents_sync`."""

"""`Runnable.map`: one runnable over many rows. It is imported on first use."""

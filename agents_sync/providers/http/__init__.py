"""Cancellable HTTP requests, and the frames of their replies."""

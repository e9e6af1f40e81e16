"""Keeps a request within the model's context window."""

"""Stored conversations: claiming, writing, reading and following them."""

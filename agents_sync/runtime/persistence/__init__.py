"""Stored threads: claiming them, writing them, reading them and following them."""

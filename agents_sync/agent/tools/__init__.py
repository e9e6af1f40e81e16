"""Defining tools, offering them to a model, and running its calls."""

"""Runs, and all that they need. docs/architecture.md gives the order in which to read it."""

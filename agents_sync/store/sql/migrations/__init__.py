"""Brings a database of an earlier format up to the current one."""

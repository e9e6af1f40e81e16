"""Carrying live events to followers in other processes, through Redis."""

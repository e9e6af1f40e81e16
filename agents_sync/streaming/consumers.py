"""Moved to `listeners`."""

from agents_sync.streaming.listeners import Consumers

__all__ = ["Consumers"]

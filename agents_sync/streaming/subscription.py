"""Moved to `listeners`."""

from agents_sync.streaming.listeners import (
    CAPACITY,
    AnyListener,
    Subscription,
    listener_policy,
    wanted,
)

__all__ = ["CAPACITY", "AnyListener", "Subscription", "listener_policy", "wanted"]

"""Moved to `django_state`."""

from agents_sync._concurrency.django_state import capture_locale as capture

__all__ = ["capture"]

"""Keeping tests away from real models."""

from contextlib import AbstractContextManager

from agents_sync.providers.client import calls_blocked


def block_real_models() -> AbstractContextManager[None]:
    """Within the block, a provider's client raises `UsageError` before it connects.

    It holds in every thread of the process, and blocks may nest. Making a client still works,
    and so do `ScriptedModel` and your own subclasses of `ModelClient`.
    """
    return calls_blocked()

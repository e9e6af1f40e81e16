from contextlib import ExitStack

import pytest

from agents_sync import Runtime
from support.stored import any_url, url  # noqa: F401


@pytest.fixture
def limited(any_url, no_thread_leaks):  # noqa: F811
    """Makes a runtime with these limits, on each kind of store."""
    with ExitStack() as stack:
        yield lambda *limits, **options: stack.enter_context(
            Runtime(any_url, limits=limits, **options)
        )

"""Waiting for a cancelled run to release its conversation."""

import warnings

from agents_sync.kernel.run import Run

#: How long a cancellation waits for that, before it warns.
RELEASE_SECONDS = 5.0


def wait_until_free(run: Run) -> None:
    """Block until a stopped run has finished, unless the run is itself waiting for the caller."""
    may_wait = not run.is_caller and run.callers_loop.may_block()
    if may_wait and not run.finished.wait(RELEASE_SECONDS):
        warn_still_held(run.request.thread_id)


def warn_still_held(thread_id: str | None) -> None:
    warnings.warn(
        f"A cancelled run still holds thread {thread_id!r} after {RELEASE_SECONDS:g} s, and will "
        "until its tool returns. Have slow tools check ctx.cancelled.",
        RuntimeWarning,
        stacklevel=4,
    )

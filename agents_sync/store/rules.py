"""The checks and errors that every store shares."""

import math
from collections.abc import Iterable, Mapping

from agents_sync.checks import UserScope
from agents_sync.errors import (
    ClaimLostError,
    ConfigurationError,
    StoreError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from agents_sync.store.base import INBOX_FILE, Claim, Standing, ThreadRow, Write


class OlderFormatError(StoreError):
    """A read-only store found a database that has yet to be migrated."""


def not_found(thread_id: str) -> ThreadNotFoundError:
    return ThreadNotFoundError(f"There is no thread {thread_id!r}. Check the id and the store.")


def claim_lost(claim: Claim) -> ClaimLostError:
    return ClaimLostError(
        f"This run no longer holds thread {claim.thread.thread_id!r}: its lease ran out, or the "
        "thread was released or deleted. Nothing more was written. Check the thread's status."
    )


def closed() -> StoreError:
    return StoreError("The store is closed. Open a new one.")


def read_only() -> StoreError:
    return StoreError("The store is read-only. Open it without read_only=True to change it.")


def check_claimable(thread: ThreadRow, tenant_id: str | None, user_id: UserScope = ...) -> None:
    thread.check_tenant(tenant_id, user_id)
    if thread.held:
        raise ThreadBusyError(
            f"Another run holds thread {thread.thread_id!r}. Wait for it to end, or cancel it."
        )


def standing(claim: Claim, fence: int, held: bool, cancel_requested: int) -> Standing:
    """How a claim stands, given its thread's columns."""
    if fence != claim.fence or not held:
        return "lost"
    return "cancel_requested" if cancel_requested == fence else "held"


def dropped_files(digests: Iterable[str], write: Write) -> set[str]:
    """Those of a thread's files that `write` removes."""
    dropped = set(write.inbox.drop_files).intersection(digests) if write.inbox else set()
    if write.keep_files is not None:
        in_history = {digest for digest in digests if not digest.startswith(INBOX_FILE)}
        dropped |= in_history.difference(write.keep_files)
    return dropped


def added_files(write: Write) -> Mapping[str, bytes]:
    return {**write.files, **write.inbox.files} if write.inbox else write.files


def check_timeout(timeout: float) -> float:
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ConfigurationError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return timeout

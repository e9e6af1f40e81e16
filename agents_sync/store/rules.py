"""The checks and errors that all three stores share."""

import math

from agents_sync.errors import (
    ClaimLostError,
    ConfigurationError,
    StoreError,
    ThreadBusyError,
    ThreadNotFoundError,
)
from agents_sync.store.base import Claim, ThreadRow, Write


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


def check_claimable(thread: ThreadRow, tenant_id: str | None) -> None:
    thread.check_tenant(tenant_id)
    if thread.held:
        raise ThreadBusyError(
            f"Another run holds thread {thread.thread_id!r}. Wait for it to end, or cancel it."
        )


def check_sequence(last_seq: int, write: Write) -> None:
    for expected, (seq, _) in enumerate(write.events, last_seq + 1):
        if seq != expected:
            raise StoreError(
                f"The thread's next event is number {expected}, not {seq}. Nothing was written. "
                "Number events from the last_seq of the claim's thread."
            )


def check_timeout(timeout: float) -> float:
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ConfigurationError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    return timeout

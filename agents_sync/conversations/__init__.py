"""Stored conversations. `web` and `cli` use only the names in `__all__`.

What runs a stored turn is imported on first use, so a program with no store starts sooner.
"""

from typing import TYPE_CHECKING

from agents_sync.conversations.files import StoredFile, digest_of, loaded, plain
from agents_sync.conversations.records import latest
from agents_sync.conversations.request import IfBusy
from agents_sync.conversations.states import LISTED_STATES, Head, Phase, phase
from agents_sync.conversations.status import InboxItem, ThreadStatus, is_under_way
from agents_sync.kernel.journal import new_id
from agents_sync.lazy import lazy_names

if TYPE_CHECKING:
    from agents_sync.conversations.conversation import Conversation
    from agents_sync.conversations.journal import StoredJournal as StoredJournal
    from agents_sync.conversations.listing import Listing as Listing
    from agents_sync.conversations.queue import TurnQueue as TurnQueue
    from agents_sync.conversations.storage import Storage as Storage
    from agents_sync.conversations.submitting import steer as steer
    from agents_sync.conversations.submitting import submit as submit
else:
    __getattr__ = lazy_names(
        __name__,
        Conversation="conversation",
        Listing="listing",
        Storage="storage",
        StoredJournal="journal",
        TurnQueue="queue",
        steer="submitting",
        submit="submitting",
    )

__all__ = [
    "LISTED_STATES",
    "Conversation",
    "Head",
    "IfBusy",
    "InboxItem",
    "Phase",
    "StoredFile",
    "ThreadStatus",
    "digest_of",
    "is_under_way",
    "latest",
    "loaded",
    "new_id",
    "phase",
    "plain",
]

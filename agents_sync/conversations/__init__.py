"""Stored conversations. `web` and `cli` use only the names that are exported here."""

from agents_sync.conversations.conversation import Conversation
from agents_sync.conversations.files import StoredFile, digest_of, loaded, plain
from agents_sync.conversations.records import latest
from agents_sync.conversations.states import LISTED_STATES, Head, Phase, phase
from agents_sync.conversations.status import InboxItem, ThreadStatus
from agents_sync.conversations.submitting import IfBusy
from agents_sync.kernel.journal import new_id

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
    "latest",
    "loaded",
    "new_id",
    "phase",
    "plain",
]

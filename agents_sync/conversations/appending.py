"""Messages that are added with no model call: staff's, and users' while staff have taken over.

Each goes through the inbox, so that it can be accepted while a turn runs. While the latest turn may
still go on, its own messages are stored in its tasks. An appended message is then stored as a task
too, so that it comes after them: see `Contents.later`.
"""

import time
from contextlib import suppress
from dataclasses import replace

from agents_sync.conversations import states
from agents_sync.conversations.cancelling import take_claim
from agents_sync.conversations.contents import LATER, Contents, task_record
from agents_sync.conversations.editing import title_for
from agents_sync.conversations.inbox import ClaimedInbox, Item, Withdrawn, inbox_of
from agents_sync.conversations.records import read_head
from agents_sync.conversations.states import Head
from agents_sync.conversations.storage import Storage
from agents_sync.errors import TenantMismatchError, ThreadBusyError, ThreadNotFoundError
from agents_sync.events import MessageAppended
from agents_sync.model import File
from agents_sync.store.base import Claim, Store, ThreadRow, Write


def append_waiting(storage: Storage, row: ThreadRow) -> ThreadRow:
    """Add the waiting messages to the conversation, unless a run holds it. Returns its row."""
    while not states.is_held(row) and inbox_of(row).of_kind("append"):
        try:
            claim = take_claim(storage, row.thread_id, row.tenant_id, row)
        except (ThreadBusyError, ThreadNotFoundError, TenantMismatchError):
            break
        inbox = ClaimedInbox(storage.store, claim)
        try:
            with suppress(Withdrawn):
                _append(storage.store, claim, inbox)
        finally:
            if states.is_held(inbox.row):
                storage.release(claim)
                inbox.refresh()
        row = inbox.row
        storage.subscriptions.refresh(row.thread_id)
    return row


def _append(store: Store, claim: Claim, inbox: ClaimedInbox) -> None:
    row, head = claim.thread, read_head(claim.thread.head)
    contents = Contents(store, row, head, lazy=True)
    is_later = bool(contents.turn or contents.later or (head and head.is_open))
    number, order, seq = contents.last_turn_number, contents.last_order, row.last_seq
    added, texts, tasks, files, events = [], [], {}, dict[str, File](), []
    taking: list[tuple[Item, Head | None]] = []
    for item in inbox_of(row).of_kind("append"):
        if item.is_spent(store, row.incarnation):
            taking.append((item, None))
            continue
        message = item.read(store, row.incarnation)
        if message.role == "user":
            number += 1
        message, order, seq = replace(message, turn=number), order + 1, seq + 1
        added.append(message)
        if is_later:
            record = task_record(order, None, [message])
            tasks[f"{LATER}{message.id}"] = contents.files.record(record, files)
        else:
            texts.append(contents.files.record(message, files))
        event = MessageAppended(
            message_id=message.id, hidden=message.hidden, seq=seq, time=time.time()
        )
        events.append((seq, event.to_json()))
        taking.append((item, item.receipt(number)))
    data = {digest: file.data for digest, file in files.items()}
    title = title_for(added)  # The store keeps any title that it has.
    write = Write(events=events, messages=texts, tasks=tasks, files=data, title=title, release=True)
    inbox.commit(write, taking)

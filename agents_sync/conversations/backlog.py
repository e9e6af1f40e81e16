"""Choosing which waiting turns to send to the queue, so that a backlog does not flood it.

Under `Limit(running=)` only the oldest few of an owner's turns can start, so only they are sent,
and each turn that ends or leaves the line sends the next. With no such limit, every turn already
has a message in the queue, and a sweep repeats only those that seem to be lost.
"""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile

from agents_sync._log import logger
from agents_sync.conversations import states
from agents_sync.limits.ledger import Allowance, Ledger
from agents_sync.store.base import Selection, Store, ThreadRow

#: A queue's message: a conversation's id and its tenant's.
Ids = tuple[str, str | None]
#: The time since which a turn has waited, followed by its `Ids`.
Waiting = tuple[float, str, str | None]

#: The owner of the sweeps' records. No tenant's id is blank.
_NO_TENANT = " "
_PAGE = 200
_MAX_REFUSED = 10_000


class Repeats:
    """One sweep's record of what has been sent for a backlog, which workers take oldest first.

    A turn gets one message when a sweep first finds it. It gets another if a later turn overtakes
    it, which shows that its own was lost. In case all were lost, each sweep also repeats one
    message from the end of the line.

    The record is kept in the store under the `line`'s name, since the next sweep may be in another
    process. It holds only digests. If it is deleted, or with no `line`, every turn is sent.
    """

    def __init__(self, store: Store, line: Sequence[str] | None) -> None:
        self._store = store
        self._key = _digest(line) if line else None
        #: How often each turn has been sent, by its digest and oldest first.
        self._sent: dict[str, int] = {}

    def choose(self, backlog: list[Waiting]) -> list[Waiting]:
        """Return the turns to send now. `backlog` has every waiting turn, oldest first."""
        if not (backlog and self._key):
            return backlog
        before = json.loads(self._store.saved_result(self._key) or "{}")
        turns = {_digest(each): each for each in backlog}
        sent = self._sent = {key: before.get(key, 0) for key in turns}
        overtaken = set(dropwhile(turns.__contains__, reversed(before)))
        chosen = [key for key in turns if not sent[key] or key in overtaken]
        chosen = chosen or [min(reversed(sent), key=sent.__getitem__)]
        for key in chosen:
            sent[key] += 1
        return [turns[key] for key in chosen]

    def save(self, *, were_sent: bool) -> None:
        """Store the record. Unless the chosen turns `were_sent`, the next sweep sends them all."""
        if self._key and self._sent:
            text = json.dumps(self._sent if were_sent else {})
            self._store.save_result(self._key, text, tenant_id=_NO_TENANT, user_id=None)


def _digest(values: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def worth_repeating(
    ledger: Ledger, repeats: Repeats, backlog: Iterable[tuple[float, ThreadRow]]
) -> Iterator[Ids]:
    """The messages that a sweep sends for turns that have waited since these times."""
    places: dict[tuple[str | None, str | None], dict[str, int]] = {}
    taken, unlimited = Counter[object](), []
    for since, row in backlog:
        if (owner := (row.tenant_id, row.user_id)) not in places:
            try:
                places[owner] = ledger.allowance(*owner).places
            except Exception:  # One tenant's faulty limit must not end everyone's sweep.
                logger.exception("The limits of tenant %r could not be read", row.tenant_id)
                places[owner] = {}
        if not places[owner]:
            unlimited.append((since, row.thread_id, row.tenant_id))
            continue
        taken[line := owner if "user" in places[owner] else row.tenant_id] += 1
        if taken[line] <= min(places[owner].values()):
            yield row.thread_id, row.tenant_id
    for _, thread_id, tenant_id in repeats.choose(unlimited):
        yield thread_id, tenant_id


def is_far_back(store: Store, allowance: Allowance, thread_id: str) -> bool:
    """Whether the owner's older turns will fill all its places. If so, this one is sent later."""
    by = "user" if "user" in allowance.places else "tenant"
    if not 0 < (places := allowance.places.get(by, 0)) <= _PAGE:
        return False
    oldest = [row.thread_id for row in store.thread_page(_queued(allowance, by), places)]
    return len(oldest) == places and thread_id not in oldest


def next_in_line(ledger: Ledger, allowance: Allowance) -> list[str]:
    """The queued conversations that may start, now that one of this owner's turns has ended."""
    store, places = ledger.store, allowance.places
    if not store.thread_page(_queued(allowance, "tenant" if "tenant" in places else "user"), 1):
        return []
    free, rows = ledger.free_places(allowance), []
    by = "user" if "user" in places else "tenant"
    if count := min(*free.values(), _PAGE):
        rows += store.thread_page(_queued(allowance, by), count)
    if by == "user" and free.get("tenant"):  # The oldest turns may all be those of full users.
        page = store.thread_page(_queued(allowance, "tenant"), _PAGE)
        firsts = {row.user_id: row for row in reversed(page)}
        rows += sorted(firsts.values(), key=lambda row: row.updated_at)[: places["tenant"]]
    return list(dict.fromkeys(row.thread_id for row in rows))


def _queued(allowance: Allowance, by: str) -> Selection:
    return states.UNFINISHED["queued"]._replace(
        all_tenants=False,
        tenant_id=allowance.tenant_id,
        user_id=allowance.user_id if by == "user" else ...,
    )


class WaitingForPlace:
    """The follow-ups, timers and interrupted turns for which this process's workers found no place.

    They are not among the queued turns, so `next_in_line` would let a backlog pass them for ever.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards _rows.
        self._rows: dict[Ids, str | None] = {}

    def add(self, row: ThreadRow) -> None:
        with self._lock:
            if len(self._rows) >= _MAX_REFUSED:  # A sweep still finds it.
                del self._rows[next(iter(self._rows))]
            self._rows[row.thread_id, row.tenant_id] = row.user_id

    def take(self, allowance: Allowance) -> list[str]:
        """Remove and return the first few that may fit in a place which this owner has freed."""
        places = allowance.places
        with self._lock:
            found = [
                ids
                for ids, user_id in self._rows.items()
                if ids[1] == allowance.tenant_id
                and ("tenant" in places or user_id == allowance.user_id)
            ][: max(places.values())]
            for ids in found:
                del self._rows[ids]
        return [thread_id for thread_id, _ in found]

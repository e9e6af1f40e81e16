"""Leaving out of a search what a store still holds, but no history shows.

That is what an unfinished edit replaces, which must stay stored in case a guardrail blocks the
edit, and the text of a regeneration that ended early. Few conversations have either.
"""

from agents_sync.conversations.contents import Contents
from agents_sync.conversations.records import read_head
from agents_sync.store import search
from agents_sync.store.base import Selection, Store, ThreadRow


def is_shown_match(store: Store, row: ThreadRow, selection: Selection) -> bool:
    """Whether a conversation that the store has selected also matches as its history shows it."""
    if not (selection.search or selection.rating):
        return True
    head = read_head(row.head)
    if not (head and (head.stopped_text if head.carried else head.replaces)):
        return True
    shown = [each for each in Contents(store, row, head).as_ended() if not each.hidden]
    text = search.folded(" ".join([row.title or "", *[each.text for each in shown]]))
    if not all(word in text for word in search.words(selection.search)):
        return False
    ids, ratings = {each.id for each in shown}, store.ratings(row.incarnation)
    return selection.rating in (None, *[ratings[id].value for id in ids & ratings.keys()])

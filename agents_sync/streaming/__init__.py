"""Delivers a run's events to iterators, listeners and `async for`.

The web and the command line use only the names below. They load lazily, since a script
needs few of them.
"""

from typing import TYPE_CHECKING

from agents_sync.lazy import lazy_names

if TYPE_CHECKING:
    from agents_sync.streaming.playback import Playback
    from agents_sync.streaming.stream import Stream
    from agents_sync.streaming.tape import PIECE, Cursor, Group, Wake
    from agents_sync.streaming.tape_cache import kept_tapes
    from agents_sync.streaming.views import Drafts
else:
    __getattr__ = lazy_names(
        __name__,
        Cursor="tape",
        Drafts="views",
        Group="tape",
        PIECE="tape",
        Playback="playback",
        Stream="stream",
        Wake="tape",
        kept_tapes="tape_cache",
    )

__all__ = [
    "PIECE",
    "Cursor",
    "Drafts",
    "Group",
    "Playback",
    "Stream",
    "Wake",
    "kept_tapes",
]

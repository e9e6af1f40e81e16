"""Fewer writes for tokens that come faster than a screen can show them."""

from collections.abc import Sequence

from agents_sync.streaming import PIECE
from agents_sync.web.sse.frames import Frame, Json

#: The time between two writes of fast tokens, and so the most that any frame is delayed.
GAP_SECONDS = 0.01


class Pace:
    """Decides when one response may next write.

    A write costs as much as reading several tokens does. So while a model call's tokens come less
    than `GAP_SECONDS` apart, the response rests after each write, and they share the next one.
    """

    def __init__(self) -> None:
        #: The response should take no frames before this time.
        self.rests_until = 0.0
        self._series: Json | None = None
        self._wrote_at = 0.0

    def note(self, frames: Sequence[Frame], now: float) -> None:
        """Record that the response is about to write these frames."""
        is_more_text = len(frames) == 1 and frames[0].data is self._series
        count = len(frames[0].texts or ()) if is_more_text else 0
        # A response that has a whole piece, or several frames, may be catching up.
        if count < PIECE and now - self._wrote_at < count * GAP_SECONDS:
            self.rests_until = now + GAP_SECONDS
        self._series, self._wrote_at = frames[-1].data if frames else None, now

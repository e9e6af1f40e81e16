"""One process's end of the relay."""

from collections.abc import Callable, Iterable

from agents_sync.conversations.relay.flusher import Flusher
from agents_sync.conversations.relay.merging import MergingFeed
from agents_sync.conversations.relay.reader import Reader
from agents_sync.errors import ConfigurationError
from agents_sync.store.base import Claim
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.feed import Feed
from agents_sync.streaming.mailbox import Mailbox

#: The longest that an erasure, or closing, waits for Redis.
WAIT_SECONDS = 1.0

_EVERY_FENCE = 2**53


class Relay:
    """Carries live events. It connects on first use, and never raises if Redis fails."""

    def __init__(self, url: str) -> None:
        try:
            from agents_sync.conversations.relay.streams import Streams
        except ImportError as error:
            raise ConfigurationError(
                "A relay needs redis-py. Install this package's `redis` extra, or run: "
                'pip install "redis[hiredis]"'
            ) from error
        self._streams = Streams(url)
        self._flusher = Flusher(self._streams)
        self._reader = Reader(self._streams)

    def publish(self, claim: Claim, run_id: str, broadcaster: Broadcaster) -> None:
        """Send a run's live events, until `finish`. This does not block."""
        self._flusher.add(claim.thread.incarnation, claim.fence, run_id, broadcaster)

    def finish(self, run_id: str, *, erase: bool) -> None:
        """Send the run's last events, or erase the conversation's text. This does not block."""
        self._flusher.finish(run_id, erase)

    def feed(self, mailbox: Mailbox, read_log: Callable[[], object]) -> Feed:
        """A follower's feed. It calls `read_log` when it learns that the thread's log has grown."""
        return MergingFeed(mailbox, self._reader.want, read_log)

    def erase(self, incarnations: Iterable[str], fence: int = _EVERY_FENCE) -> None:
        """Remove the text of these threads' runs up to `fence`, and refuse any more of it.

        This waits briefly for Redis. If that fails, it is tried again until the text has expired.
        """
        self._flusher.erase(incarnations, fence)
        self.flush()

    def flush(self) -> None:
        """Wait briefly for what there is to be sent."""
        self._flusher.flush(WAIT_SECONDS)

    def close(self) -> None:
        self._flusher.close()
        self._reader.close()
        self.flush()
        self._streams.disconnect()

"""Listening for other processes' commits, on a connection and a thread of its own.

The store starts a listener for its first watcher, and stops it after its last. Until then the
thread outlives any failure. While it cannot listen, it wakes the watchers so that they poll.
"""

import selectors
import socket
import threading
from contextlib import closing, suppress

from agents_sync._concurrency.patience import give_up_when
from agents_sync.store.postgres.connection import Error, RawConnection
from agents_sync.store.postgres.notifier import CHANNEL
from agents_sync.store.postgres.server import Server
from agents_sync.store.watchers import Watcher, log

_POLL_SECONDS = 0.25
_PROBE_SECONDS = 1.0
_HEARTBEAT_SECONDS = 5.0


class Listener:
    def __init__(self, server: Server, changed: Watcher) -> None:
        self._server = server
        self._changed = changed
        self._stopped = threading.Event()
        # A byte sent through this pair wakes the thread from its wait on the server's socket.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="agents_sync-listen", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._wake_reader.close()
            self._wake_writer.close()
            raise

    def stop(self) -> None:
        """Call once. Does not block."""
        self._stopped.set()
        with self._wake_writer, suppress(OSError):
            self._wake_writer.send(b".")  # Closing is not enough: a forked child may have a copy.

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(1)  # If it is connecting, it ends when that does.

    def _run(self) -> None:
        can_listen, first = True, True
        with self._wake_reader, give_up_when(self._stopped.is_set):
            while not self._stopped.is_set():
                try:
                    if not first:
                        self._changed(None)  # Watchers also learn this way that the store is down.
                    can_listen = can_listen and self._listen()
                except Error as error:
                    log.info("Will listen again. %s", self._server.explain(error))
                except BaseException as error:  # Such as having no file descriptor left.
                    log.warning("Will listen again after %r.", error)
                first = False
                self._stopped.wait(_POLL_SECONDS)

    def _listen(self) -> bool:
        """Listen until stopped. Return False at once if a pooler makes that impossible."""
        with (
            closing(self._server.connect_raw()) as connection,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(connection.fileno(), selectors.EVENT_READ)
            selector.register(self._wake_reader, selectors.EVENT_READ)
            if connection.pooled and not self._hears_probe(connection, selector):
                log.info("LISTEN does not work through this pooler, so watchers will poll.")
                return False
            connection.add_notify_handler(lambda notice: self._changed(notice.payload))
            connection.execute(f"LISTEN {CHANNEL}")
            self._changed(None)  # Whatever came before this was missed.
            while not self._stopped.is_set():
                connection.pgconn.consume_input()
                while notice := connection.pgconn.notifies():
                    self._changed(notice.extra.decode())
                if not selector.select(_HEARTBEAT_SECONDS):
                    connection.execute(f"LISTEN {CHANNEL}")  # Raises if the server has hung.
        return True

    def _hears_probe(self, connection: RawConnection, selector: selectors.BaseSelector) -> bool:
        """Whether a notification gets through, as it does when the pooler is in session mode.

        The probe has its own channel, since in transaction mode the LISTEN stays behind on a
        server connection that the pooler gives to other clients.
        """
        self._changed(None)
        connection.execute(f"LISTEN {CHANNEL}_probe")
        with closing(self._server.connect_raw()) as sender:
            sender.execute(f"NOTIFY {CHANNEL}_probe")
        selector.select(_PROBE_SECONDS)
        connection.pgconn.consume_input()
        heard = connection.pgconn.notifies() is not None
        connection.execute(f"UNLISTEN {CHANNEL}_probe")
        return heard

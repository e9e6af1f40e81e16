"""LISTEN, on a connection and a thread of its own.

The store starts one for its first watcher, and stops it after its last.
"""

import selectors
import socket
import threading
from contextlib import closing, suppress

from agents_sync.store.postgres_connection import Error, Server
from agents_sync.store.watchers import Watcher, log


class Listener:
    def __init__(self, server: Server, channel: str, changed: Watcher) -> None:
        self._server = server
        self._channel = channel
        self._changed = changed
        self._stopped = threading.Event()
        # Wakes the thread from its wait on the server's socket.
        self._bell, self._ringer = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="agents_sync-listen", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Call once. Does not block."""
        self._stopped.set()
        with self._ringer, suppress(OSError):
            self._ringer.send(b".")  # Closing is not enough: a forked child may have a copy.

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(1)  # If it is connecting, it ends when that does.

    def _run(self) -> None:
        with self._bell:
            while not self._stopped.is_set():
                try:
                    self._listen()
                except Error as error:
                    log.info("Will listen again. %s", self._server.explain(error))
                    # Watchers read for themselves meanwhile, and so learn if the store is down.
                    self._changed(None)
                    self._stopped.wait(0.25)

    def _listen(self) -> None:
        with closing(self._server.dial()) as connection, selectors.DefaultSelector() as selector:
            connection.execute(f"LISTEN {self._channel}".encode())
            self._changed(None)  # Whatever came before this was missed.
            selector.register(connection.fileno(), selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            while not self._stopped.is_set():
                connection.pgconn.consume_input()
                while notice := connection.pgconn.notifies():
                    self._changed(notice.extra.decode())
                selector.select()

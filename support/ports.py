"""Loopback ports for servers that cannot be handed a socket, or that restart on the same port."""

import socket
from contextlib import suppress

# The system gives out ports from 32768 up, to any process that connects or binds to port 0.
_PORTS = range(20000, 32768)
_reservations = []


def free_port():
    """A TCP port that no other test run is given until this process ends.

    The UDP port of the same number is held as a lock.
    """
    for port in _PORTS:
        lock = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError), socket.socket() as probe:
            lock.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            _reservations.append(lock)
            return port
        lock.close()
    raise AssertionError("No port is free.")

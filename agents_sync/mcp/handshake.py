"""Finding out which revision of the protocol a server speaks."""

from contextlib import suppress

from agents_sync.mcp.channel import Channel
from agents_sync.mcp.failures import Failure, Refused, TimedOut
from agents_sync.mcp.protocol import (
    HANDSHAKE_VERSIONS,
    STATELESS_VERSION,
    UNSUPPORTED_VERSION,
    Json,
    initialize_params,
    object_at,
    result_of,
    stateless_meta,
)
from agents_sync.mcp.request import Deadline, Request

_DISCOVER_SECONDS = 10.0  # Some older servers never answer a method that they do not know.


def negotiate(channel: Channel, deadline: Deadline) -> None:
    """Try the stateless revision, and then the handshake, which sets `channel.version`."""
    with suppress(TimedOut, Refused):
        response = discover(channel, deadline.first_half(_DISCOVER_SECONDS))
        if STATELESS_VERSION in _versions_offered(response):
            response = discover(channel, deadline)
        if STATELESS_VERSION in _list(object_at(response, "result").get("supportedVersions")):
            return
    initialize(channel, deadline)


def discover(channel: Channel, deadline: Deadline) -> Json:
    message = {"method": "server/discover", "params": {"_meta": stateless_meta()}}
    return channel.request(Request(message, deadline))


def initialize(channel: Channel, deadline: Deadline) -> None:
    message = {"method": "initialize", "params": initialize_params()}
    response = channel.request(Request(message, deadline))
    if STATELESS_VERSION in (offered := _versions_offered(response)):
        return  # The server was only slow to start, and our first request settled the revision.
    result = {} if offered else result_of(response, "initialize")
    if (version := result.get("protocolVersion")) not in HANDSHAKE_VERSIONS:
        raise Failure(
            "speaks another revision of the protocol",
            ", ".join(map(str, offered or [version])),
            f"This client speaks {HANDSHAKE_VERSIONS[-1]} to {STATELESS_VERSION}.",
        )
    channel.version = version
    channel.notify(Request({"method": "notifications/initialized"}, deadline))


def _versions_offered(response: Json) -> list[object]:
    """The revisions that a server names when it refuses ours."""
    error = object_at(response, "error")
    refused = error.get("code") == UNSUPPORTED_VERSION
    return _list(object_at(error, "data").get("supported")) if refused else []


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []

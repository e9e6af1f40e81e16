"""The relay's Redis commands. This module is imported on first use.

Each run has a stream, `agents_sync:<incarnation>:<run id>`. The hash `agents_sync:<incarnation>`
lists a conversation's streams, and has the fence up to which its runs' text was erased. Writing
checks that fence, so a run that has yet to hear of an erasure cannot bring its text back.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from agents_sync.conversations.relay.entries import RUNNING_SECONDS
from agents_sync.errors import ConfigurationError

#: A stream keeps about this many of its latest entries.
ENTRIES = 20_000
TIMEOUT_SECONDS = 2.0

_PREFIX = "agents_sync:"

# All entries come as the lines of one argument, since redis-py takes longer to pack an argument
# than we take to make an entry. A stream that exists has not been erased, so most need one command.
_WRITE = f"""
local line = '(%S+) (%S+) (%d+) (%d+) (%C+)'
for incarnation, run, fence, seconds, entry in string.gmatch(ARGV[1], line) do
    local index = '{_PREFIX}' .. incarnation
    local stream = index .. ':' .. run
    local added = seconds == '0' and
        redis.call('XADD', stream, 'NOMKSTREAM', 'MAXLEN', '~', {ENTRIES}, '*', 'e', entry)
    if not added and tonumber(fence) > tonumber(redis.call('HGET', index, 'erased') or -1) then
        redis.call('HSET', index, stream, fence)
        redis.call('EXPIRE', index, {RUNNING_SECONDS})
        redis.call('XADD', stream, 'MAXLEN', '~', {ENTRIES}, '*', 'e', entry)
        redis.call('EXPIRE', stream, seconds == '0' and {RUNNING_SECONDS} or seconds)
    end
end
"""

_ERASE = f"""
for i, index in ipairs(KEYS) do
    local fields, fence = redis.call('HGETALL', index), tonumber(ARGV[i])
    for j = 1, #fields, 2 do
        if fields[j] ~= 'erased' and tonumber(fields[j + 1]) <= fence then
            redis.call('DEL', fields[j])
            redis.call('HDEL', index, fields[j])
        end
    end
    if fence > tonumber(redis.call('HGET', index, 'erased') or -1) then
        redis.call('HSET', index, 'erased', ARGV[i])
    end
    redis.call('EXPIRE', index, {RUNNING_SECONDS})
end
"""

RunKey = tuple[str, str]  # An incarnation and a run's id.


class Streams:
    """A Redis client. Each method is one round trip, and raises if Redis fails or times out."""

    def __init__(self, url: str) -> None:
        scheme, separator, rest = url.strip().partition("://") if type(url) is str else ("",) * 3
        try:
            options: dict[str, Any] = {
                "socket_timeout": TIMEOUT_SECONDS,
                "socket_connect_timeout": TIMEOUT_SECONDS,
                **parse_url(scheme.lower() + separator + rest),  # type: ignore[no-untyped-call]
                "retry": Retry(NoBackoff(), 0),
                "protocol": 2,
                "decode_responses": True,
            }
            if isinstance(required := options.get("ssl_cert_reqs"), str):  # Celery's spelling
                options["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
            self._pool = redis.ConnectionPool(**options)
            self._pool.connection_class(**self._pool.connection_kwargs)  # Checks the options.
        except (ValueError, TypeError, redis.RedisError):
            # The cause would repeat part of the URL, which may hold a password.
            raise ConfigurationError(
                "relay is a URL that redis-py takes, such as redis://localhost:6379/0, "
                "rediss://:password@host:6380/0 or unix:///run/redis.sock."
            ) from None
        self._client = redis.Redis(connection_pool=self._pool)
        # Making dicts of the entries would cost more than all else that is done with them.
        self._client.set_response_callback("XREAD", lambda reply, **options: reply or [])
        self._write = self._client.register_script(_WRITE)
        self._erase = self._client.register_script(_ERASE)

    def write(self, entries: Iterable[tuple[str, str, int, int, str]]) -> None:
        """Append entries, each given as `(incarnation, run id, fence, lifetime, entry)`.

        A lifetime of 0 leaves the stream's as it is. An entry is printable ASCII.
        """
        lines = [f"{_word(key)} {run} {fence} {life} {e}" for key, run, fence, life, e in entries]
        self._write([], ["\n".join(lines)])

    def erase(self, fences: Mapping[str, int]) -> None:
        """For each incarnation, remove and refuse the entries of its runs up to a fence."""
        self._erase([_PREFIX + _word(each) for each in fences], list(fences.values()))

    def read(self, cursors: Mapping[RunKey, str]) -> dict[RunKey, tuple[str, list[str]]]:
        """For each run that has entries after its cursor: its next cursor, and the entries.

        The first cursor is "0".
        """
        runs = {f"{_PREFIX}{_word(run[0])}:{run[1]}": run for run in cursors}
        found: Any = self._client.xread({key: cursors[run] for key, run in runs.items()})
        return {
            runs[key]: (entries[-1][0], [fields[1] for _, fields in entries])
            for key, entries in found
        }

    def disconnect(self) -> None:
        """Close the connections that are not in use. A later call opens another."""
        self._pool.disconnect(inuse_connections=False)


@lru_cache(maxsize=4096)
def _word(incarnation: str) -> str:
    """Quote an incarnation for use in a key, since a custom store may put anything in one."""
    return quote(incarnation, safe="")

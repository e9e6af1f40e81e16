"""All that is said to Redis. Imported on first use.

Each run has a stream, `agents_sync:<incarnation>:<run id>`. The hash `agents_sync:<incarnation>`
lists a thread's streams, and has the fence up to which its runs' text was erased. Writing checks
that fence, so a run that has yet to hear of an erasure cannot bring its text back.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from agents_sync.errors import ConfigurationError

#: A stream is kept this long after its latest entry, and this long after its run has ended.
RUNNING_SECONDS = 600
ENDED_SECONDS = 60
#: A stream keeps about this many of its latest entries.
ENTRIES = 20_000
TIMEOUT_SECONDS = 2.0

_WRITE = f"""
for i = 1, #KEYS / 2 do
    local index, stream, fence = KEYS[2 * i - 1], KEYS[2 * i], tonumber(ARGV[3 * i - 2])
    if fence > tonumber(redis.call('HGET', index, 'erased') or -1) then
        redis.call('HSET', index, stream, fence)
        redis.call('EXPIRE', index, {RUNNING_SECONDS})
        redis.call('XADD', stream, 'MAXLEN', '~', {ENTRIES}, '*', 'e', ARGV[3 * i])
        redis.call('EXPIRE', stream, ARGV[3 * i - 1])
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

Run = tuple[str, str]  # An incarnation and a run's id.


class Streams:
    """Each method is one round trip. It raises if Redis fails, or is silent for the time-out."""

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
            self._pool = redis.ConnectionPool(**options)
            self._pool.connection_class(**self._pool.connection_kwargs)  # Checks the options.
        except (ValueError, TypeError):
            # The cause would repeat part of the URL, which may hold a password.
            raise ConfigurationError(
                "relay is a URL that redis-py takes, such as redis://localhost:6379/0, "
                "rediss://:password@host:6380/0 or unix:///run/redis.sock."
            ) from None
        self._client = redis.Redis(connection_pool=self._pool)
        self._write = self._client.register_script(_WRITE)
        self._erase = self._client.register_script(_ERASE)

    def write(self, entries: Iterable[tuple[Run, int, str, bool]]) -> None:
        """Each entry comes with its run, the run's fence, and whether it is the run's last."""
        keys: list[str] = []
        values: list[str | int] = []
        for run, fence, entry, last in entries:
            keys += (_key(run[0]), _key(*run))
            values += (fence, ENDED_SECONDS if last else RUNNING_SECONDS, entry)
        self._write(keys, values)

    def erase(self, fences: Mapping[str, int]) -> None:
        """For each incarnation, remove and refuse the entries of its runs up to a fence."""
        self._erase(list(map(_key, fences)), list(fences.values()))

    def read(self, cursors: Mapping[Run, str]) -> dict[Run, tuple[str, list[str]]]:
        """For each run that has entries after its cursor: its next cursor, and the entries.

        The first cursor is "0".
        """
        runs = {_key(*run): run for run in cursors}
        found: Any = self._client.xread({key: cursors[run] for key, run in runs.items()})
        return {
            runs[key]: (entries[-1][0], [fields["e"] for _, fields in entries])
            for key, entries in found
        }

    def disconnect(self) -> None:
        """Close the connections that are not in use. A later call opens another."""
        self._pool.disconnect(inuse_connections=False)


def _key(*parts: str) -> str:
    return ":".join(("agents_sync", *parts))

"""Reading a PostgreSQL URL as libpq or SQLAlchemy writes it. No message repeats a value of it."""

import re
from contextlib import suppress
from typing import Any

from psycopg import Error
from psycopg.conninfo import conninfo_to_dict

from agents_sync.errors import ConfigurationError

# libpq takes a password to end at its first @ or /, and would quote the rest as a host or database.
_URL = re.compile(r"postgres(?:ql)?(\+\w+)?://((?:[^@/]*@)?[^@?]*)(?:\?(.*))?", re.IGNORECASE)
# asyncpg's names for libpq's options, and those that only tune SQLAlchemy's driver.
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_IGNORED = ("async_fallback", "prepared_statement_cache_size", "statement_cache_size")
_SSL_MODES = {"true": "require", "false": "disable"}


def options_in(url: str) -> dict[str, Any]:
    """The URL as libpq's options."""
    if match := _URL.fullmatch(url.strip()):
        address = f"postgresql://{match[2]}".replace(" ", "%20")
        if _parsed(address) is not None:
            query = _query(match[3] or "", plus_is_space=bool(match[1]))
            if (options := _parsed(f"{address}?{query}")) is not None:
                return options
            for name in re.findall(r"(?:^|&)([a-z_]+)=", query):
                if _parsed(f"postgresql://?{name}=1") is None:
                    raise ConfigurationError(
                        f"The PostgreSQL URL has the option {name!r}, which libpq does not know."
                    )
    raise ConfigurationError(
        "The PostgreSQL URL is malformed, or has an option that libpq does not know. Write "
        "postgresql://user:password@host:5432/database, with any @ / ? or % in the "
        "password percent-encoded (@ is %40)."
    )


def _query(given: str, plus_is_space: bool) -> str:
    """The query in libpq's spelling. SQLAlchemy writes a space as +, and repeats `host=`."""
    pairs, hosts = [], []
    for pair in filter(None, given.split("&")):
        name, _, value = pair.partition("=")
        if plus_is_space or name == "options":
            value = value.replace("+", "%20")
        if name == "ssl":
            value = _SSL_MODES.get(value.lower(), value)
        if name == "host":
            hosts.append(value)
        elif name not in _IGNORED:
            pairs.append(f"{_RENAMED.get(name, name)}={value}")
    with_ports = [re.fullmatch(r"(?i)([\w.-]+)(?::|%3A)(\d+)", host) for host in hosts]
    if any(with_ports):
        hosts = [found[1] if found else host for host, found in zip(hosts, with_ports, strict=True)]
        pairs.append("port=" + ",".join([found[2] if found else "" for found in with_ports]))
    if hosts:
        pairs.append("host=" + ",".join(hosts))
    return "&".join(pairs)


def _parsed(url: str) -> dict[str, Any] | None:
    """The URL's options, or `None` if libpq refuses it. libpq's error would quote the password."""
    with suppress(Error, UnicodeError):
        options = conninfo_to_dict(url)
        numbers = f"{options.get('port', '')}:{options.get('connect_timeout', 0)}"
        if re.fullmatch(r"[\d,]*:-?\d+", numbers):
            return options
    return None

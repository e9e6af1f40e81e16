"""JSON-RPC messages, and the protocol's revisions.

Revisions up to 2025-11-25 start with an `initialize` handshake, and keep state in a session.
From 2026-07-28 there is no handshake, and every request carries the revision in its `_meta`.
"""

import json
import math
import re
from typing import Any

from agents_sync._version import VERSION
from agents_sync.mcp.failures import Failure

Json = dict[str, Any]

STATELESS_VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

METHOD_NOT_FOUND = -32601
UNSUPPORTED_VERSION = -32022

MAX_MESSAGE_BYTES = 32 * 2**20  # Room for the largest `File` in base64.

_CLIENT_INFO = {"name": "agents_sync", "version": VERSION}
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode


def encode(message: Json) -> bytes:
    """One line of ASCII, without its line end."""
    return _encode({"jsonrpc": "2.0", **message}).encode()


def decode(text: str) -> list[Json]:
    """The messages in `text`, which are several only in a batch. Other text gives none.

    Two things that stores and providers refuse are replaced: the NaN that Python servers write, and
    the lone surrogate that JavaScript makes by cutting a string.
    """
    try:
        value = _decode(text.removeprefix("\ufeff"))
        if _ESCAPED_SURROGATE.search(text):
            value = _decode(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return []
    batch = value if isinstance(value, list) else [value]
    return [each for each in batch if isinstance(each, dict) and each.get("jsonrpc") == "2.0"]


def is_broken_message(line: str) -> bool:
    """Whether a line that holds no message was meant as one. A JSON log line may quote one."""
    if not (line.startswith("{") and '"jsonrpc"' in line):
        return False
    try:
        return "jsonrpc" in _decode(line)
    except (ValueError, RecursionError):
        return True


def object_at(value: object, key: str) -> Json:
    """`value[key]` if both are objects, or else an empty one. Servers may send any shape."""
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, dict) else {}


def error_text(response: Json) -> str:
    error = object_at(response, "error")
    return f"{error.get('message') or 'Error'} (code {error.get('code')})"


def result_of(response: Json, method: str) -> Json:
    if response.get("error") is not None:
        raise Failure(f"refused {method}", error_text(response))
    if not isinstance(result := response.get("result"), dict):
        raise Failure(f"sent a malformed reply to {method}", json.dumps(response))
    if (kind := result.get("resultType")) not in (None, "complete", "input_required"):
        raise Failure(f"replied to {method} with a result of an unknown type", json.dumps(kind))
    return result


def too_large() -> Failure:
    return Failure(f"sent a message over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")


def initialize_params() -> Json:
    return {
        "protocolVersion": HANDSHAKE_VERSIONS[0],
        "capabilities": {"elicitation": {"form": {}}},
        "clientInfo": _CLIENT_INFO,
    }


def stateless_meta() -> Json:
    return {
        VERSION_KEY: STATELESS_VERSION,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}, "url": {}}},
        "io.modelcontextprotocol/clientInfo": _CLIENT_INFO,
    }

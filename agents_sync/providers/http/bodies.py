"""The JSON body of a request."""

import json
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from agents_sync.errors import ConfigurationError


class Json(NamedTuple):
    """A field of a body that has been serialised already."""

    text: bytes


def json_copy(name: str, value: Any) -> Any:
    """A deep copy of the setting called `name`, which must be plain JSON."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{name} must be plain JSON: {error}.") from error


def serialised(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except PydanticSerializationError:  # Lone surrogates, as in an undecodable file name.
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def joined(items: list[bytes]) -> Json:
    """A list, from the JSON of its items. One entry may have several, with commas between."""
    return Json(b"[%s]" % b",".join(items))


def payload(body: dict[str, Any]) -> bytes:
    """A body's JSON. Each field that is `Json` goes in as it is."""
    rest = serialised({name: value for name, value in body.items() if type(value) is not Json})
    # A body can be large, so it is copied only once.
    pieces: list[bytes | memoryview] = [memoryview(rest)[:-1], b"}"]
    for name, value in body.items():
        if type(value) is Json:
            comma = b"" if rest == b"{}" and len(pieces) == 2 else b","
            pieces[-1:-1] = [b'%s"%s":' % (comma, name.encode()), value.text]
    return b"".join(pieces)


def merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """`extra` laid over `body`, object by object. `None` removes a field.

    A list replaces a list, except that `tools` and `include` are added to the request's own.
    """
    result = body | extra
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(body.get(key), dict):
            result[key] = merged(body[key], value)
        elif isinstance(value, list) and key in ("tools", "include"):
            result[key] = [*(body.get(key) or ()), *value]
    return present(result)


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}

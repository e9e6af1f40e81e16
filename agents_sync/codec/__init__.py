"""Values to and from JSON: users' types through pydantic, our own through dataclasses-json.

Both libraries are imported on first use.
"""

from agents_sync.codec.forms import alternatives, description_in, type_name, typed_dicts_admitted
from agents_sync.codec.plain import Record, Storable, decode, encode, jsonable, to_text
from agents_sync.codec.typed import Codec, clip, codec_for, explain, first_line

__all__ = [
    "Codec",
    "Record",
    "Storable",
    "alternatives",
    "clip",
    "codec_for",
    "decode",
    "description_in",
    "encode",
    "explain",
    "first_line",
    "jsonable",
    "to_text",
    "type_name",
    "typed_dicts_admitted",
]

"""Finding the encoding of a text file."""

import re

from agents_sync.conversion.formats import Unreadable

# What editors, Windows and Excel save. With every encoding to choose from, short files are misread.
_ENCODINGS = (
    "ascii",
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("gb18030", "cp932", "cp949", "big5", "mac_roman", "cp850"),
)
# Coloured logs and old exports have these control codes, which chardet takes for binary data.
_CONTROLS = bytes.maketrans(b"\x01\a\b\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 9)
# Fields in plain ASCII say nothing about the encoding, and would outweigh the few that do.
_ASCII_FIELDS = re.compile(rb"(?<![^\t\n,;])(?:[^\t\n,;\x80-\xff]*+[\t\n,;])++")
#: In chardet's confidence: how far the likeliest encoding must lead, and the commonest's start.
_LEAD = 0.005
_HEAD_START: dict[str | None, float] = {"cp1252": 0.015}


def detected(data: bytes) -> str | None:
    """The encoding, or None if `data` is not text. Raises `Unreadable` if it is ambiguous."""
    import chardet

    sample = data if b"\0" in data else _ASCII_FIELDS.sub(b"", data)  # UTF-16 must stay whole.
    guesses = chardet.detect_all(
        sample.translate(_CONTROLS),
        ignore_threshold=True,
        max_bytes=len(data),
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    scores = {e["encoding"]: e["confidence"] + _HEAD_START.get(e["encoding"], 0) for e in guesses}
    best = max(scores, key=scores.__getitem__)
    close = [name for name in scores if name and scores[name] > scores[best] - _LEAD]
    if len({sample.decode(name, "replace") for name in close}) > 1:
        raise Unreadable(
            "has too little outside ASCII to tell its encoding, which could be "
            f'{" or ".join(close[:3])}. Save it as UTF-8, which Excel calls "CSV UTF-8".'
        )
    return best


def encoding_of(data: bytes, given: str | None) -> str | None:
    """The encoding that decodes all of `data`: the one given, or else the one detected."""
    encoding = given or detected(data)
    try:
        if encoding:
            data.decode(encoding)
    except (LookupError, ValueError):
        raise Unreadable(f"is not text in the encoding {encoding!r}. Save it as UTF-8.") from None
    return encoding

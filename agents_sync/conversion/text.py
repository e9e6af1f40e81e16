"""Finding the encoding of a text file."""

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


def detected(data: bytes) -> str | None:
    """The likeliest encoding, or None if `data` is not text."""
    import chardet

    return chardet.detect(
        data.translate(_CONTROLS),
        max_bytes=len(data),
        include_encodings=_ENCODINGS,
        compat_names=False,
    )["encoding"]


def encoding_of(data: bytes, given: str | None) -> str | None:
    """The encoding that decodes all of `data`: the one given, or else the one detected."""
    encoding = given or detected(data)
    try:
        if encoding:
            data.decode(encoding)
    except (LookupError, ValueError):
        raise Unreadable(f"is not text in the encoding {encoding!r}. Save it as UTF-8.") from None
    return encoding

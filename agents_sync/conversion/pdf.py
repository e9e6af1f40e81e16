"""Checking that a PDF can be opened. Providers read its content themselves."""

from io import BytesIO

from agents_sync.conversion.formats import password_protected


def check(data: bytes) -> None:
    """Refuse a PDF that needs a password. One that only restricts printing or copying passes."""
    if b"/Encrypt" not in data:
        return
    try:
        from pypdf import PdfReader
    except ImportError:  # Most encrypted PDFs open with no password, so the provider decides.
        return
    reader = PdfReader(BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise password_protected()

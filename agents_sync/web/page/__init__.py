"""The chat page: what an application can set, and the files in `static/`, served."""

from agents_sync.web.page.files import PageFiles
from agents_sync.web.page.options import Page

__all__ = ["Page", "PageFiles"]

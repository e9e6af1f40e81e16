"""The chat: what an application can set, the HTML that places it, and the files in `static/`."""

from agents_sync.web.page.markup import chat_markup
from agents_sync.web.page.options import Page

__all__ = ["Page", "chat_markup"]

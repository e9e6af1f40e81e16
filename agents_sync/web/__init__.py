"""Runs as server-sent events. The adapters are `agents_sync.web.flask` and `.django`."""

from agents_sync.web.owner import Owner
from agents_sync.web.page import Page
from agents_sync.web.replies import Refuse
from agents_sync.web.reveal import Reveal

__all__ = ["Owner", "Page", "Refuse", "Reveal"]

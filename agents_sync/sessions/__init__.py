"""A run as its caller holds it. This joins the kernel, which runs it, to `streaming`."""

from agents_sync.sessions.recording import Progress, Recording
from agents_sync.sessions.session import Session

__all__ = ["Progress", "Recording", "Session"]

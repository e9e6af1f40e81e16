from agents_sync.events.usage import Usage

__all__ = ["Usage"]

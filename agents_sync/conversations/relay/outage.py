"""Logs a failure of Redis once, however many calls it spoils."""

from agents_sync._log import logger


class Outage:
    def __init__(self, action: str) -> None:
        self._action = action
        self.active = False

    def begin(self, error: Exception) -> None:
        if not self.active:
            self.active = True
            logger.warning(
                "The relay cannot %s Redis. Runs go on, but followers may miss live events. %s: %s",
                self._action,
                type(error).__name__,
                error,
            )

    def end(self) -> None:
        if self.active:
            self.active = False
            logger.info("The relay can %s Redis again.", self._action)

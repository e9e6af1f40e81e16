"""Django's active time zone and language, which a new thread or task does not inherit."""

import sys
from collections.abc import Callable


def capture() -> Callable[[], None]:
    """A function that activates the caller's, wherever it is called. This never imports Django."""
    conf = sys.modules.get("django.conf")
    if not (hasattr(conf, "settings") and conf.settings.configured):  # type: ignore[union-attr]
        return lambda: None
    from django.utils import timezone, translation

    zone, language = timezone.get_current_timezone(), translation.get_language()

    def activate() -> None:
        if timezone.get_current_timezone() != zone:
            timezone.activate(zone)
        if language and translation.get_language() != language:
            translation.activate(language)

    return activate

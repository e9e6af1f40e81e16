"""Fields that behave alike on every database, and the conversion of the store's times."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.db import models

if TYPE_CHECKING:
    _CharField = models.CharField[Any, Any]
    _TextField = models.TextField[Any, Any]
else:
    _CharField, _TextField = models.CharField, models.TextField

_LATEST_TIME = 2.5e11  # In the year 9892, which every database and time zone can hold.


def _exact(parameters: Any, connection: Any) -> Any:
    """Choose a binary collation. MariaDB's default ignores case, accents and trailing spaces."""
    if connection.vendor == "mysql":
        mariadb = connection.mysql_is_mariadb
        parameters["collation"] = "utf8mb4_nopad_bin" if mariadb else "utf8mb4_0900_bin"
    return parameters


class IdField(_CharField):
    """An id, which is compared exactly and sorted by its code points."""

    def db_parameters(self, connection: Any) -> Any:
        parameters = _exact(super().db_parameters(connection), connection)
        return parameters | {"collation": "C"} if connection.vendor == "postgresql" else parameters


class UnicodeField(_TextField):
    """Text in any script, whatever the database's default character set is."""

    def db_parameters(self, connection: Any) -> Any:
        return _exact(super().db_parameters(connection), connection)


def moment(seconds: float) -> datetime:
    """A Unix time as the project's `DateTimeField`s take it."""
    seconds = min(max(seconds, 0), _LATEST_TIME)
    return datetime.fromtimestamp(seconds, UTC if settings.USE_TZ else None)

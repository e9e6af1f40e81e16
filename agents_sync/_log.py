"""The library's one logger."""

import logging

logger = logging.getLogger("agents_sync")

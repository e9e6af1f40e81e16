"""The provider's own search of the web."""

import re
from collections.abc import Sequence

from agents_sync.checks import check_limit, check_list
from agents_sync.errors import ConfigurationError
from agents_sync.frozen import frozen

#: The name of a provider's search, in requests and in `Reveal(arguments=)`.
SEARCH_NAME = "web_search"


@frozen(slots=True, kw_only=True)
class WebSearch:
    """Put one in `tools=` to let the model use its provider's own web search.

    The provider searches within a model call, so approvals and tool middleware do not apply.
    `max_uses` limits the searches in one call. `allowed_domains` limits the sites.
    """

    max_uses: int | None = None
    allowed_domains: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.max_uses is not None:
            check_limit("max_uses", self.max_uses)
        if self.allowed_domains is not None:
            given = check_list("allowed_domains", self.allowed_domains, str)
            # Providers take a domain with no scheme.
            domains = tuple([re.sub(r"^https?://|/$", "", each.strip()) for each in given])
            if not (domains and all(domains)):
                raise ConfigurationError(
                    "allowed_domains must name some, such as ['python.org']. Leave it out for all."
                )
            object.__setattr__(self, "allowed_domains", domains)

"""A server's URL and the connections to it, which hold no credentials and serve every tenant."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from agents_sync.mcp.failures import Failure
from agents_sync.model import CancelToken
from agents_sync.providers.faults import Fault
from agents_sync.providers.http.connection import HttpResponse
from agents_sync.providers.http.transport import Transport
from agents_sync.providers.settings import checked_url

#: How long the server gets to take a message that nobody waits for, such as a cancellation.
BRIEF_SECONDS = 2.0

_HEADERS = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
_IF_DOWN = "Check the URL, and that the server is running."


class Endpoint:
    def __init__(self, url: str, timeout: float, ca_bundle: str | os.PathLike[str] | None) -> None:
        parts = checked_url("An MCP server's URL", url)
        parts = parts._replace(path=urlsplit(url.strip()).path or "/")
        #: Only the host, since some servers take their key in the path.
        self.label = parts.netloc.rpartition("@")[2]
        self._url = parts._replace(netloc=self.label)

        def transport(seconds: float) -> Transport:
            return Transport(
                parts.geturl(),
                _HEADERS,
                connect_timeout=seconds,
                idle_timeout=seconds,
                proxy=None,
                ca_bundle=ca_bundle,
                if_down=_IF_DOWN,
            )

        # A call's own deadline comes first, so that every time-out is reported in the same way.
        self._patient = transport(timeout + 1)
        self._brief = transport(BRIEF_SECONDS)
        self.secrets = [
            unquote(parts.password or ""),
            self._patient.proxy_password,
            *[value for _, value in parse_qsl(parts.query)],
            *[step for step in parts.path.split("/") if len(step) >= 16],
        ]

    @contextmanager
    def request(
        self,
        method: str,
        body: bytes,
        headers: Mapping[str, str],
        token: CancelToken,
        *,
        brief: bool = False,
    ) -> Iterator[HttpResponse]:
        """Send one HTTP request. Follow a redirect only if it adds or removes a trailing slash."""
        transport, url = self._brief if brief else self._patient, self._url
        try:
            for may_follow in (True, False):
                target = url.geturl()
                with transport.request(
                    body, token, method=method, url=target, headers=headers
                ) as response:
                    path = url.path[:-1] if url.path.endswith("/") else f"{url.path}/"
                    if not (may_follow and _redirect_path(response, target) == path):
                        yield response
                        return
                url = self._url = url._replace(path=path)
        except Fault as fault:
            remedy = "" if "idle_timeout" in fault.remedy else fault.remedy
            raise Failure(str(fault), fault.quote, remedy.replace("base_url", "the URL")) from None

    def close(self) -> None:
        self._patient.close()
        self._brief.close()


def _redirect_path(response: HttpResponse, url: str) -> str | None:
    if response.status in (307, 308):
        with suppress(ValueError):
            return urlsplit(urljoin(url, response.headers.get("location", ""))).path
    return None

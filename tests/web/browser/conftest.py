from urllib.parse import urljoin

import pytest
from flask import Flask

from scripts.vendor_page import download
from support.browser import Visitor, chromium

from .shop import add_pages, host_page


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def axe():
    return download("axe-core", "4.14.1", ["axe.min.js"])["axe.min.js"].decode()


@pytest.fixture(params=["flask", "django"])
def framework(request):
    return request.param


@pytest.fixture
def site_of(serve):
    """Serves an agent with every feature of the page. A cookie says who the visitor is."""

    def by_cookie(request, thread_id):
        return (request.COOKIES if hasattr(request, "COOKIES") else request.cookies).get("visitor")

    defaults = {"authorize": by_cookie, "page": True, "manage_threads": True, "uploads": True}

    def site_of(agent, **options):
        site = serve(agent, **{**defaults, "heartbeat": 0.1, **options})
        if isinstance(site.app, Flask):
            add_pages(site)
        return site

    return site_of


@pytest.fixture
def visit(browser, stack):
    """Opens a site's page in a browser of its own. `options` are those of Playwright's context."""

    def open_page(site, path="ui", *, name="ann", **options):
        visitor = stack.enter_context(Visitor(browser, **options))
        url = f"http://127.0.0.1:{site.port}"
        if name:
            visitor.context.add_cookies([{"name": "visitor", "value": name, "url": url}])
        chat = visitor.open(urljoin(f"{url}/chat/", path))
        chat.sign_in = lambda name: visitor.context.add_cookies(
            [{"name": "visitor", "value": name, "url": url}]
        )
        chat.site = site
        chat.another_tab = lambda: visitor.open(chat.page.url)
        return chat

    return open_page


@pytest.fixture
def chat_with(site_of, visit):
    return lambda agent, **options: visit(site_of(agent, **options))


@pytest.fixture
def embedded(site_of, visit):
    """Opens a page of the site's own, which has `body` under a strict Content-Security-Policy."""

    def open_page(agent, body="{{ agent_chat() }}", script="", lang="en", screen=None, **options):
        site = site_of(agent, **options)
        site.pages.update({"order": host_page(body, lang), "site.js": script})
        return visit(site, "/order", **(screen or {}))

    return open_page

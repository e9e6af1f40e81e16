import pytest

from support.browser import Visitor, chromium


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(params=["flask", "django"])
def framework(request):
    return request.param


@pytest.fixture
def site_of(serve):
    """Serves an agent with every feature of the page. A cookie says who the visitor is."""

    def by_cookie(request, thread_id):
        return (request.COOKIES if hasattr(request, "COOKIES") else request.cookies).get("visitor")

    defaults = {"authorize": by_cookie, "page": True, "manage_threads": True, "uploads": True}
    return lambda agent, **options: serve(agent, **{**defaults, "heartbeat": 0.1, **options})


@pytest.fixture
def visit(browser, stack):
    """Opens a site's page in a browser of its own. `options` are those of Playwright's context."""

    def open_page(site, path="ui", *, name="ann", **options):
        visitor = stack.enter_context(Visitor(browser, **options))
        url = f"http://127.0.0.1:{site.port}"
        if name:
            visitor.context.add_cookies([{"name": "visitor", "value": name, "url": url}])
        chat = visitor.open(f"{url}/chat/{path}")
        chat.site = site
        chat.another_tab = lambda: visitor.open(chat.page.url)
        return chat

    return open_page


@pytest.fixture
def chat_with(site_of, visit):
    return lambda agent, **options: visit(site_of(agent, **options))

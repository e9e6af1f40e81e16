import threading

import flask
import pytest

from agents_sync import ConfigurationError, tool
from agents_sync.testing import call
from agents_sync.web.flask import blueprint, sse_response
from support.waiting import wait_until
from support.web import by_header, kinds


@pytest.fixture
def framework():
    return "flask"


@pytest.mark.parametrize("path", ["/chat/t/turns", "/own"])
@pytest.mark.parametrize("timeout", [None, 30], ids=["on the run's worker", "on its own"])
def test_a_tool_has_an_app_context_that_outlives_the_request(serve, make_agent, path, timeout):
    gate, seen, torn_down = threading.Event(), [], []

    def look() -> str:
        """Look."""
        seen.append((flask.current_app.name, "from_request" in flask.g))
        flask.g.resource = "open"
        return ""

    site = serve(make_agent([gate, call("look")], "Done.", tools=[tool(look, timeout=timeout)]))
    site.app.before_request(lambda: setattr(flask.g, "from_request", True))
    site.app.teardown_appcontext(lambda error: torn_down.append(flask.g.get("resource")))
    response = site.request("POST", path, {"input": "Hello"})
    wait_until(lambda: torn_down)
    gate.set()
    assert kinds(response)[-1] == "completed"
    assert seen == [("site", False)]
    wait_until(lambda: "open" in torn_down)


@pytest.mark.parametrize(
    ("fetch_site", "origin", "allowed"),
    [
        (None, None, True),
        ("same-origin", "https://behind.a.proxy", True),
        ("none", None, True),
        ("same-site", "http://blog.localhost", False),
        ("cross-site", "https://other.example", False),
        ("cross-site", "https://app.example", True),
        (None, "http://localhost", True),
        (None, "http://localhost:81", False),
        (None, "null", False),
    ],
)
def test_which_posts_are_cross_site(make_agent, fetch_site, origin, allowed):
    app = flask.Flask("site")
    trusted = ["https://App.example/"]
    app.register_blueprint(blueprint(make_agent(), authorize=by_header, trusted_origins=trusted))
    headers = {"X-Tenant": "ann", "Sec-Fetch-Site": fetch_site, "Origin": origin}
    response = app.test_client().post("/t/cancel", headers={k: v for k, v in headers.items() if v})
    assert response.json["error"] == ("not_found" if allowed else "cross_site")


@pytest.mark.parametrize("origins", ["https://app.example", ["app.example"], ["https://a.b/chat"]])
def test_trusted_origins_are_checked(make_agent, origins):
    with pytest.raises(ConfigurationError, match="list of origins"):
        blueprint(make_agent(), authorize=by_header, trusted_origins=origins)


def test_two_blueprints_with_a_variable_prefix_and_a_hook_that_reads_the_body(make_agent):
    app = flask.Flask("site")
    app.before_request(lambda: flask.request.get_json() and None)
    for name in ("sales", "help"):
        routes = blueprint(
            make_agent(name), name=name, authorize=lambda request, _: request.view_args["shop"]
        )
        app.register_blueprint(routes, url_prefix=f"/<shop>/{name}")
    with app.test_request_context():
        url = flask.url_for("help.turns", shop="acme", thread_id="t")
    assert url == "/acme/help/t/turns"
    assert '"output":"help"' in app.test_client().post(url, json={"input": "Hi"}).text


def test_sse_response_wants_a_session(make_agent):
    with flask.Flask("site").test_request_context():
        with pytest.raises(ConfigurationError, match=r"agent.session\(query\)"):
            sse_response(make_agent())


@pytest.mark.parametrize("chunked", [False, True])
def test_a_lower_limit_of_the_apps_own_holds(serve, make_agent, chunked):
    site = serve(make_agent("Fine."))
    site.app.config["MAX_CONTENT_LENGTH"] = 50
    body = b'{"input": "' + b"x" * 50 + b'"}'
    assert site.post("turns", iter([body]) if chunked else body).refusal() == (413, "too_large")
    assert kinds(site.ask())[-1] == "completed"

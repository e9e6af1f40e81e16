"""What a browser gets of an answer's sources."""

import json

import pytest

from agents_sync import Source
from agents_sync.testing import call
from agents_sync.web.reveal import source_json


def search():
    """Search."""
    return [Source("SECRET", "/SECRET"), Source("<b>Returns</b>", "/help/2", "SECRET")]


def test_the_stream_and_the_history_have_only_what_is_cited(serve, make_agent, elsewhere):
    site = serve(make_agent(call("search"), "Free [2] [3].", tools=[search]))
    live = list(site.ask(request_id="r"))
    elsewhere()
    repeated, history = list(site.ask(request_id="r")), site.get("history").json()["messages"]
    for each in (live, repeated, history):
        assert each[-1]["sources"] == [{"title": "<b>Returns</b>", "url": "/help/2", "number": 2}]
        assert "SECRET" not in json.dumps(each)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (" HTTPS://bücher.example:8443?q=a@b#c\n", "HTTPS://bücher.example:8443?q=a@b#c"),
        ("http://example.com/price list.pdf", "http://example.com/price%20list.pdf"),
        ("/help/1", "/help/1"),
        ("javascript:alert(1)//https://example.com", None),
        ("data:text/html,x", None),
        ("file:///srv/a.pdf", None),
        ("https://ann:password@example.com/", None),
        ("https:///ann:password@example.com/", None),
        ("//example.com", None),
        ("/\\example.com", None),
        ("/\t/example.com", None),
        ("https://example.com/\u202egpj.exe", None),
        ("docs/a.md", None),
        (None, None),
    ],
)
def test_only_a_safe_url_is_sent(url, shown):
    assert source_json(Source("T", url))["url"] == shown

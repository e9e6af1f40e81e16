"""With a relay, a browser gets the same frames from every process."""

import threading

import pytest

from agents_sync import RunContext
from agents_sync.testing import call
from agents_sync.web import Reveal, follower
from agents_sync.web.window import windows
from support.web import kinds, text_of

pytestmark = pytest.mark.workers


@pytest.fixture
def sites(redis_server, serve, make_agent):
    """The site that runs the turns, and another."""

    def make(*replies, **options):
        agents = [make_agent(*each, relay=redis_server.url, **options) for each in (replies, ())]
        return [serve(agent, reveal=Reveal(events=["app.step"])) for agent in agents]

    return make


def test_a_reload_on_another_worker_gets_the_text_so_far_and_then_live_tokens(sites, elsewhere):
    more, end = threading.Event(), threading.Event()
    site, other = sites(["One ", "two ", more, "three ", end, "four."])
    first = site.ask()
    whole = first.until("token", text="two ")
    elsewhere()
    reloaded = other.get("events")
    assert reloaded.until("token", text="two ") == whole
    more.set()
    assert text_of(reloaded.until("token")) == "three "
    assert other.state() == "running"
    end.set()
    assert list(reloaded) == list(first)[1:]


def test_every_id_is_a_place_to_come_back_to_on_any_worker(sites, elsewhere, monkeypatch):
    def look(ctx: RunContext) -> str:
        """Look."""
        ctx.progress("app.hidden", 1, None), ctx.progress("app.step", 1, None)
        return ""

    def read(response):
        return zip(*[(frame, response.last_id) for frame in response], strict=True)

    site, other = sites(["Wait ", "here. ", call("look")], ["One ", "two."], tools=[look])
    frames, own_ids = read(site.ask())
    elsewhere()
    relayed, other_ids = read(other.get("events"))
    assert relayed == frames
    for ids in (own_ids, other_ids):
        for index, id in enumerate(ids[:-1]):
            assert tuple(other.get("events", last_id=id)) == frames[index + 1 :]
    monkeypatch.setattr(follower, "windows", windows)
    for index, id in enumerate(other_ids[:-1]):
        assert tuple(site.get("events", last_id=id)) == frames[index + 1 :]


def test_when_redis_fails_there_is_a_gap_and_then_the_answer(sites, elsewhere, redis_server):
    gate = threading.Event()
    site, other = sites(["One ", gate, "two."])
    site.ask().until("token")
    elsewhere()
    response = other.get("events")
    response.until("token")
    redis_server.stop()
    gate.set()
    frames = list(response)
    assert frames[kinds(frames).index("live_gap")]["dropped"] is None
    assert frames[-1]["output"] == "One two."

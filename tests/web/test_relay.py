"""With a relay, a browser gets the same frames from every process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agents_sync import RunContext
from agents_sync.conversations import playing
from agents_sync.runtime import conversation_of
from agents_sync.streaming import kept_tapes, tape
from agents_sync.testing import call
from agents_sync.web import Reveal
from agents_sync.web.sse.frames import Encoder
from agents_sync.web.sse.streams import Streams
from support.waiting import PATIENCE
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
    monkeypatch.setattr(playing, "kept_tapes", kept_tapes)
    for index, id in enumerate(other_ids[:-1]):
        assert tuple(site.get("events", last_id=id)) == frames[index + 1 :]


def test_ids_hold_for_a_browser_that_came_while_an_input_guardrail_ran(sites):
    began, joined, gate = threading.Event(), threading.Event(), threading.Event()

    def check(query, ctx: RunContext):
        began.set()
        joined.wait(PATIENCE)
        ctx.progress("app.step", 1, None)
        return query

    site, other = sites(["One ", gate, "two."], input_guardrails=[check])
    site.agent.session("Hello", thread_id="t", tenant_id="ann").start(lambda event: None)
    assert began.wait(PATIENCE)
    first = site.get("events")
    joined.set()
    first.until("token")
    second = other.get("events", last_id=first.last_id)
    gate.set()
    assert text_of(second) == "two."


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


def test_a_submitted_turn_streams_its_tokens_in_both_protocols(redis_server, serve, make_agent):
    gate = threading.Event()
    worker = make_agent(["One ", gate, "two."], relay=redis_server.url)
    worker.runtime.register(worker)
    site = serve(make_agent(relay=redis_server.url), submit=True, ai_sdk=True)
    response = site.ask()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(worker.runtime.sweep)
            frames = response.until("token")
            resumed = site.request("GET", "/chat/ai-sdk/t/stream")
            while '"delta":"One "' not in resumed.text:
                assert resumed.block()
        finally:
            gate.set()
    frames += response
    assert (kinds(frames)[0], text_of(frames)) == ("run_queued", "One two.")
    assert "live_gap" not in kinds(frames)
    rest = resumed.read().decode()
    assert (rest.count("text-delta"), '"delta":"two."' in rest) == (1, True)


def test_a_late_browser_catches_up_in_small_pieces(sites):
    site, other = sites(["word "] * 5000)
    site.agent.invoke("Hello", thread_id="t", tenant_id="ann")
    streams = Streams(5, None, Reveal())
    source = streams.follow(conversation_of(other.agent.runtime, "t", "ann"))
    counts = [chunk.count(b"agent.token") for chunk in streams.reply(source, Encoder()).body]
    assert (sum(counts), max(counts)) == (5000, tape.PIECE)

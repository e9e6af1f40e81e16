"""Fast tokens share writes, and nothing else makes a response rest."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from agents_sync.events import Completed, Token
from agents_sync.streaming import PIECE, Cursor, Group, Playback
from agents_sync.streaming.tape import Tape
from agents_sync.web import Reveal
from agents_sync.web.sse import pace
from agents_sync.web.sse.body import Body
from agents_sync.web.sse.frames import Encoder, Frame
from agents_sync.web.sse.grace import Watcher
from agents_sync.web.sse.source import FrameSource

SERIES, OTHER = {"type": "agent.token"}, {"type": "agent.token"}


def tokens(count, series=SERIES):
    return Frame(series, Cursor("r", 1, count), ["a"] * count)


@pytest.mark.parametrize(
    ("frames", "seconds_later", "rests"),
    [
        pytest.param([tokens(1)], 0.002, True, id="a fast token"),
        pytest.param([tokens(8)], 0.011, True, id="fast tokens after a rest"),
        pytest.param([tokens(1)], 0.011, False, id="a slow token"),
        pytest.param([tokens(8)], 1, False, id="tokens after a pause"),
        pytest.param([tokens(1, OTHER)], 0.002, False, id="a model call's first token"),
        pytest.param([tokens(PIECE)], 0.002, False, id="a whole piece"),
        pytest.param([tokens(1), tokens(1)], 0.002, False, id="several frames"),
        pytest.param([Frame({"type": "agent.tool_call_ready"})], 0.002, False, id="another event"),
        pytest.param([], 0.002, False, id="no frame"),
    ],
)
def test_a_response_rests_only_after_fast_tokens(frames, seconds_later, rests):
    paced, now = pace.Pace(), 100 + seconds_later
    paced.note([tokens(1)], 100)
    paced.note(frames, now)
    assert paced.rests_until == (now + 0.01 if rests else 0)


def body_of(playback):
    return Body(FrameSource(playback, Reveal(), Watcher(None, None)), Encoder(), heartbeat=600)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tokens_that_come_during_a_rest_go_in_one_write(monkeypatch, is_async):
    tape, counts, rests = Tape(), [], []

    def add(count):
        for _ in range(count):
            tape.add(Token(text="a", run_id="r"))

    def sleep(seconds):
        if seconds > 0:
            rests.append(len(counts))
            add(5)
            tape.end(Completed(output="", run_id="r"))

    async def async_sleep(seconds):
        sleep(seconds)

    def write(chunk):
        counts.append(chunk.count(b"agent.token"))
        add(1 if len(counts) < 3 else 0)

    async def serve():
        async for chunk in body:
            write(chunk)

    monkeypatch.setattr(pace, "GAP_SECONDS", 600)  # So every token is a fast one.
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=sleep)
    monkeypatch.setattr("agents_sync.web.sse.body.time", clock)
    monkeypatch.setattr(asyncio, "sleep", async_sleep)
    body = body_of(Playback.of("r", tape))
    if is_async:
        asyncio.run(serve())
    else:
        for chunk in body:
            write(chunk)
    assert (counts, rests) == ([0, 1, 1, 5], [3])


def test_relayed_tokens_that_came_one_by_one_are_caught_up_with_in_whole_pieces():
    playback, event = Playback(0, None, relayed=True), Token(text="", run_id="r")
    playback.mailbox.put_groups([Group(n, 0, event, ["a"]) for n in range(2 * PIECE + 3)], None)
    playback.mailbox.end(Completed(output="", run_id="r"))
    assert [chunk.count(b"agent.token") for chunk in body_of(playback)] == [0, PIECE, PIECE, 3]

import pytest

from agents_sync import (
    Cancelled,
    Completed,
    ConfigurationError,
    Disconnected,
    DisconnectedError,
    DisconnectReason,
    EventHandlers,
    EventType,
    Failed,
    Listener,
    LiveEvent,
    LiveGap,
    Nested,
    RunCancelledError,
    RunStarted,
    Suspended,
    Token,
    UserEvent,
    UserProgress,
)
from support.consumers import numbers, playing

Count = EventType("test.count", 1, int)
TOKEN = Token(text="a")


def count(payload, version=1):
    return UserEvent(name="test.count", version=version, payload=payload)


def test_each_event_goes_to_its_handler_whose_result_is_passed_on():
    handlers = EventHandlers().on(Token, lambda token: token.text).on(Count, lambda n: n + 1)
    assert [handlers(TOKEN), handlers.dispatch(count(1)), handlers(RunStarted())] == ["a", 2, None]


def test_adding_a_handler_leaves_the_original_alone_and_the_last_one_wins():
    first = EventHandlers().on(Token, lambda _: 1)
    second = first.on(Token, lambda _: 2).otherwise(lambda _: 3).on_child("c", lambda _: 4)
    events = [TOKEN, RunStarted(), Nested(child="c", event=TOKEN)]
    assert list(map(first, events)) == [1, None, None]
    assert list(map(second, events)) == [2, 3, 4]


def test_versions_of_one_name_have_their_own_handlers():
    handlers = EventHandlers().on(Count, str).on(EventType("test.count", 2, list[int]), sum)
    assert [handlers(count(1)), handlers(count([1, 2], version=2))] == ["1", 3]


@pytest.mark.parametrize("event", [LiveGap(dropped=1), TOKEN, count("1"), count(1, version=2)])
def test_notices_and_whatever_is_unmatched_or_undecodable_go_to_otherwise(event):
    assert EventHandlers().otherwise(lambda each: each).on(Count, pytest.fail)(event) is event


def test_a_payload_of_none_reaches_its_handler():
    handlers = EventHandlers().on(EventType("test.count", 1, int | None), repr).otherwise(print)
    assert handlers(count(None)) == "None"


def test_an_event_is_decoded_once(monkeypatch):
    decoded, match = [], EventType._match
    monkeypatch.setattr(EventType, "_match", lambda *args: decoded.append(1) or match(*args))
    handlers = EventHandlers().on(Count, str).on(Count, int).otherwise(print)
    assert handlers(UserProgress(name="test.count", version=1, payload=7)) == 7
    assert len(decoded) == 1


def test_a_childs_events_are_unwrapped_and_the_rest_go_to_otherwise():
    child = EventHandlers().on(Token, lambda token: token.text)
    handlers = EventHandlers().on_child("c", child).otherwise(lambda event: event.child)
    assert handlers(Nested(child="c", event=TOKEN)) == "a"
    assert handlers(Nested(child="c", event=RunStarted())) == "c"
    assert handlers(Nested(child="d", event=TOKEN)) == "d"


def test_live_events_without_a_handler_take_no_room():
    session = playing(*numbers(100)).session("go")
    gaps = session.observe(EventHandlers().on(LiveGap, lambda gap: gap), capacity=4)
    session.result()
    assert list(gaps) == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda handlers: handlers.on(LiveEvent, print), "otherwise"),
        (lambda handlers: handlers.on(UserEvent, print), "EventType"),
        (lambda handlers: handlers.on("agent.token", print), "such as Token"),
        (lambda handlers: handlers.on(Token, None), "without calling it"),
        (lambda handlers: handlers.otherwise("text"), "without calling it"),
        (lambda handlers: handlers.on_child(playing("a"), print), "name"),
    ],
)
def test_mistakes_are_refused_where_they_are_made(mistake, message):
    with pytest.raises(ConfigurationError, match=message):
        mistake(EventHandlers())


@pytest.mark.parametrize(
    ("event", "after"),
    [
        (TOKEN, []),
        (LiveGap(dropped=1), []),
        (Completed(output="a"), [("complete", Completed)]),
        (Suspended(pending=()), [("complete", Suspended)]),
        (Failed(cause=KeyError()), [("error", KeyError)]),
        (Cancelled(), [("error", RunCancelledError)]),
        (Disconnected(last_seq=1, reason=DisconnectReason.LAGGING), [("error", DisconnectedError)]),
    ],
)
def test_a_listener_gets_each_event_and_then_one_closing_call(event, after):
    calls = []

    class Noting(Listener):
        def on_event(self, event):
            calls.append(event)

        def on_complete(self, outcome):
            calls.append(("complete", type(outcome)))

        def on_error(self, error):
            calls.append(("error", type(error)))

    Noting()(event)
    assert calls == [event, *after]

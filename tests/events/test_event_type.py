from dataclasses import dataclass
from datetime import date

import pytest

from agents_sync import (
    Agent,
    ConfigurationError,
    Event,
    EventType,
    InputError,
    RunContext,
    Runtime,
    Skill,
    Token,
    UserEvent,
    UserProgress,
)
from support.consumers import names


@dataclass
class Stock:
    counts: list[int]
    day: date = date(2024, 2, 29)


Checked = EventType("shop.checked", 1, Stock)


def doing(action, **options):
    def work(query: str, ctx: RunContext) -> str:
        action(ctx)
        return "done"

    return Agent("a", skills=[Skill("work", implemented_by=work)], **options)


def users(events):
    return [event for event in events if isinstance(event, UserEvent | UserProgress)]


def test_progress_comes_at_once_and_only_emit_is_stored():
    with Runtime("memory://") as runtime:
        agent = doing(
            lambda ctx: (Checked.emit(ctx, Stock([1])), Checked.progress(ctx, Stock([2]))),
            runtime=runtime,
        )
        assert list(agent.session("go", thread_id="t").observe(Checked)) == [Stock([2]), Stock([1])]
        assert list(map(Checked.decode, users(runtime.events("t")))) == [Stock([1])]


def test_an_emitted_event_vanishes_if_its_task_fails():
    agent = doing(
        lambda ctx: (Checked.emit(ctx, Stock([1])), Checked.progress(ctx, Stock([2])), 1 / 0)
    )
    assert names(users(agent.session("go").iter_events())) == ["UserProgress"]


def test_progress_after_the_end_reaches_nobody():
    contexts, heard = [], []
    with Runtime("memory://") as runtime:
        subscription = runtime.subscribe("t", heard.append)
        doing(contexts.append, runtime=runtime).invoke("go", thread_id="t")
        Checked.progress(contexts[0], Stock([1]))
    assert subscription.wait(30)
    assert names(heard)[-2:] == ["RunCompleted", "Disconnected"]


def test_the_payload_is_copied_and_survives_json():
    stock = Stock([1])
    agent = doing(lambda ctx: (Checked.emit(ctx, stock), stock.counts.append(2)))
    [event] = users(agent.session("go").iter_events())
    assert Checked.decode(event) == Checked.decode(Event.from_json(event.to_json())) == Stock([1])


def test_untyped_progress_is_decoded_by_a_type_that_fits():
    agent = doing(lambda ctx: ctx.progress("shop.checked", 1, {"counts": [3]}))
    assert list(agent.session("go").observe(Checked)) == [Stock([3])]


@pytest.mark.parametrize(
    "event",
    [
        Token(text="a"),
        UserEvent(name="shop.other", version=1, payload={"counts": [1]}),
        UserEvent(name="shop.checked", version=2, payload={"counts": [1]}),
        *[
            UserEvent(name="shop.checked", version=1, payload=payload)
            for payload in (None, {}, {"counts": "12"}, {"counts": ["1"]}, {"counts": [3.9]}, {1})
        ],
    ],
)
def test_decode_coerces_nothing(event):
    assert Checked.decode(event) is None


@pytest.mark.parametrize("send", [Checked.emit, Checked.progress])
@pytest.mark.parametrize("value", ["text", Stock(["many"])])
def test_a_payload_of_the_wrong_type_fails_the_task(send, value):
    with pytest.raises(InputError, match="payload of 'shop.checked'"):
        doing(lambda ctx: send(ctx, value)).invoke("go")


@pytest.mark.parametrize("name", ["", "Shop", "a b", "a\n", "é", "a" * 65, "agent.token", None])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ConfigurationError, match="(?i)name"):
        EventType(name, 1, int)


@pytest.mark.parametrize("version", [0, True, "1", 1.0])
def test_a_bad_version_is_refused(version):
    with pytest.raises(ConfigurationError, match="integer from 1"):
        EventType("a" * 64, version, int)

"""The route `history`: some of a conversation's turns, with what its log says of them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agents_sync import events
from agents_sync.conversations import Head
from agents_sync.model import Message
from agents_sync.web.replies import Refusal
from agents_sync.web.requests import number_in
from agents_sync.web.routes.records import arguments_of
from agents_sync.web.routes.visitor import Visitor
from agents_sync.web.sse.frames import Json

MAX_LIMIT = 1000
_MAX_TURN = 10**9
_WAITS = {"needs_approval": "approval", "asked": "question"}


def history_page(visitor: Visitor, query: Mapping[str, Any]) -> Json:
    """The last `limit` turns that come `before` one, or all `since` that of a message."""
    limit, before = number_in(query, "limit", MAX_LIMIT), number_in(query, "before", _MAX_TURN)
    since = query.get("since", "").strip()

    def reaches_an_earlier_page(messages: Sequence[Message]) -> bool:
        shown = [each for each in messages if not each.hidden]
        if since:
            return any(each.id == since and each.turn > shown[0].turn for each in shown)
        return bool(limit and len({each.turn for each in shown}) > limit)

    read = visitor.conversation.last_messages(reaches_an_earlier_page, before)
    shown = [each for each in read if not each.hidden]
    numbers = list(dict.fromkeys(each.turn for each in shown))
    seen = next((each for each in shown if each.id == since), None) if since else None
    first = seen.turn if seen else min(numbers[-limit:] if limit else numbers, default=0)
    messages = [each for each in shown if each.turn >= first]
    log = _read_log(visitor, messages)
    page = visitor.history_json(messages)
    for data in page:
        if data.get("ending") == "failed":
            data |= log.failures.get(data["turn"], {})
    return {
        "messages": page,
        "next": first if numbers and numbers[0] < first else None,
        "locked_turns": sorted(log.locked),
        "confirmed_turns": sorted(log.confirmed),
        **({"events": log.events} if visitor.options.reveal.events else {}),
        **({"reset": True} if since and not seen else {}),
    }


def check_removable(visitor: Visitor, keep_turns: int) -> None:
    """Refuse to remove a turn that has another person's message or decision."""
    later = [each for each in visitor.conversation.history() if each.turn > keep_turns]
    if _read_log(visitor, later).locked:
        advice = "Someone else has written or decided something since. Send a new message instead."
        raise Refusal(403, "locked", advice)


@dataclass
class _Log:
    """What is known of some turns, by their numbers."""

    #: The turns with another person's message or decision.
    locked: set[int] = field(default_factory=set)
    #: The turns with a call that the visitor approved.
    confirmed: set[int] = field(default_factory=set)
    failures: dict[int, Json] = field(default_factory=dict)
    events: list[Json] = field(default_factory=list)


def _read_log(visitor: Visitor, messages: Sequence[Message]) -> _Log:
    log, reveal = _Log(), visitor.options.reveal
    log.locked |= {each.turn for each in messages if each.by and each.by != visitor.name}
    arguments = {
        (each.turn, call.id): arguments_of(call) for each in messages for call in each.tool_calls
    }
    waits: dict[int, dict[str, events.Pending]] = defaultdict(dict)
    for head, event in _events(visitor, {each.turn for each in messages}):
        turn = head.turn
        match event:
            case events.ToolExecuted(outcome=outcome) if outcome in _WAITS:
                waits[turn][event.task] = _pending(event, arguments.get((turn, event.call_id)))
            case events.ToolExecuted() if item := waits[turn].pop(event.task, None):
                # A decision with no name is the visitor's, unless they could not have made it.
                by = event.answered_by
                if not (by == visitor.name if by else visitor.may_answer(item)):
                    log.locked.add(turn)
                elif item.kind == "approval" and event.outcome != "rejected":
                    log.confirmed.add(turn)
            case events.RunFailed() if not head.carried:
                kind = {"error_kind": event.error_kind} if event.error_kind else {}
                told = head.for_visitor or {}
                log.failures[turn] = {"error_type": event.error_type, **kind, **told}
            case events.RunTimedOut() if not head.carried:
                log.failures[turn] = {"error_type": "DeadlineExceededError"}
            case events.UserEvent() if event.name in reveal.events:
                data = {"type": event.name, "payload": event.payload}
                log.events.append({**data, "turn": turn, "time": event.time})
        if head.answered_by and {*head.answered_by} != {visitor.name}:
            log.locked.add(turn)
    return log


def _events(visitor: Visitor, turns: set[int]) -> Iterator[tuple[Head, events.DurableEvent]]:
    """The events of these turns, each with its head. Those of removed turns are left out."""
    conversation = visitor.conversation
    heads = conversation.turns(turns) if turns else []
    heads = sorted([h for h in heads if h.phase != "blocked"], key=lambda h: h.seq_before_turn)
    if not heads:
        return
    starts = [head.seq_before_turn for head in heads]
    for event in conversation.events(starts[0], heads[-1].last_seq or float("inf")):
        head = heads[bisect_left(starts, event.seq) - 1]
        if not head.last_seq or event.seq <= head.last_seq:
            yield head, event


def _pending(event: events.ToolExecuted, arguments: object) -> events.Pending:
    """The item that a call waited for, as far as the log and the history tell."""
    return events.Pending(
        id="",
        kind="approval" if event.outcome == "needs_approval" else "question",
        agent_id=event.agent_id,
        path=event.path,
        call_id=event.call_id,
        tool_name=event.tool_name,
        arguments=arguments if isinstance(arguments, dict) else {},
    )

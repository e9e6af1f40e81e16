"""Threads and turns as the web layer sees them. Only this module reads private attributes."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from agents_sync.agent.agent import Agent
from agents_sync.agent.tools.approval import as_shown
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.conversations import Conversation
from agents_sync.errors import AnswerError
from agents_sync.events import Pending
from agents_sync.runtime import Runtime
from agents_sync.store.base import Store
from agents_sync.streaming import Recording
from agents_sync.streaming.session import Session
from agents_sync.web.sse.frames import Json


def store_of(runtime: Runtime) -> Store:
    """Raises `ConfigurationError` if it has none."""
    return runtime._storage.store


class Thread(Conversation):
    """A stored thread, as one tenant sees it. Its methods block on the store."""

    runtime: Runtime

    def __init__(self, runtime: Runtime, id: str, tenant_id: str | None) -> None:
        super().__init__(runtime._storage, id, tenant_id)
        object.__setattr__(self, "runtime", runtime)

    @classmethod
    def of(cls, run: Recording) -> Self | None:
        request: Any = run.request
        thread_id, tenant_id = request.thread_id, request.tenant_id
        return cls(request.member.runtime, thread_id, tenant_id) if thread_id else None

    @property
    def id(self) -> str:
        return self.thread_id


def turn_session(
    agent: Runnable[Any, Any], input: object, keep_turns: int | None, options: Json
) -> Session[Any]:
    return agent.session(input, keep_turns=keep_turns, **options)


def submit_turn(
    agent: Runnable[Any, Any], input: object, keep_turns: int | None, options: Json
) -> None:
    agent.submit(input, keep_turns=keep_turns, **options)


def edited(outermost: Runnable[Any, Any], item: Pending, arguments: object) -> list[Pending]:
    """`item` with the arguments that an edit gives its tool: converted, and with their defaults.

    There is one for each tool that the item may mean. Raises `AnswerError` if the edit fits none.
    """
    if not isinstance(arguments, dict):
        raise AnswerError("An edit's arguments must be an object.")
    outermost._check_edit(item, arguments)
    readings = []
    for agent in walk(outermost):
        for tool in agent._tools_for(item) if isinstance(agent, Agent) else ():
            with suppress(ValueError):
                readings.append(as_shown(tool.arguments.parse(json.dumps(arguments))))
    return [replace(item, arguments=each) for each in readings or [arguments]]


def submit_recovery(agent: Runnable[Any, Any], thread: Thread, timeout: float | None) -> None:
    agent._submit_recovery(thread.id, tenant_id=thread.tenant_id, timeout=timeout)


def holding_output(outermost: Runnable[Any, Any]) -> frozenset[str]:
    """The agents that show no text but a checked answer. A handoff passes that rule on."""
    agents = [each for each in walk(outermost) if isinstance(each, Agent)]
    return frozenset(each.name for agent in agents if agent._hold_output for each in walk(agent))

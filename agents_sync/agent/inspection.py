"""What a front end needs to know of the agents in a composition."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from agents_sync.agent.agent import Agent
from agents_sync.agent.tools.approval import as_shown
from agents_sync.compose.runnable import Runnable
from agents_sync.compose.structure import walk
from agents_sync.errors import AnswerError
from agents_sync.events import Pending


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


def holding_output(outermost: Runnable[Any, Any]) -> frozenset[str]:
    """The agents that show no text but a checked answer. A handoff passes that rule on."""
    agents = [each for each in walk(outermost) if isinstance(each, Agent)]
    return frozenset(each.name for agent in agents if agent._hold_output for each in walk(agent))


def submit_recovery(outermost: Runnable[Any, Any], thread_id: str, **options: Any) -> None:
    """Queue the recovery of a failed, cancelled or interrupted turn for a worker."""
    outermost._submit_recovery(thread_id, **options)


def reads_steers(outermost: Runnable[Any, Any]) -> bool:
    """Whether a steer can join its turns. If not, the steer waits for a turn of its own."""
    return outermost._reads_steers

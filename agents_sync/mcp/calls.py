"""One call of a server's tool, with its progress and the questions that it asks on the way."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from agents_sync.errors import ToolError
from agents_sync.hooks.callbacks import Hook
from agents_sync.kernel.context import RunContext
from agents_sync.mcp import questions
from agents_sync.mcp.channel import DECLINED
from agents_sync.mcp.definitions import Definition
from agents_sync.mcp.headers import argument_headers
from agents_sync.mcp.protocol import Json, error_text, object_at, result_of
from agents_sync.mcp.request import Deadline
from agents_sync.mcp.results import Value, error_in, value_of
from agents_sync.mcp.session import Session

PROGRESS_EVENT = "mcp.progress"
MAX_ROUNDS = 20
_POLL_SECONDS = 0.25
_HOOK_TRIES = 3

Lease = Callable[[RunContext], AbstractContextManager[Session]]


@dataclass
class Call:
    ctx: RunContext
    lease: Lease
    definition: Definition
    #: The name that the model knows the tool by.
    tool_name: str
    arguments: Json
    timeout: float
    on_question: Hook | None
    #: The server's final result, or the text of its error.
    _outcome: Json | str | None = None

    def run(self) -> Value:
        """Call the tool, and return its result.

        A stateless server asks a question by returning `input_required`, and is then called again
        with the answer.
        """
        extra: Json = {}
        for _ in range(MAX_ROUNDS):
            needs = self._round(extra)
            if isinstance(self._outcome, str):
                raise ToolError(self._outcome)
            if self._outcome is not None:
                return value_of(self._outcome)
            # No outcome and no needs: the round was stored, and then a crash lost its result.
            # The server is called again, as recovery does for any tool.
            if needs is not None:
                extra = self._responses(needs)
        raise ToolError(f"{self.tool_name} still needed input after {MAX_ROUNDS} rounds.")

    def _round(self, extra: Json) -> Json | None:
        if self.ctx.thread_id is None or self.on_question:  # The run will not be suspended.
            return self._send(extra)
        # As a task, so that a resumed run gets the server's questions and state from the store,
        # and does not call again. The final result is stored once, by the tool's own task.
        return self.ctx.task("mcp-round", lambda _: self._send(extra), dict[str, Any] | None)

    def _send(self, extra: Json) -> Json | None:
        """Call the server once. Returns what input it needs, or else sets `_outcome`."""
        with self.lease(self.ctx) as session:
            response = session.request(
                "tools/call",
                {"name": self.definition.name, "arguments": self.arguments, **extra},
                Deadline.start(self.ctx, self.timeout),
                argument_headers(self.definition.mirrors, self.arguments),
                self._report,
                self._question_handler(),
            )
            if response.get("error") is not None:
                self._outcome = session.secrets.hide(error_text(response))
            elif (result := result_of(response, "tools/call")).get("isError"):
                self._outcome = session.secrets.hide(error_in(result))
            elif result.get("resultType") == "input_required":
                return {key: result.get(key) for key in ("inputRequests", "requestState")}
            else:
                self._outcome = result
        return None

    def _question_handler(self) -> Callable[[Json], Json] | None:
        """The function that answers a question in mid-call. It runs on another thread."""
        if self.on_question is None:
            return None
        variables = copy_context()
        return lambda params: variables.run(self._answer, params)

    def _report(self, params: Json) -> None:
        fields = {key: params.get(key) for key in ("progress", "total", "message")}
        self.ctx.progress(PROGRESS_EVENT, 1, {"tool_name": self.tool_name, **fields})

    def _responses(self, needs: Json) -> Json:
        """What to add to the next round's parameters."""
        extra: Json = {}
        if needs["requestState"] is not None:
            extra["requestState"] = needs["requestState"]
        requests = object_at(needs, "inputRequests")
        if any(object_at(requests, key).get("method") != "elicitation/create" for key in requests):
            raise ToolError(f"{self.tool_name} needs sampling or roots, which are not supported.")
        if requests:
            extra["inputResponses"] = {
                key: self._answer(object_at(requests[key], "params")) for key in requests
            }
        else:
            self.ctx.sleep(_POLL_SECONDS)
        return extra

    def _answer(self, params: Json) -> Json:
        if self.on_question:
            return questions.answer(params, partial(self.on_question, self.ctx), _HOOK_TRIES)
        if self.ctx.thread_id is None:  # A run that is not stored cannot be suspended.
            return DECLINED
        return questions.answer(params, self.ctx.ask, math.inf)

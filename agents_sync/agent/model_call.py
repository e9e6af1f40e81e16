"""One model call: its attempts, through middleware, as live events."""

import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from agents_sync import events
from agents_sync.agent.middleware import Middleware, ModelCall, chain
from agents_sync.errors import OutputError
from agents_sync.model import (
    ArgumentsChunk,
    CallStartedChunk,
    LlmChunk,
    LlmResponse,
    TextChunk,
    ThinkingChunk,
)
from agents_sync.model.chunks import from_chunks, to_chunks, with_call_ids
from agents_sync.runtime.accounting import account
from agents_sync.runtime.scope import Scope


class Attempts:
    """Serves one model task. With `hold`, it keeps the text back until `release`."""

    def __init__(self, scope: Scope, skill_name: str, *, streaming: bool, hold: bool) -> None:
        self._scope = scope
        self._task_id = scope.in_task().id
        self._skill_name = skill_name
        self._streaming = streaming
        self._shows_text = streaming and not hold
        self._number = 0
        self._chunks: list[LlmChunk] = []
        self._text: list[str] = []
        self._open_calls: dict[str, str] = {}

    def call(self, middleware: Sequence[Middleware], call: ModelCall) -> LlmResponse:
        began = time.monotonic()
        layers = [each.wrap_model for each in middleware]
        response = _checked(chain(layers, self._scope, self._attempt)(call), "Model middleware")
        # Middleware may have answered by itself, or changed the calls: show what will happen.
        self._abandon_calls(keep={call.id for call in response.message.tool_calls})
        shown = set(self._open_calls)
        for chunk in to_chunks(response):
            if isinstance(chunk, CallStartedChunk | ArgumentsChunk):
                if chunk.call_id not in shown:
                    self._show(chunk)
            elif not self._chunks:
                self._show(chunk)
        if not self._number:
            account(self._scope, call.client, response, 0, began)
        return response

    def _attempt(self, call: ModelCall) -> LlmResponse:
        scope, token, began = self._scope, self._scope.token, time.monotonic()
        token.check()
        self._abandon_calls(keep=set())
        self._number += 1
        self._chunks = chunks = []
        self._text = []
        self._send(events.ModelCallStarted, attempt=self._number)
        request = replace(call.request, cancel=token)
        if self._streaming:
            stream = call.client.chat_stream(request)
        else:
            stream = to_chunks(_checked(call.client.chat(request), type(call.client).__name__))
        try:
            for chunk in stream:
                if token.cancelled:
                    token.check()
                chunks.append(chunk)
                self._show(chunk)
        except BaseException:
            self._chunks = []
            raise
        finally:
            if isinstance(stream, Generator):
                stream.close()
        response = from_chunks(chunks)
        account(scope, call.client, response, self._number, began)
        return response

    def _show(self, chunk: LlmChunk) -> None:
        if type(chunk) is TextChunk:
            if self._shows_text and chunk.text:
                self._token(chunk.text)
        elif type(chunk) is ThinkingChunk:
            if self._shows_text and chunk.text:
                attempt, skill = self._number or 1, self._skill_name
                self._send(events.ThinkingDelta, skill_name=skill, text=chunk.text, attempt=attempt)
        elif type(chunk) is CallStartedChunk:
            self._open_calls[chunk.call_id] = chunk.name
            call = {"call_id": chunk.call_id, "tool_name": chunk.name}
            self._send(events.ToolCallStarted, skill_name=self._skill_name, **call)
        elif type(chunk) is ArgumentsChunk:
            delta = {"call_id": chunk.call_id, "delta_json": chunk.delta_json}
            self._send(events.ToolCallArgumentsDelta, **delta)

    def _token(self, text: str) -> None:
        scope = self._scope
        if not self._text and not scope.parents:
            scope.owner.partial_text = self._text
        self._text.append(text)
        scope.send(
            events.Token,
            task_id=self._task_id,
            skill_name=self._skill_name,
            text=text,
            attempt=self._number or 1,
        )

    def release(self, answer: str) -> None:
        """Send the text that was held: as it came, or in one piece if `answer` differs from it."""
        if self._streaming:
            pieces = [chunk.text for chunk in self._chunks if type(chunk) is TextChunk]
            for text in filter(None, pieces if "".join(pieces) == answer else [answer]):
                self._token(text)

    def _abandon_calls(self, keep: set[str]) -> None:
        """Finish the calls that were shown as started, but will never run."""
        for call_id in [each for each in self._open_calls if each not in keep]:
            self._send(
                events.ToolCallFinished,
                call_id=call_id,
                tool_name=self._open_calls.pop(call_id),
                arguments={},
                result="The reply that made this call was not used.",
                is_error=True,
            )

    def _send(self, kind: Callable[..., events.LiveEvent], **fields: Any) -> None:
        self._scope.send(kind, task_id=self._task_id, **fields)


def _checked(response: object, source: str) -> LlmResponse:
    if not isinstance(response, LlmResponse):
        raise OutputError(f"{source} must return an LlmResponse, not a {type(response).__name__}.")
    return with_call_ids(response)

"""One model call: its attempts, through middleware, as live events."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any

from agents_sync import events
from agents_sync.agent.reading import with_breaks_escaped
from agents_sync.errors import OutputError, ProviderError
from agents_sync.events.live import AnswerFormat
from agents_sync.hooks.accounting import CountedCall
from agents_sync.hooks.middleware import Middleware, ModelCall, around_model
from agents_sync.kernel.scope import Scope
from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    LlmChunk,
    LlmResponse,
    SearchFinishedChunk,
    SearchStartedChunk,
    TextChunk,
    ThinkingChunk,
    ToolCall,
)
from agents_sync.model.chunks import (
    CallIds,
    checked,
    from_chunks,
    refusal_error,
    to_chunks,
    with_call_ids,
)

#: Some models write this before a tool's name.
_NAMESPACE = "functions."


class ReplyFilteredError(ProviderError):
    """The provider took the request, but the model refused it or its reply was filtered."""


class Attempts:
    """The attempts of one model task. With `hold`, it keeps the text back until `release`.

    `resumes` is the text of a paused reply that this task goes on with.
    """

    def __init__(
        self,
        scope: Scope,
        skill_name: str,
        *,
        streaming: bool,
        hold: bool,
        answer_format: AnswerFormat | None = None,
        resumes: str = "",
    ) -> None:
        self._resumes = resumes
        self._answer_format = answer_format
        self._scope = scope
        self._task_id = scope.in_task().id
        self._skill_name = skill_name
        self._streaming = streaming
        self._shows_text = streaming and not hold
        self._number = 0
        #: The latest attempt's text as it came, if that attempt returned; and what has been shown.
        self._received: list[str] | None = None
        self._text: list[str] = []
        self._token_fields: dict[str, object] = {}
        self._ids = CallIds()
        self._open_calls: dict[str, str] = {}
        #: The tools that the latest request let the model call, as middleware passed it on.
        self.offered: list[str] = []

    def call(self, middleware: Sequence[Middleware], call: ModelCall) -> LlmResponse:
        earlier = self._number
        if middleware:
            unsent = CountedCall(self._scope, call.client, call.request)
            response = around_model(middleware, self._scope, self._attempt, call, self._note_tools)
            response = self._tidied(with_call_ids(response))
            if self._number == earlier:
                unsent.finish_unsent(response)
            self._check_not_filtered(response)
        else:
            response = self._attempt(call)
        # Middleware may have answered by itself, or changed the calls: show what will happen.
        self._abandon_calls(keep={call.id for call in response.message.tool_calls})
        if self._received is None:
            self._show(ThinkingChunk(response.message.thinking))
            if self._shows_text:
                self._token(response.message.text)
        for made in response.message.tool_calls:
            if made.id not in self._open_calls:
                self._start_call(made.id, made.name)
                self._arguments(made.id, made.arguments)
        return response

    def _note_tools(self, call: ModelCall) -> None:
        """Each middleware's call is noted too, since it may answer by itself, as a cache does."""
        request = call.request
        self.offered = [spec.name for spec in request.tools] if request.allow_tools else []

    def _tidied(self, response: LlmResponse) -> LlmResponse:
        """The reply with its calls as providers want them sent back: exact names, valid JSON."""
        message = response.message
        content = tuple(
            [self._tidied_call(p) if type(p) is ToolCall else p for p in message.content]
        )
        if content == message.content:
            return response
        return replace(response, message=replace(message, content=content))

    def _tidied_call(self, call: ToolCall) -> ToolCall:
        name, arguments = self._name(call.name), call.arguments
        if not arguments.isprintable():
            arguments = with_breaks_escaped(arguments)
        if (name, arguments) == (call.name, call.arguments):
            return call
        return replace(call, name=name, arguments=arguments)

    def _name(self, written: str) -> str:
        name = written.removeprefix(_NAMESPACE)
        return name if name in self.offered else written

    def _check_not_filtered(self, response: LlmResponse) -> None:
        """Whatever text came with a refusal is no answer, and would make later turns fail too."""
        if error := refusal_error(response):
            self._abandon_calls(keep=set())
            raise ReplyFilteredError(str(error), kind=error.kind)

    def _attempt(self, call: ModelCall) -> LlmResponse:
        scope, token = self._scope, self._scope.token
        token.check()
        if call.request.web_search:
            call.client.check_web_search()
        self._abandon_calls(keep=set())
        self._number += 1
        self._received = None
        self._text = []
        self._ids = CallIds()
        self._note_tools(call)
        self._send(
            events.ModelCallStarted,
            attempt=self._number,
            answer_format=self._answer_format,
            is_answer=scope.answering,
        )
        request = (
            call.request if call.request.cancel is token else replace(call.request, cancel=token)
        )
        counted = CountedCall(scope, call.client, request, self._number, streamed=self._streaming)
        scope.in_task().destination = counted.destination
        with counted:
            pieces, others = counted.texts, counted.chunks
            if self._streaming:
                stream = call.client.chat_stream(request)
            else:
                stream = to_chunks(call.client.chat(request))
            try:
                for chunk in stream:
                    if token.cancelled:
                        token.check()
                    if type(chunk) is TextChunk:
                        pieces.append(chunk.text or "")
                        if self._shows_text:
                            self._token(chunk.text)
                    else:
                        others.append(chunk)
                        self._show(chunk)
            finally:
                if isinstance(stream, Generator):
                    stream.close()
            response = self._ids.apply(checked(from_chunks([TextChunk("".join(pieces)), *others])))
            counted.finish(response)
        self._check_not_filtered(response)  # within the attempt, so that `Fallback` sees it
        self._received = pieces
        return self._tidied(response)

    def _show(self, chunk: LlmChunk) -> None:
        if type(chunk) is ThinkingChunk:
            if self._shows_text and chunk.text:
                self._send(
                    events.ThinkingDelta,
                    skill_name=self._skill_name,
                    text=chunk.text,
                    attempt=self._number or 1,
                    is_prompt=self._scope.writes_prompt,
                    is_answer=self._scope.answering,
                )
        elif type(chunk) is CallStartedChunk:
            self._start_call(self._ids.start(chunk.call_id), self._name(chunk.name))
        elif type(chunk) is ArgumentsChunk:
            self._arguments(self._ids.latest(chunk.call_id), chunk.delta_json)
        elif type(chunk) is SearchStartedChunk:
            self._send(events.WebSearchStarted, search_id=chunk.search_id, query=chunk.query)
        elif type(chunk) is SearchFinishedChunk:
            self._send(
                events.WebSearchFinished,
                search_id=chunk.search_id,
                query=chunk.query,
                urls=tuple([each.url for each in chunk.results if each.url]),
                error_code=chunk.error,
            )
        elif type(chunk) not in (CallFinishedChunk, EndChunk):
            raise OutputError(
                "A model client's chat_stream must yield chunks, such as TextChunk(text), "
                f"not a {type(chunk).__name__}."
            )

    def _start_call(self, call_id: str, name: str) -> None:
        self._open_calls[call_id] = name
        call = {"call_id": call_id, "tool_name": name}
        self._send(events.ToolCallStarted, skill_name=self._skill_name, **call)

    def _arguments(self, call_id: str, delta_json: str) -> None:
        if call_id in self._open_calls:
            self._send(events.ToolCallArgumentsDelta, call_id=call_id, delta_json=delta_json)

    def _token(self, text: str) -> None:
        scope = self._scope
        if not text:
            return
        if not self._text:
            self._token_fields = {
                "agent_id": scope.agent_id,
                "run_id": scope.run_id,
                "path": scope.path,
                "task_id": self._task_id,
                "skill_name": self._skill_name,
                "text": "",
                "attempt": self._number or 1,
                "is_prompt": scope.writes_prompt,
                "is_answer": scope.answering,
            }
            self._text += [self._resumes, "\n\n"] if self._resumes else []
            scope.show_draft(self._text)
        self._text.append(text)
        # A frozen dataclass's __init__ would cost as much as parsing the token did.
        event, fields = object.__new__(events.Token), self._token_fields.copy()
        fields["text"] = text
        object.__setattr__(event, "__dict__", fields)
        scope.publish(event)

    def release(self, answer: str) -> None:
        """Send the text that was held: as it came, or in one piece if `answer` differs from it."""
        if self._streaming:
            pieces = self._received or []
            for text in pieces if "".join(pieces) == answer else [answer]:
                self._token(text)

    def discard_calls(self) -> None:
        """Finish the calls of a reply that is not used."""
        self._abandon_calls(keep=set())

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
                outcome="not_run",
            )

    def _send(self, kind: Callable[..., events.LiveEvent], **fields: Any) -> None:
        self._scope.send(kind, task_id=self._task_id, **fields)

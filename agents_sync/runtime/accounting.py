"""Counting a model call in a run's usage."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from agents_sync.events import ModelCallCompleted
from agents_sync.model import LlmChunk, LlmRequest, LlmResponse, ModelClient
from agents_sync.model.chunks import EndChunk, from_chunks

if TYPE_CHECKING:
    from agents_sync.runtime.scope import Scope


def account(
    scope: "Scope", client: ModelClient, response: LlmResponse, attempts: int, began: float
) -> None:
    usage = response.usage
    scope.record(
        ModelCallCompleted,
        task_id=scope.current.id if scope.current else "",
        model=client.model or type(client).__name__,
        provider=client.provider,
        attempts=attempts,
        tool_calls=len(response.message.tool_calls),
        duration=time.monotonic() - began,
        usage=usage,
        estimated_cost=client.price.of(usage) if client.price and usage else None,
    )


class Accounted(ModelClient):
    """A client for a hook's own calls."""

    def __init__(self, scope: "Scope", client: ModelClient) -> None:
        self._scope = scope
        self._client = client
        self.model = client.model
        self.provider = client.provider
        self.price = client.price

    def chat(self, request: LlmRequest) -> LlmResponse:
        began = time.monotonic()
        response = self._client.chat(replace(request, cancel=self._scope.token))
        account(self._scope, self._client, response, 0, began)
        return response

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        began, chunks = time.monotonic(), []
        for chunk in self._client.chat_stream(replace(request, cancel=self._scope.token)):
            chunks.append(chunk)
            if isinstance(chunk, EndChunk):
                account(self._scope, self._client, from_chunks(chunks), 0, began)
            yield chunk

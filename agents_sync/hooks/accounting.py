"""What `ctx.accounted` gives: a client whose calls are part of a run."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from agents_sync.hooks.middleware import Middleware, ModelCall, around_model, outside_own_call
from agents_sync.kernel.context import RunContext
from agents_sync.model import CancelToken, LlmChunk, LlmRequest, LlmResponse, ModelClient
from agents_sync.model.chunks import EndChunk, from_chunks, to_chunks

#: Records a client's response, the number of attempts, and when the call began.
Account = Callable[[ModelClient, LlmResponse, int, float], None]


class AccountedClient(ModelClient):
    """Its calls go through the runtime's middleware, count in the run's usage and stop with it."""

    def __init__(
        self,
        client: ModelClient,
        ctx: RunContext,
        token: CancelToken,
        account: Account,
        middleware: Sequence[Middleware],
    ) -> None:
        self._client = client
        self._ctx = ctx
        self._token = token
        self._account = account
        self._middleware = middleware
        self.model = client.model
        self.provider = client.provider
        self.price = client.price

    def chat(self, request: LlmRequest) -> LlmResponse:
        middleware = outside_own_call(self._middleware)
        return around_model(middleware, self._ctx, self._call, ModelCall(self._client, request))

    def _call(self, call: ModelCall) -> LlmResponse:
        began = time.monotonic()
        response = call.client.chat(replace(call.request, cancel=self._token))
        self._account(call.client, response, 0, began)
        return response

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        """Middleware may change the whole reply, so with any the chunks come only at its end."""
        if outside_own_call(self._middleware):
            yield from to_chunks(self.chat(request))
            return
        began, chunks = time.monotonic(), []
        for chunk in self._client.chat_stream(replace(request, cancel=self._token)):
            chunks.append(chunk)
            if isinstance(chunk, EndChunk):
                self._account(self._client, from_chunks(chunks), 0, began)
            yield chunk

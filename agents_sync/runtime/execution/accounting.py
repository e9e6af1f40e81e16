"""A client whose calls count towards a run's usage, and stop with the run."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from agents_sync.model import CancelToken, LlmChunk, LlmRequest, LlmResponse, ModelClient
from agents_sync.model.chunks import EndChunk, from_chunks

#: Records a client's response, the number of attempts, and when the call began.
Account = Callable[[ModelClient, LlmResponse, int, float], None]


class AccountedClient(ModelClient):
    def __init__(self, client: ModelClient, token: CancelToken, account: Account) -> None:
        self._client = client
        self._token = token
        self._account = account
        self.model = client.model
        self.provider = client.provider
        self.price = client.price

    def chat(self, request: LlmRequest) -> LlmResponse:
        began = time.monotonic()
        response = self._client.chat(replace(request, cancel=self._token))
        self._account(self._client, response, 0, began)
        return response

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        began, chunks = time.monotonic(), []
        for chunk in self._client.chat_stream(replace(request, cancel=self._token)):
            chunks.append(chunk)
            if isinstance(chunk, EndChunk):
                self._account(self._client, from_chunks(chunks), 0, began)
            yield chunk

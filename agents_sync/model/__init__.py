"""Messages, replies and the `ModelClient` interface. Nothing here does I/O."""

from agents_sync.events.source import Source
from agents_sync.model.cancel import CancelToken
from agents_sync.model.chunks import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    FinishReason,
    LlmChunk,
    LlmResponse,
    SearchFinishedChunk,
    SearchStartedChunk,
    TextChunk,
    ThinkingChunk,
)
from agents_sync.model.client import LlmRequest, ModelClient, Price, ToolSpec
from agents_sync.model.files import File
from agents_sync.model.messages import Message, Part, Text, Thinking, ToolCall, ToolResult
from agents_sync.model.web_search import WebSearch

__all__ = [
    "ArgumentsChunk",
    "CallFinishedChunk",
    "CallStartedChunk",
    "CancelToken",
    "EndChunk",
    "File",
    "FinishReason",
    "LlmChunk",
    "LlmRequest",
    "LlmResponse",
    "Message",
    "ModelClient",
    "Part",
    "Price",
    "SearchFinishedChunk",
    "SearchStartedChunk",
    "Source",
    "Text",
    "TextChunk",
    "Thinking",
    "ThinkingChunk",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "WebSearch",
]

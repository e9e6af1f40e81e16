"""Amazon Bedrock and Google's Vertex AI: other addresses and signatures for the same protocols."""

from collections.abc import Callable

from agents_sync.providers.clouds.bedrock import bedrock
from agents_sync.providers.clouds.common import Cloud
from agents_sync.providers.clouds.vertex import vertex

__all__ = ["CLOUDS", "Cloud"]

CLOUDS: dict[str, Callable[..., Cloud]] = {"bedrock": bedrock, "vertex": vertex}

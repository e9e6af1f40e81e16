"""Use the tools of an MCP server, over stdio or streamable HTTP, with no event loop."""

from agents_sync.mcp.failures import McpError
from agents_sync.mcp.server import McpServer

__all__ = ["McpError", "McpServer"]

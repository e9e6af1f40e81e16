"""MCP servers for tests: a small one of our own, the official SDK's, and those from npm."""

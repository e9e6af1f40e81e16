"""OpenAI's two APIs, and the servers that imitate them."""

"""Answer a question about a folder, through the filesystem MCP server. It needs Node.

MODEL=ollama:llama3.2 python examples/ask_a_folder.py docs "How do approvals work?"
"""

import argparse
import os
from pathlib import Path

from agents_sync import Agent, Token, ToolCallFinished
from agents_sync.mcp import McpServer

parser = argparse.ArgumentParser(description="Answer a question about a folder.")
parser.add_argument("folder", nargs="?", default=".", type=Path)
parser.add_argument("question", nargs="?", default="What is in this folder?")
options = parser.parse_args()
folder = options.folder.resolve()

files = McpServer.stdio(
    ["npx", "-y", "@modelcontextprotocol/server-filesystem", folder],
    only=["list_directory", "search_files", "read_text_file"],  # Nothing that writes.
)
prompt = f"Answer from the files in {folder}. List and read them first, and name your sources."
model = os.environ.get("MODEL") or "ollama:llama3.2"
agent = Agent("librarian", model=model, prompt=prompt, tools=[files])

with files, agent.session(options.question, timeout=300) as session:
    for event in session.iter_events():
        match event:
            case Token(text=text):
                # A model's text may hold terminal control codes.
                print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)
            case ToolCallFinished(tool_name=name, arguments=arguments):
                print(f"[{name!r} with {arguments}]")
    session.result()  # Raises if the run failed.
    print()

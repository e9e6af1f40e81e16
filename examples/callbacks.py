"""A plain script with callbacks: no event loop, no generators, no type annotations.

MODEL=ollama:llama3.2 python examples/callbacks.py
"""

import os
import sys

from agents_sync import Agent, AgentsError, Listener, Token


def print_token(event):
    if isinstance(event, Token):
        # A model's text may hold control codes, which a terminal would obey.
        sys.stdout.write("".join(c for c in event.text if c.isprintable() or c == "\n"))
        sys.stdout.flush()


class Counter(Listener):
    def __init__(self):
        self.pieces = 0
        self.verdict = "unfinished"

    def on_event(self, event):
        if isinstance(event, Token):
            self.pieces += 1

    def on_complete(self, outcome):
        self.verdict = "complete"

    def on_error(self, error):
        self.verdict = type(error).__name__


def main(model):
    agent = Agent("helper", model=model, prompt="Be brief.")
    counter = Counter()
    # This returns at once. Each listener is called on a thread of its own.
    session = agent.stream("Why is the sky blue?", print_token, counter)
    try:
        session.result()  # Waits for the run, then for the listeners.
    finally:
        print(f"\n[{counter.pieces} pieces, {counter.verdict}]")


if __name__ == "__main__":
    try:
        main(os.environ.get("MODEL") or sys.exit("Set MODEL, for example to ollama:llama3.2."))
    except AgentsError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

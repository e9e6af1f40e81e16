"""Opening the runnable, the store and the conversation that a command's flags name."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from agents_sync import Answer
from agents_sync._text import error_text
from agents_sync.agent.agent import Agent
from agents_sync.checks import UserScope, check_id, check_seconds
from agents_sync.codec import codec_for, explain
from agents_sync.compose.options import ContinueOptions
from agents_sync.compose.runnable import Runnable
from agents_sync.conversations import ThreadStatus
from agents_sync.errors import ConfigurationError, InputError, ThreadNotFoundError
from agents_sync.events import Event
from agents_sync.model import File, Message
from agents_sync.providers import client_for
from agents_sync.runtime import Runtime, conversation_of, with_store
from agents_sync.sessions import Session
from agents_sync.store import open_store
from agents_sync.streaming import Stream


def choose_runnable(
    model: str | None, base_url: str | None, system: str | None, agent: str | None
) -> Runnable[Any, Any]:
    if model is not None and agent is None:
        return Agent("assistant", model=client_for(model, base_url), prompt=system or "")
    if agent is None or model is not None:
        raise ConfigurationError("Give one of --model PROVIDER:NAME and --agent MODULE:ATTRIBUTE.")
    if base_url is not None or system is not None:
        raise ConfigurationError("--base-url and --system go with --model. An --agent has its own.")
    return imported_runnable(agent)


def imported_runnable(agent: str) -> Runnable[Any, Any]:
    found = imported("--agent", agent)
    if not isinstance(found, Runnable):
        raise ConfigurationError(
            f"{agent} is a {type(found).__name__}. Name an agent, an operator or a graph."
        )
    return found


def imported(flag: str, spec: str) -> object:
    """Import the object that MODULE:ATTRIBUTE names. `flag` is how errors name its source."""
    module, _, attribute = spec.strip().rpartition(":")
    module = re.sub(r"[/\\]", ".", os.path.normpath(module).removesuffix(".py"))
    if not all(word.isidentifier() for word in f"{module}.{attribute}".split(".")):
        raise ConfigurationError(
            f"{flag} takes MODULE:ATTRIBUTE, such as myapp.agents:helper, for a module that "
            f"Python can import from this folder; not {spec!r}."
        )
    sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except Exception as error:
        raise ConfigurationError(f"Cannot import {module!r}. {error_text(error)}") from error
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise ConfigurationError(f"{module!r} has no attribute {attribute!r}.")
        found = getattr(found, name)
    return found


@contextmanager
def existing_store(url: str, *, writable: bool = False) -> Iterator[Runtime]:
    """A runtime on a database that is already a store. A mistyped URL creates nothing."""
    if writable:
        with open_store(url, read_only=True) as store:
            store.thread("any")
    with open_store(url, read_only=not writable) as store, Runtime(store) as runtime:
        yield runtime


def read_input(runnable: Runnable[Any, Any], text: str) -> Any:
    """The input that `text` stands for: JSON of the input type, or else the text itself."""
    codec = codec_for(runnable.input_type)
    if codec.form is str:
        return text
    try:
        return codec.parse(text)
    except ValueError as error:
        try:
            return codec.validate(text)
        except ValueError:
            raise InputError(
                f"{runnable.name!r} takes {codec.name}, written as JSON: {explain(error)}"
            ) from error


def new_thread_id() -> str:
    return f"chat-{os.urandom(6).hex()}"


@dataclass
class Conversation:
    """A runnable and its conversation. Unless `stored`, the conversation is only in memory."""

    runnable: Runnable[Any, Any]
    thread_id: str
    stored: bool
    options: ContinueOptions
    about: str | None = None

    @property
    def _owner(self) -> dict[str, Any]:
        return {"tenant_id": self.options["tenant_id"], "user_id": self.options["user_id"]}

    def turn(self, input: object, files: Sequence[File] = ()) -> Session[Any]:
        return self.runnable.session(
            input, thread_id=self.thread_id, attachments=files, about=self.about, **self.options
        )

    def resume(self, answers: Sequence[Answer]) -> Session[Any]:
        return self.runnable.resume_session(self.thread_id, answers, **self.options)

    def regenerate(self) -> Session[Any]:
        return self.runnable.regenerate_session(self.thread_id, **self.options)

    def recover(self) -> Session[Any]:
        return self.runnable.recover_session(self.thread_id, **self.options)

    def follow(self, after_seq: int = 0) -> Stream[Event]:
        """The latest turn's events and outcome, whichever process runs it."""
        return self.runnable.runtime.follow(
            self.thread_id, after_seq=after_seq, nested=True, **self._owner
        )

    def cancel(self) -> None:
        self.runnable.runtime.cancel(self.thread_id, **self._owner)

    def history(self) -> list[Message]:
        return conversation_of(self.runnable.runtime, self.thread_id, **self._owner).history()

    def rewind(self) -> list[Message]:
        return self.runnable.runtime.rewind(self.thread_id, **self._owner)

    def status(self) -> ThreadStatus:
        try:
            return self.runnable.runtime.status(self.thread_id, **self._owner)
        except ThreadNotFoundError:
            return ThreadStatus(thread_id=self.thread_id, state="new")


@contextmanager
def open_conversation(
    runnable: Runnable[Any, Any],
    store: str | None,
    thread_id: str | None,
    *,
    tenant_id: str | None,
    user_id: UserScope,
    about: str | None,
    timeout: float | None,
    context: object = None,
) -> Iterator[Conversation]:
    """Open a conversation in `store`.

    With no `store`, a `thread_id` names one in the runnable's own store. With neither, the
    conversation is kept in memory.
    """
    if timeout is not None:
        check_seconds("timeout", timeout, InputError)
    check_id("about", about)
    stored = store is not None or thread_id is not None
    with ExitStack() as stack:
        if store is not None or thread_id is None:
            url = "memory://" if store is None else store
            runtime = with_store(runnable.runtime, url)
            stack.callback(runtime.close, 0)
            runnable = runnable.with_runtime(runtime)
        options = ContinueOptions(
            tenant_id=tenant_id, user_id=user_id, timeout=timeout, context=context
        )
        thread_id = new_thread_id() if thread_id is None else thread_id
        conversation = Conversation(runnable, thread_id, stored, options, about)
        try:
            conversation.status()  # Refuses a bad id, store or tenant before anything is typed.
        except ConfigurationError as error:
            if store is not None:
                raise
            raise ConfigurationError(
                f"Thread {thread_id!r} needs a store. Pass --store sqlite:///runs.db, or give "
                f"{runnable.name!r} a Runtime that has one."
            ) from error
        yield conversation

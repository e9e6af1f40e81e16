"""A `RunContext` for calling a tool directly."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar, overload

from agents_sync.compose.runnable import Runnable
from agents_sync.errors import UsageError
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.scope import Scope, Task
from agents_sync.model import File

T = TypeVar("T")


class _NeverRun(Runnable):
    def run(self, ctx: RunContext, input: str) -> str:
        raise NotImplementedError


class _FakeScope(Scope):
    def ask(self, question: object, *, expires: timedelta | None = None) -> Any:
        raise UsageError(
            "A fake context has nobody to ask. Run the tool in an agent with a ScriptedModel, "
            "and resume its thread with Answer.reply."
        )


@overload
def fake_context(
    context: T,
    *,
    thread_id: str | None = ...,
    tenant_id: str | None = ...,
    user_id: str | None = ...,
    about: str | None = ...,
    approved_by: str | None = ...,
    attachments: Sequence[File] = ...,
) -> RunContext[T]: ...


@overload
def fake_context(
    *,
    thread_id: str | None = ...,
    tenant_id: str | None = ...,
    user_id: str | None = ...,
    about: str | None = ...,
    approved_by: str | None = ...,
    attachments: Sequence[File] = ...,
) -> RunContext: ...


def fake_context(
    context: object = None,
    *,
    thread_id: str | None = None,
    tenant_id: str | None = None,
    user_id: str | None = None,
    about: str | None = None,
    approved_by: str | None = None,
    attachments: Sequence[File] = (),
) -> RunContext:
    """The context of a run that is never started. Its tasks run, and nothing is stored."""
    options = {"context": context, "thread_id": thread_id, "tenant_id": tenant_id}
    options |= {"user_id": user_id, "about": about}
    run = _NeverRun("test")._new_run("new", options=options)
    run.journal.attach(run)
    return _FakeScope(
        run,
        run.token,
        "test",
        prefix=("tool",),
        current=Task("tool", run.journal.next_id()),
        approved_by=approved_by,
        attachments=tuple(attachments),
    )

"""`Runnable`: what agents, operators and graphs share, and every way of running one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack, cast

from typing_extensions import TypeVar

from agents_sync import conversations
from agents_sync.checks import as_id, check_id, check_name
from agents_sync.codec import Codec, codec_for, explain
from agents_sync.compose.options import (
    ContinueOptions,
    MapOptions,
    RegenerateOptions,
    SubmitOptions,
    TurnOptions,
)
from agents_sync.compose.overrides import (
    Override,
    client_of,
    override_of,
    overriding,
    overriding_store,
)
from agents_sync.compose.structure import shape, walk
from agents_sync.conversations.request import IfBusy, StoredRequest
from agents_sync.errors import AnswerError, ConfigurationError, InputError, OutputError
from agents_sync.events import Cancelled, Completed, Failed, Pending
from agents_sync.kernel import turn
from agents_sync.kernel.answers import Answer
from agents_sync.kernel.context import RunContext
from agents_sync.kernel.journal import new_id
from agents_sync.kernel.request import RequestKind, RunRequest
from agents_sync.kernel.run import Run
from agents_sync.model import File, ModelClient
from agents_sync.runtime import Runtime, default_runtime
from agents_sync.sessions import Session
from agents_sync.streaming.listeners import AnyListener

if TYPE_CHECKING:
    from typing_extensions import TypeForm

IN_contra = TypeVar("IN_contra", contravariant=True, default=str)
OUT_co = TypeVar("OUT_co", covariant=True, default=str)
NEXT = TypeVar("NEXT")
ROW = TypeVar("ROW")
F = TypeVar("F", bound=Callable[..., Any])

_PLAIN_FIELDS = RunRequest.__dataclass_fields__.keys()


def output_is_checked(run: F) -> F:
    """Mark a `run` whose output has been validated already, since a validator may transform it.

    The mark is on the method, so the output of a subclass's own `run` is still checked.
    """
    vars(run)["output_is_checked"] = True
    return run


class Runnable(ABC, Generic[IN_contra, OUT_co]):
    """An agent, operator or graph. It keeps no state, so it serves any number of threads at once.

    To write one, call `__init__` and define `run`.
    """

    _guards_input = False
    #: Whether a model reads the input, which therefore cannot be blank even within a run.
    _needs_query = False

    def __init__(
        self,
        name: str,
        *,
        input_type: "TypeForm[IN_contra]" = str,  # type: ignore[assignment]
        output_type: "TypeForm[OUT_co]" = str,  # type: ignore[assignment]
        members: Sequence["Runnable[Any, Any]"] = (),
        description: str = "",
        runtime: Runtime | None = None,
    ) -> None:
        self.name = check_name(f"A {type(self).__name__}", name)
        self.description = description
        self._input: Codec[Any] = codec_for(input_type)
        self._output: Codec[Any] = codec_for(output_type)
        self._members = runnables(self.name, members)
        self._runtime = _checked_runtime(runtime)
        #: The key by which an `override` finds this runnable and its copies.
        self._identity = object()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {self._input.name} -> {self._output.name}>"

    @property
    def input_type(self) -> Any:
        return self._input.form

    @property
    def output_type(self) -> Any:
        return self._output.form

    @property
    def members(self) -> Sequence["Runnable[Any, Any]"]:
        """The runnables that this one may run."""
        return self._members

    @property
    def runtime(self) -> Runtime:
        """Its own runtime or else the first that a member has. Only the outermost's is used."""
        within = walk(self) if self.members else [self]
        runtimes = (override_of(each._identity).runtime or each._runtime for each in within)
        return next(filter(None, runtimes), default_runtime)

    @abstractmethod
    def run(self, ctx: RunContext, input: IN_contra, /) -> OUT_co:
        """Plain blocking code, which the runtime calls; others call `invoke` or `ctx.run`.

        Resuming and recovering call it again from the top. So whatever has an effect, or might
        come out differently, belongs in `ctx.task`, `ctx.run` or `ctx.run_all`.
        """

    # Running

    def _new_run(self, kind: RequestKind, **fields: Any) -> Run:
        allowed = TurnOptions if kind == "new" else ContinueOptions
        return self.runtime._new_run(self._request(kind, allowed, **fields))

    def _request(self, kind: RequestKind, allowed: Any, options: Any, **fields: Any) -> RunRequest:
        for keyword in options.keys() - (known := allowed.__optional_keys__):
            raise TypeError(f"Unknown keyword {keyword!r}. Use: {', '.join(sorted(known))}.")
        fields |= options
        for keyword in options.keys() & ("user_id", "about"):
            fields[keyword] = as_id(keyword, fields[keyword])
        is_plain = fields.get("thread_id") is None and fields.keys() <= _PLAIN_FIELDS
        return (RunRequest if is_plain else StoredRequest)(member=self, kind=kind, **fields)

    def invoke(self, input: IN_contra, **options: Unpack[TurnOptions]) -> OUT_co:
        """Run a turn in this thread, tools included, and return its output."""
        output: OUT_co = turn.invoke(self._new_run("new", input=input, options=options))
        return output

    async def ainvoke(self, input: IN_contra, **options: Unpack[TurnOptions]) -> OUT_co:
        """Run a turn on a worker. Cancelling the task cancels the run."""
        return await self.session(input, **options)

    def session(self, input: IN_contra, **options: Unpack[TurnOptions]) -> Session[OUT_co]:
        """Make a session for one turn. It starts when it is first iterated, started or awaited."""
        return Session(self._new_run("new", input=input, options=options))

    def stream(
        self, input: IN_contra, *listeners: AnyListener, **options: Unpack[TurnOptions]
    ) -> Session[OUT_co]:
        """Start a turn, and give its events to each listener, on a thread of its own."""
        return self.session(input, **options).start(*listeners)

    def map(
        self: "Runnable[ROW, OUT_co]",
        inputs: Iterable[ROW],
        *,
        concurrency: int = 8,
        resume: str | None = None,
        **options: Unpack[MapOptions],
    ) -> Generator[tuple[ROW, Completed[OUT_co] | Failed | Cancelled], None, None]:
        """Run a turn for each input, `concurrency` at a time. Yield `(input, outcome)` in order.

        `inputs` is read lazily, in this thread. Behind a slow row, up to 10,000 others go on.
        A row that fails does not stop the rest, unless they would all fail: a wrong key, a spent
        quota or a spent `Limit` is raised, after the rows that have completed. Leaving the loop
        cancels what is under way. The options apply to every row, and `timeout` to each one.

        `resume` is a name under which the runtime's store keeps the completed rows, so that the
        same call does not run them again. They are known by their tenant, user, input, files and
        history. `context`, tools, and a prompt or model that a function gives are not compared.
        """
        from agents_sync.compose.mapping.pool import Pool

        request = self._request("new", MapOptions, options)
        return Pool(self, self.runtime, request, inputs, concurrency, resume).outcomes()

    def resume(
        self, thread_id: str, answers: Sequence[Answer], **options: Unpack[ContinueOptions]
    ) -> OUT_co:
        """Answer some or all of what a suspended thread waits for, and go on in this thread."""
        run = self._new_run("resume", thread_id=thread_id, answers=answers, options=options)
        output: OUT_co = turn.invoke(run)
        return output

    def resume_session(
        self, thread_id: str, answers: Sequence[Answer], **options: Unpack[ContinueOptions]
    ) -> Session[OUT_co]:
        """Like `resume`, but returns a session that has not yet started."""
        run = self._new_run("resume", thread_id=thread_id, answers=answers, options=options)
        return Session(run)

    def recover(self, thread_id: str, **options: Unpack[ContinueOptions]) -> OUT_co:
        """Continue a failed, cancelled or crashed turn in this thread. No finished task repeats."""
        output: OUT_co = turn.invoke(self._new_run("recover", thread_id=thread_id, options=options))
        return output

    def recover_session(
        self, thread_id: str, **options: Unpack[ContinueOptions]
    ) -> Session[OUT_co]:
        """Like `recover`, but returns a session that has not yet started."""
        return Session(self._new_run("recover", thread_id=thread_id, options=options))

    def regenerate(self, thread_id: str, **options: Unpack[RegenerateOptions]) -> OUT_co:
        """Ask the model for the last turn's answer again. The turn's tool calls are kept.

        The old answer stays unless the new one completes.
        """
        request = self._regeneration(thread_id, options)
        output: OUT_co = turn.invoke(self.runtime._new_run(request))
        return output

    def regenerate_session(
        self, thread_id: str, **options: Unpack[RegenerateOptions]
    ) -> Session[OUT_co]:
        """Like `regenerate`, but returns a session that has not yet started."""
        return Session(self.runtime._new_run(self._regeneration(thread_id, options)))

    def _regeneration(self, thread_id: str, options: RegenerateOptions) -> RunRequest:
        fields = {"thread_id": thread_id, "regenerates": True}
        return self._request("new", RegenerateOptions, options, **fields)

    def submit(
        self,
        input: IN_contra,
        *,
        thread_id: str,
        if_busy: IfBusy = "refuse",
        after: timedelta | datetime | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Store a message for a worker, tell the runtime's queue, and return its request id.

        If a turn is under way, `if_busy` says whether to "refuse" the message, "queue" it as the
        next turn, or "steer" the running agent with it. With `after`, it waits until then and
        queues. Input guardrails run here, and only they get `context`. `timeout` is for each
        worker's run.
        """
        request_id = new_id() if (given := options.get("request_id")) is None else given
        options["request_id"] = request_id
        request = self._request("new", SubmitOptions, options, input=input, thread_id=thread_id)
        self._submit(request, if_busy, after)
        return request_id

    def submit_answers(
        self, thread_id: str, answers: Sequence[Answer], **options: Unpack[ContinueOptions]
    ) -> str | None:
        """Store answers for a worker to resume with. Returns the turn's request id, if any."""
        fields = {"thread_id": thread_id, "answers": answers}
        return self._submit(self._request("resume", ContinueOptions, options, **fields))

    def submit_regeneration(self, thread_id: str, **options: Unpack[RegenerateOptions]) -> str:
        """Like `regenerate`, but for a worker. Returns the request id."""
        request_id = new_id() if (given := options.get("request_id")) is None else given
        options["request_id"] = request_id
        self._submit(self._regeneration(thread_id, options))
        return request_id

    def _submit_recovery(self, thread_id: str, **options: Unpack[ContinueOptions]) -> str | None:
        return self._submit(self._request("recover", ContinueOptions, options, thread_id=thread_id))

    def _submit(self, request: RunRequest, *waiting: Any) -> str | None:
        check_id("thread_id", request.thread_id, optional=False)
        return conversations.submit(self.runtime._storage, cast(StoredRequest, request), *waiting)

    # Copying and composing

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy shares the types, clients and runtime, which never change."""
        memo.update({id(each): each for each in (self._input, self._output, self._identity)})
        other = memo[id(self)] = copy(self)
        vars(other).update(deepcopy(vars(self), memo))
        return other

    def with_runtime(self, runtime: Runtime) -> Self:
        """A copy that runs in `runtime`."""
        other = copy(self)
        other._runtime = _checked_runtime(runtime)
        return other

    def override(
        self,
        *,
        model: ModelClient | str | None = None,
        runtime: Runtime | None = None,
        store: str | None = None,
    ) -> AbstractContextManager[None]:
        """Within the block, this runnable, its members and their copies use these instead.

        `runtime` replaces the whole runtime. `store`, a URL such as "memory://", gives a copy of it
        with that store and no queue or relay, and closes the copy at the end of the block.

        It is meant for tests. It goes by `contextvars`, so other threads are not affected.
        """
        new = Override(None if model is None else client_of(model), _checked_runtime(runtime))
        identities = [each._identity for each in walk(self)]
        if store is None:
            return overriding(identities, new)
        if not isinstance(store, str):
            raise ConfigurationError(
                f"store is a URL such as 'memory://', not a {type(store).__name__}."
            )
        return overriding_store(identities, new, runtime or self.runtime, store)

    def then(self, other: "Runnable[OUT_co, NEXT]") -> "Runnable[IN_contra, NEXT]":
        """Run `other` on this runnable's output."""
        from agents_sync.compose.pipeline import joined

        return joined(self, other)

    def __or__(self, other: "Runnable[OUT_co, NEXT]") -> "Runnable[IN_contra, NEXT]":
        """`a | b` is the same as `a.then(b)`."""
        return self.then(other)

    def wrap(
        self: "Runnable[IN_contra, str]", student: "Runnable[IN_contra, NEXT]"
    ) -> "Runnable[IN_contra, NEXT]":
        """Run this runnable first, and use its text as `student`'s prompt. Both get the input.

        If `student` is a composition, the prompt goes to all its agents, but not to their
        subagents or handoff targets.
        """
        from agents_sync.compose.pipeline import Wrap

        return Wrap(self, student)

    # Called by the runtime

    @property
    def _reads_steers(self) -> bool:
        """Whether it is known in advance that a model will read a steer before the answer."""
        return False

    def _accept(self, value: object) -> Any:
        """Check a turn's input, or the task that a model has written for this runnable."""
        accepted = self._validated(value)
        if self._is_blank(accepted):
            raise InputError(f"The query for {self.name!r} is blank. Give it some text.")
        return accepted

    def _receive(self, value: object) -> Any:
        """Check what another member passes on. Blank text is refused only if a model reads it."""
        received = self._validated(value)
        if self._needs_query and self._is_blank(received):
            raise OutputError(
                f"What ran before {self.name!r} gave it blank text, which its model cannot "
                "answer. Have that step give some text, or route around it with a Branch."
            )
        return received

    def _is_blank(self, value: Any) -> bool:
        return self.input_type is str and not value.strip()

    def _validated(self, value: object) -> Any:
        try:
            return self._input.validate(value)
        except ValueError as error:
            raise InputError(
                f"{self.name!r} takes {self._input.name}, and this {type(value).__name__} is not "
                f"one: {explain(error)}"
            ) from error

    def _check_file(self, file: File) -> None:
        """Refuse an attachment that no model here could be sent."""
        refusals = []
        for member in self.members:
            try:
                return member._check_file(file)
            except InputError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _guard_input(self, ctx: RunContext, value: Any) -> Any:
        """Pass, rewrite or block the input, before anything of it is stored."""
        return value

    def _deliver(self, value: object) -> OUT_co:
        """Check what `run` has returned."""
        if hasattr(self.run, "output_is_checked"):
            return cast(OUT_co, value)
        return self._checked_output(value)

    def _checked_output(self, value: object) -> OUT_co:
        try:
            output: OUT_co = self._output.validate(value)
        except ValueError as error:
            raise OutputError(
                f"{self.name!r} must give {self._output.name}, and its {type(value).__name__} is "
                f"not one: {explain(error)}"
            ) from error
        return output

    def _layout(self) -> object:
        """What decides the keys of this runnable's tasks, apart from its name and members."""
        return type(self).__name__

    def _shape(self) -> str:
        """A digest of the structure that a replay depends on. Prompts and tools are not in it."""
        return shape(self)

    def _fixed_prompts(self) -> Sequence[str | None]:
        """Its own prompts, with `None` for each that is not text."""
        return ()

    def _fixed_model(self) -> str | None:
        """The name of its own model, if that is known outside a run."""
        return None

    def _edit_faults(self, item: Pending, arguments: Any) -> list[str]:
        """For each tool that `item` may be a call of: why `arguments` do not fit it, or "".

        An agent may have several such tools, if its skills each have one of that name.
        """
        return []

    def _check_edit(self, item: Pending, arguments: Any) -> None:
        """Raise `AnswerError` if an approver's edited arguments do not fit the pending call."""
        faults = [fault for each in walk(self) for fault in each._edit_faults(item, arguments)]
        if faults and all(faults):
            raise AnswerError(f"The edited arguments do not fit {item.tool_name}: {faults[0]}")


def _checked_runtime(runtime: object) -> Runtime | None:
    if not isinstance(runtime, Runtime | None):
        raise ConfigurationError(
            f"runtime must be a Runtime, such as Runtime('sqlite:///runs.db'), not a "
            f"{type(runtime).__name__}."
        )
    return runtime


def runnables(owner: str, members: Sequence[object]) -> tuple[Runnable[Any, Any], ...]:
    checked = []
    for member in members:
        if not isinstance(member, Runnable):
            raise ConfigurationError(
                f"The members of {owner!r} must be agents, operators or graphs, not a "
                f"{type(member).__name__}. For plain code, use Skill(implemented_by=)."
            )
        checked.append(member)
    return tuple(checked)

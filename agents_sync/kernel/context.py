"""What running code can see and do, and what the runtime asks of that code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, Protocol

from typing_extensions import TypeVar

from agents_sync.codec import Codec
from agents_sync.events import Pending
from agents_sync.model import File, ModelClient

if TYPE_CHECKING:
    from typing_extensions import TypeForm

CONTEXT_co = TypeVar("CONTEXT_co", covariant=True, default=Any)
IN_contra = TypeVar("IN_contra", contravariant=True)
OUT_co = TypeVar("OUT_co", covariant=True)
T = TypeVar("T")
IN = TypeVar("IN")
OUT = TypeVar("OUT")


class RunContext(ABC, Generic[CONTEXT_co]):
    """Given to tools, skills, hooks and `Runnable.run`. The runtime makes it.

    In a `RunContext[Customer]`, a type checker knows that `context` is a `Customer`.
    """

    #: The running agent's name, and its place in the composition.
    agent_id: str
    path: tuple[str, ...]
    #: The files attached to the turn's query. A member that reads no history has none.
    attachments: tuple[File, ...] = ()
    #: In a tool that was approved, the `by=` of that answer.
    approved_by: str | None = None

    @property
    @abstractmethod
    def context(self) -> CONTEXT_co:
        """What the caller passed as `context=`. It is never stored."""

    @property
    @abstractmethod
    def run_id(self) -> str:
        """This run's id. A turn that is resumed or recovered is a new run, with a new id."""

    @property
    @abstractmethod
    def thread_id(self) -> str | None:
        """The stored conversation's id, or `None` if this run is not stored."""

    @property
    @abstractmethod
    def tenant_id(self) -> str | None:
        """What the caller passed as `tenant_id=`."""

    @property
    @abstractmethod
    def user_id(self) -> str | None:
        """The conversation's user, whoever began this turn. If it is not stored, `user_id=`."""

    @property
    @abstractmethod
    def about(self) -> str | None:
        """What the conversation concerns, as its first turn's `about=` said."""

    @property
    @abstractmethod
    def cancelled(self) -> bool:
        """Whether this code should stop. Slow tools should look now and then."""

    @property
    @abstractmethod
    def idempotency_key(self) -> str:
        """The same each time this task runs, and different for every other task and turn."""

    @abstractmethod
    def sleep(self, seconds: float) -> None:
        """Like `time.sleep`, but a cancellation unwinds the task at once, leaving no result."""

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Call `callback` if this code is, or becomes, cancelled within the block.

        It runs on a thread of its own, and the block waits for it. What it raises is logged.
        """
        return nullcontext()

    @abstractmethod
    def ask(self, question: object, *, expires: timedelta | None = None) -> Any:
        """Suspend the run until someone replies.

        The task then starts again from its top, and this call returns the reply. If none
        has come within `expires`, it raises `TimeoutError`.
        """

    @abstractmethod
    def emit(self, name: str, version: int, payload: object) -> None:
        """Add a durable event to the current task. It vanishes if the task fails."""

    @abstractmethod
    def progress(self, name: str, version: int, payload: object) -> None:
        """Send a live event. Any thread may; it blocks while the owner's buffer is full."""

    @abstractmethod
    def accounted(self, client: ModelClient) -> ModelClient:
        """`client`, with its calls counted in this run's usage and cancelled with the run."""

    @abstractmethod
    def task(self, name: str, work: Callable[["RunContext"], T], result_type: "TypeForm[T]") -> T:
        """Do `work` once in this turn: on resuming or recovering, return its stored result.

        The task is known by `name`, and by how many of that name came before it here.
        """

    @abstractmethod
    def run(
        self,
        member: "Member[IN, OUT]",
        input: IN,
        *,
        history: bool = False,
        prompt: str | None = None,
        answers: bool = False,
    ) -> OUT:
        """Run a `Runnable` as part of this run, in this thread. It is known by its position.

        With `history` it reads the conversation so far, and the query's attachments. `prompt`
        replaces its agents' own. `answers` says that you will return its output as yours, so its
        text is streamed as the answer.
        """

    @abstractmethod
    def run_all(
        self, members: Sequence[tuple["Member[Any, OUT]", Any]], *, history: bool = False
    ) -> list[OUT]:
        """Run `(runnable, input)` pairs at once, and return their outputs in that order.

        Each gets a copy of its input. A failure cancels the rest. A suspension lets them go as far
        as they can.
        """

    @abstractmethod
    def skill(self, name: str) -> AbstractContextManager[None]:
        """Put `SkillStarted` before a block and, if it succeeds, `SkillCompleted` after it."""


class Member(Protocol[IN_contra, OUT_co]):
    """What the runtime needs of a `Runnable`. `compose/runnable.py` documents each method."""

    name: str
    _input: Codec[Any]
    _output: Codec[Any]
    _guards_input: bool

    @property
    def _reads_steers(self) -> bool: ...

    def run(self, ctx: RunContext, input: IN_contra, /) -> OUT_co: ...

    def _accept(self, value: object) -> Any: ...

    def _receive(self, value: object) -> Any: ...

    def _check_file(self, file: File) -> None: ...

    def _guard_input(self, ctx: RunContext, value: Any) -> Any: ...

    def _deliver(self, value: object) -> OUT_co: ...

    def _shape(self) -> str: ...

    def _check_edit(self, item: Pending, arguments: Any) -> None: ...

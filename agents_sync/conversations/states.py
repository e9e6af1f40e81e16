"""The phases of a stored conversation, and the one table of the transitions between them.

Nothing else in the package sets or compares a stored state, and nothing here does I/O.

A store keeps four facts: the *head*, which says how the latest turn stood at its last commit;
whether a claim is *held*; whether a *cancel was requested*; and the cancel's reason. The phase
follows from those.

A conversation's row has only the latest head. Each turn's head is also *filed*: stored under its
request id, so that a repeated request finds it. A *receipt* is a head that is filed for a message
which began no turn, such as a steer.

    new ──begin──> running ──complete, block──> completed, blocked ──begin──> running
                    │  ▲  └──fail, stop, abandon──> failed, stopped, abandoned ──recover──> running
                    │  ├──resume── suspended <──suspend──┤
                    │  └──work──── queued, interrupted, shut_down <──enqueue, crash, shut_down

To act, a process first takes the claim. Until its first commit, others see the phase "starting",
and if it is refused or dies before then, the phase is again what it was. Two phases are never
written. A running turn whose lease has run out is "interrupted". A turn whose Stop reached no live
run is "stopping": whoever claims the conversation next must first carry out that Stop.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from agents_sync.errors import ThreadBusyError, ThreadStateError
from agents_sync.events import Pending, Usage
from agents_sync.events.outcomes import CancelReason
from agents_sync.frozen import copy_with, frozen
from agents_sync.kernel.request import RequestKind
from agents_sync.model import Message, Source
from agents_sync.model.messages import TurnEnding
from agents_sync.model.turns import Ending
from agents_sync.store.base import Selection, StoredState, ThreadRow, Write

Phase = Literal[
    "new",
    "starting",
    "running",
    "queued",
    "interrupted",
    "shut_down",
    "suspended",
    "stopping",
    "completed",
    "blocked",
    "failed",
    "stopped",
    "abandoned",
]
ListedState = StoredState | Literal["interrupted"]
Action = Literal[
    # What a caller asks for. To "edit" is to begin a turn in place of earlier ones, and to
    # "repeat" is to send a turn's request again. To "decline" is to begin a turn in place of
    # answering a suspended one.
    "begin",
    "edit",
    "resume",
    "recover",
    "repeat",
    "regenerate",
    "decline",
    "rewind",
    # What a worker does: go on with a turn, begin a turn for an item in the inbox, or resume one
    # whose approval or question has expired.
    "work",
    "deliver",
    "expire",
    # How a turn's run ends. "stop" and "fail" can also be done to a turn that no run holds.
    "enqueue",
    "suspend",
    "complete",
    "block",
    "fail",
    "stop",
    "abandon",
    "shut_down",
    "crash",
]

# After a rewind, the phase is "completed" in place of "new" if the last turn left had completed.
_REPLACE: dict[Action, Phase] = {"edit": "running", "rewind": "new"}
_MOVE_ON: dict[Action, Phase] = {"begin": "running", "regenerate": "running", **_REPLACE}
_FREE: dict[Action, Phase] = {"deliver": "running", **_MOVE_ON}
_WORK: dict[Action, Phase] = {
    "work": "running",
    "repeat": "running",
    "stop": "stopped",
    "fail": "failed",
}

TRANSITIONS: dict[Phase, dict[Action, Phase]] = {
    "new": _FREE,
    "starting": {},
    "running": {
        "enqueue": "queued",
        "suspend": "suspended",
        "complete": "completed",
        "block": "blocked",
        "fail": "failed",
        "stop": "stopped",
        "abandon": "abandoned",
        "shut_down": "shut_down",
        "crash": "interrupted",
    },
    "queued": _WORK,
    "interrupted": {"recover": "running", **_WORK, **_MOVE_ON},
    "shut_down": {"recover": "running", **_WORK, **_MOVE_ON},
    "suspended": {
        "resume": "running",
        "expire": "running",
        "decline": "running",
        "stop": "stopped",
        **_REPLACE,
    },
    "stopping": {"stop": "stopped"},
    "completed": _FREE,
    "blocked": _FREE,
    "failed": {"recover": "running", "repeat": "running", **_FREE},
    "stopped": {"recover": "running", **_FREE},
    "abandoned": {"recover": "running", "repeat": "running", "stop": "stopped", **_FREE},
}
#: The actions that go on with the latest turn.
CONTINUING: tuple[Action, ...] = ("resume", "recover", "repeat", "work", "expire")

#: How each phase of a turn is stored: its state, and its cancel's reason.
_STORED: dict[Phase, tuple[StoredState, CancelReason | None]] = {
    "new": ("new", None),
    "running": ("running", None),
    "interrupted": ("running", None),
    "queued": ("queued", None),
    "suspended": ("suspended", None),
    "completed": ("completed", None),
    "blocked": ("blocked", None),
    "failed": ("failed", None),
    "stopped": ("cancelled", "requested"),
    "shut_down": ("cancelled", "shutdown"),
    "abandoned": ("cancelled", "abandoned"),
}
_UNHELD: dict[tuple[str | None, str | None], Phase] = {
    **{stored: name for name, stored in _STORED.items() if name != "running"},
    ("cancelled", None): "stopped",
}

CANCELS: dict[CancelReason, Action] = {
    "requested": "stop",
    "shutdown": "shut_down",
    "abandoned": "abandon",
}
#: The values of `ThreadStatus.state`.
LISTED_STATES = (*get_args(StoredState), "interrupted")
#: Those of them in which a turn goes on without anyone's help.
UNDER_WAY: tuple[ListedState, ...] = ("queued", "running")
#: Finds every tenant's turns that a worker may take, the one that has waited longest first.
UNFINISHED: dict[Phase, Selection] = {
    name: Selection(all_tenants=True, state=state, cancel_reason=why, held=False, oldest_first=True)
    for name, (state, why) in _STORED.items()
    if "work" in TRANSITIONS[name]
}

_ENDINGS: dict[Phase, TurnEnding] = {
    "failed": "failed",
    "interrupted": "failed",
    "stopped": "stopped",
    "shut_down": "stopped",
    "abandoned": "stopped",
    "suspended": "stopped",
}

_CANCELLED = "has a cancelled turn. Recover it, or start a new turn"
_REMEDIES: dict[Phase, str] = {
    "new": "has no turn to go on with. Start one",
    "interrupted": "was interrupted. Recover it, or start a new turn",
    "failed": "has a failed turn. Recover it, or start a new turn",
    "stopped": _CANCELLED,
    "shut_down": _CANCELLED,
    "abandoned": _CANCELLED,
    "blocked": "had its turn blocked by a guardrail. Start a new turn",
    "completed": "has completed its turn. The answer is in runtime.status(thread_id).output",
    "suspended": "is suspended. Answer it with resume(), or drop it with runtime.cancel()",
}


@frozen(kw_only=True)
class Head:
    """A turn, as of its last commit. The names of the fields are part of the store's format.

    A conversation's row has its latest turn's head. A copy is filed under `key`, and stays there.
    """

    state: StoredState = "new"
    turn_id: str
    run_id: str
    agent_id: str
    shape: str
    seq_before_turn: int
    #: The index of its query among the conversation's messages.
    first_message: int = 0
    #: The turn's number, which is `Message.turn` of its messages.
    turn: int = 0
    request_id: str | None = None
    #: Whether its request was the application's, whose ids a user cannot take.
    own: bool = False
    #: Tells whether a repeated request has the same input. It is empty if a guardrail rewrote or
    #: blocked the input, since what was removed could be guessed from it.
    input_digest: str = ""
    #: How many stored messages, from `first_message` on, it replaces. See `editing.py`.
    replaces: int = 0
    #: For a regeneration: how many messages before `first_message` are of the same turn.
    carried: int = 0
    #: Whether its query came from the inbox.
    delivered: bool = False
    #: The names of those who have answered its approvals and questions.
    answered_by: tuple[str, ...] = ()
    #: Only in a steer's receipt: the key of the turn that it joined.
    joined: str = ""

    # How its latest run ended.
    pending: tuple[Pending, ...] = ()
    #: Only the filed copy has these two. See `records.with_output`.
    output: Any = None
    sources: tuple[Source, ...] = ()
    usage: Usage | None = None
    finish_reason: str = "stop"
    #: The guardrail's name and its phase.
    blocked_by: tuple[str, str] | None = None
    #: What `errors.for_visitor` says of its failure, such as the message of a `Block`.
    for_visitor: dict[str, Any] | None = None
    cancel_reason: CancelReason | None = None
    #: The part of an answer that had been written when it ended, perhaps at the token limit.
    stopped_text: str = ""
    cut_off: bool = False
    #: Whether the provider refused its last model call for what was in it.
    refused: bool = False
    #: The ids of the calls that had not begun when it suspended, and of those then declined.
    not_run: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()
    last_seq: int = 0

    # For a turn that workers run.
    #: What the next worker does: begin the turn, resume it or recover it.
    queued_as: RequestKind | None = None
    timeout: float | None = None
    #: How many workers have died in a row while the turn had `tasks_at_crash` finished tasks.
    crashes: int = 0
    tasks_at_crash: int = 0

    @property
    def key(self) -> str:
        """The key that it is filed under. No request id begins with a space, so none can clash."""
        return request_key(self.request_id, self.own) if self.request_id else f" {self.turn_id}"

    @property
    def is_receipt(self) -> bool:
        """Whether it stands for a message that was delivered without beginning a turn."""
        return self.state == "new" and self.request_id is not None

    @property
    def phase(self) -> Phase:
        """The turn's phase, supposing that no run holds it. A running turn is "interrupted"."""
        return _UNHELD[self.state, self.cancel_reason]

    @property
    def is_running(self) -> bool:
        """Whether a run had the turn at its last commit. That run may have died since."""
        return self.state == "running"

    @property
    def is_open(self) -> bool:
        """Whether the turn has yet to end: a worker or an answer takes it further."""
        return self.is_unfinished or self.phase == "suspended"

    @property
    def is_unfinished(self) -> bool:
        """Whether a worker may run it: it is queued, crashed, or was stopped by a shutdown."""
        return allows(self.phase, "work")

    @property
    def awaits_worker(self) -> bool:
        """Whether it was submitted, and a worker has yet to finish it."""
        return self.queued_as is not None and self.is_unfinished

    @property
    def can_continue(self) -> bool:
        """Whether repeating its request continues the turn, rather than giving its outcome."""
        return allows(self.phase, "repeat")

    def remains(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """Return the turn's `messages` as the history will have them, if it goes no further."""
        kind = "cut_off" if self.cut_off else None if self.declined else _ENDINGS.get(self.phase)
        ending = Ending(kind, self.stopped_text, self.refused, self.not_run, self.declined)
        kept = list(ending.applied_to(messages))
        # A regeneration that does not complete leaves the old answer, and none of its own.
        if self.carried and self.phase != "completed":
            while kept and kept[-1].role == "assistant":
                kept.pop()
        return tuple(kept)

    def without_ending(self) -> "Head":
        """Return the head for another run of the turn, without how the last run ended."""
        return copy_with(
            self,
            stopped_text="",
            cut_off=False,
            refused=False,
            for_visitor=None,
            not_run=(),
            last_seq=0,
        )


def request_key(request_id: str, own: bool) -> str:
    """Return the key of a request's filed head and of its inbox item."""
    return f" !{request_id}" if own else request_id


def phase(row: ThreadRow) -> Phase:
    """The phase of a conversation, as of the moment that its row was read."""
    if row.held:
        return "running" if row.state == "running" else "starting"
    return phase_unclaimed(row)


def phase_unclaimed(row: ThreadRow) -> Phase:
    """The phase if no claim were held. A process that has just taken the claim acts on this."""
    found = _UNHELD[row.state, row.cancel_reason]
    return "stopping" if row.cancel_requested and allows(found, "stop") else found


def is_held(row: ThreadRow) -> bool:
    return phase(row) in ("starting", "running")


def is_queued(row: ThreadRow) -> bool:
    """Whether its turn is in the line for a worker, even if someone has just claimed it."""
    return row.state == "queued"


def listed_state(row: ThreadRow) -> ListedState:
    """The state that users see. A conversation is running exactly while it is held."""
    if row.held:
        return "running"
    return "interrupted" if row.state == "running" else row.state


def listed_as(selection: Selection, state: ListedState | None) -> Selection:
    """`selection`, narrowed to the conversations that have this `listed_state`."""
    if state is None:
        return selection
    if state == "running":
        return selection._replace(held=True)
    return selection._replace(state="running" if state == "interrupted" else state, held=False)


def allows(current: Phase, action: Action) -> bool:
    return action in TRANSITIONS[current]


def check(thread_id: str, current: Phase, action: Action) -> None:
    """Raise the error that tells a caller why the table does not allow `action`."""
    if allows(current, action):
        return
    if action in ("work", "deliver", "expire"):
        raise ThreadBusyError(f"Another worker has taken the turn on thread {thread_id!r}.")
    if current == "queued":
        raise ThreadBusyError(
            f"Thread {thread_id!r} has a turn that waits for a worker. Follow it, or cancel it."
        )
    if current not in _REMEDIES:
        raise ThreadBusyError(
            f"Another run holds thread {thread_id!r}. Wait for it to end, or cancel it."
        )
    verb = "start a turn" if action in ("begin", "decline") else action
    raise ThreadStateError(f"Cannot {verb}: thread {thread_id!r} {_REMEDIES[current]}.")


def move(head: Head, current: Phase, action: Action, **changes: Any) -> Head:
    """The head after `action`. A transition that the table lacks is a bug, and a `KeyError`."""
    state, reason = _STORED[TRANSITIONS[current][action]]
    return copy_with(head, state=state, cancel_reason=reason, **{"pending": (), **changes})


def with_head(write: Write, head: Head, text_of: Callable[[Head], str]) -> Write:
    """Return a copy of `write` that also stores `head`. `text_of` gives a head's stored form.

    The head is filed too, unless its turn is running and has no request id. Only the
    filed copy has the output, so that a list of conversations reads no answers.
    """
    text, filed = text_of(head), head.request_id or head.state not in ("running", "new")
    requests = {**write.requests, head.key: text} if filed else write.requests
    if head.output is not None:
        text = text_of(copy_with(head, output=None, sources=()))
    reason = head.cancel_reason
    return copy_with(write, head=text, requests=requests, state=head.state, cancel_reason=reason)


def is_known(head: Head) -> bool:
    """Whether this release knows the state that was read from a store."""
    return (head.state, head.cancel_reason) in _UNHELD

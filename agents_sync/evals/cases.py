"""`Case`, which is written in code, taken from a stored conversation, or read from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import EllipsisType
from typing import Any

from agents_sync.checks import UserScope, as_id, check_id, check_list
from agents_sync.codec import jsonable
from agents_sync.codec.typed import OutputCodec
from agents_sync.errors import InputError
from agents_sync.evals.masking import Mask, masked, masked_message
from agents_sync.model import File, Message
from agents_sync.runtime import Runtime, conversation_of

_IDS = ("tenant_id", "user_id", "about")
_PLAIN_FIELDS = ("name", "earlier", "input", "expected", "approve", "replies", *_IDS)


@dataclass(frozen=True, eq=False)
class Case:
    """One turn to try. `expected` is its right answer, and `history` the turns before it.

    `earlier` are inputs that the variant answers after the history and before `input`, each as a
    turn. Checks get the last turn's output, and the tool calls of all of them.

    Its tools really run, unless it has a `record`. A call that needs approval is rejected, unless
    `approve` is true. `replies` answer its `ctx.ask` questions, in order.
    """

    input: Any
    _: KW_ONLY
    expected: Any = ...
    history: Sequence[Message] = ()
    earlier: Sequence[Any] = ()
    attachments: Sequence[File] = ()
    context: Any = field(default=None, repr=False)
    name: str | None = None
    approve: bool = False
    replies: Sequence[Any] = ()
    tenant_id: str | None = None
    user_id: str | None = None
    about: str | None = None
    #: A stored turn's tool calls and results. If it is given, they answer in the tools' place.
    record: Sequence[Message] | None = None

    def __post_init__(self) -> None:
        check_list("attachments", self.attachments, File)
        check_list("replies", self.replies)
        check_list("earlier", self.earlier)
        if not isinstance(self.name, str | None):
            raise InputError(f"name must be a string, not {type(self.name).__name__}. Use str().")
        for name in _IDS:
            object.__setattr__(self, name, as_id(name, getattr(self, name)))
            check_id(name, getattr(self, name))
        if type(self.approve) is not bool:
            raise InputError(f"approve is True or False, not {self.approve!r}.")
        for name in ("history", "record"):
            if (given := getattr(self, name)) is not None:
                messages = [
                    each if isinstance(each, Message) else Message.from_dict(each)
                    for each in check_list(name, given)
                ]
                object.__setattr__(self, name, tuple(messages))

    @classmethod
    def from_thread(
        cls,
        runtime: Runtime,
        thread_id: str,
        *,
        turn: int | None = None,
        expected: Any = ...,
        context: Any = None,
        name: str | None = None,
        tenant_id: str | None = None,
        user_id: UserScope = ...,
    ) -> "Case":
        """A stored turn, with its files, the turns before it, and the record of its tool calls.

        `turn` counts from 1. By default it is the last one rated -1, or else the last of all.
        The case expects the stored answer, unless `expected` is given or that answer was rated -1.
        """
        conversation = conversation_of(runtime, thread_id, tenant_id, user_id)
        status, messages = conversation.status(), conversation.history_with_files()
        disliked = [each.turn for each in messages if each.rating == -1 and not each.by]
        asked = [each.turn for each in messages if each.role == "user"]
        if turn is None:
            turn = max(disliked or asked, default=1)
        if turn not in asked:
            raise InputError(f"Thread {thread_id!r} has no turn {turn!r} that a user began.")
        said = [each for each in messages if each.turn == turn]
        queries = [each for each in said if each.role == "user"]  # A steer is one too.
        if expected is ... and turn not in disliked:
            for head in conversation.turns():
                # The latest head lacks the output, which only its filed copy has.
                if head.turn == turn and (filed := conversation.turn(head.key)) and filed.output:
                    expected = OutputCodec.plain(filed.output)
        record = [each for each in said if each.tool_calls or each.tool_results]
        return cls(
            "\n\n".join([each.text for each in queries]),
            expected=expected,
            history=[each for each in messages if each.turn < turn],
            attachments=[file for each in queries for file in each.files],
            context=context,
            name=name or f"{thread_id}, turn {turn}",
            tenant_id=status.tenant_id,
            user_id=status.user_id,
            about=status.about,
            record=record or conversation.members_calls(turn),
        )

    def to_dict(self, *, mask: Mask | EllipsisType | None = ...) -> dict[str, Any]:
        """Plain JSON data, without the `context`. `mask(text)` rewrites every text in it.

        A case from a conversation holds a customer's words, so it needs a `mask`, or else
        `mask=None`. With a mask, thinking is left out, and an image or a PDF is refused.
        """
        if mask is ... and self.record is not None:
            raise InputError(
                "This case holds a customer's words. Pass mask=, a function that returns a text "
                "without its personal data, or mask=None to export them as they are."
            )
        blank = Case(...)
        data = {
            name: jsonable(value)
            for name in _PLAIN_FIELDS
            if (value := getattr(self, name)) is not getattr(blank, name)
        }
        messages = {"history": self.history or None, "record": self.record}
        if self.attachments:
            messages["attachments"] = [Message("user", tuple(self.attachments))]
        if callable(mask):
            data = {name: masked(value, mask) for name, value in data.items()}
        elif mask not in (None, ...):
            raise InputError(f"mask is a function of a text, not a {type(mask).__name__}.")
        for name, each in messages.items():
            if each is not None:
                kept = (
                    [masked_message(message, mask) for message in each] if callable(mask) else each
                )
                data[name] = [message.to_dict() for message in kept]
        if self.attachments:
            data["attachments"] = data["attachments"][0]["content"]
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, context: Any = None) -> "Case":
        """Read what `to_dict` gave, or as little as `{"input": ..., "expected": ...}`."""
        known = (*_PLAIN_FIELDS, "history", "attachments", "record")
        if not isinstance(data, Mapping) or "input" not in data:
            raise InputError('A case is a dict that has an "input".')
        for key in data.keys() - known:
            raise InputError(f"A case has no {key!r}. Its keys are: {', '.join(known)}.")
        files = Message.from_dict({"role": "user", "content": data.get("attachments", ())}).files
        return cls(**{**data, "attachments": files}, context=context)

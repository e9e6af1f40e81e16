"""Applying guardrails, which pass, rewrite or block a turn's input, its files and its output."""

from collections.abc import Callable, Sequence
from typing import Any

from agents_sync.codec import to_text
from agents_sync.errors import Block, GuardrailError, InputError, OutputError, UsageError
from agents_sync.events import GuardrailBlocked
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.scope import Scope
from agents_sync.model import File

Validate = Callable[[object], Any]


def apply_all(checks: Sequence[Guardrail], scope: Scope, value: Any, validate: Validate) -> Any:
    """The value after each guardrail in turn. A `Block` blocks the turn."""
    for guardrail in checks:
        try:
            value = apply(guardrail, scope, value, validate)
        except Block as block:
            scope.record(GuardrailBlocked, guardrail=guardrail.name, phase=guardrail.phase)
            error = GuardrailError(
                f"Guardrail {guardrail.name!r} blocked the {guardrail.phase}: {block}",
                guardrail=guardrail.name,
                phase=guardrail.phase,
                reason=str(block),
                message=block.message,
            )
            scope.note_block(error)
            raise error from block
    return value


def apply(guardrail: Guardrail, scope: Scope, value: Any, validate: Validate) -> Any:
    """The value after one guardrail, which may raise `Block`.

    Only a changed value is validated again, since a validator may transform it.
    """
    before = to_text(value)  # It may be changed in place.
    try:
        with scope.user_code():
            result = guardrail.check(scope, value)
    except Suspension:
        # The value is not stored yet, so a resumed run could not check the same one.
        raise UsageError(
            f"Guardrail {guardrail.name!r} cannot wait for a person. Ask in a tool, or in a later "
            "step of a pipeline."
        ) from None
    if isinstance(result, bool) and not isinstance(value, bool):
        raise OutputError(
            f"Guardrail {guardrail.name!r} returned {result}. Return the value, or None, to pass "
            "it; return another to rewrite it; raise Block(reason) to stop."
        )
    passed = value if result is None else result
    if passed is value and to_text(value) == before:
        return value
    try:
        return validate(passed)
    except (InputError, OutputError) as error:
        raise OutputError(
            f"Guardrail {guardrail.name!r} gave a value that cannot be used. {error}"
        ) from error


def guard_query(checks: Sequence[Guardrail], task: Scope, input: Any, validate: Validate) -> Any:
    """The input after the guardrails. They also rewrite the text files in `task.attachments`."""
    task.attachments = guarded_files(of_text(checks, input), task, task.attachments)
    return apply_all(checks, task, input, validate)


def of_text(checks: Sequence[Guardrail], input: object) -> list[Guardrail]:
    """Return those of an input's guardrails that can also check the text of a file."""
    return [each for each in checks if isinstance(input, str) or each.takes_text]


def guarded_files(
    checks: Sequence[Guardrail], scope: Scope, files: Sequence[File]
) -> tuple[File, ...]:
    return tuple(
        file.with_text(apply_all(checks, scope, file.text(), file_text))
        if checks and file.is_text
        else file
        for file in files
    )


def file_text(value: object) -> str:
    if not isinstance(value, str):
        raise OutputError(f"A file's text must stay text, not become a {type(value).__name__}.")
    return value

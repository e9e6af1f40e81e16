"""Applying guardrails, which pass, rewrite or block a turn's input and output."""

from collections.abc import Callable, Sequence
from typing import Any

from agents_sync.codec import to_text
from agents_sync.errors import Block, GuardrailError, InputError, OutputError, UsageError
from agents_sync.events import GuardrailBlocked
from agents_sync.hooks.callbacks import Guardrail
from agents_sync.kernel.answers import Suspension
from agents_sync.kernel.scope import Scope


def _apply(guardrail: Guardrail, scope: Scope, value: Any) -> Any:
    try:
        with scope.user_code():
            result = guardrail.check(scope, value)
    except Block as block:
        scope.record(GuardrailBlocked, guardrail=guardrail.name, phase=guardrail.phase)
        error = GuardrailError(
            f"Guardrail {guardrail.name!r} blocked the {guardrail.phase}: {block}",
            guardrail=guardrail.name,
            phase=guardrail.phase,
            reason=str(block),
        )
        scope.note_block(error)
        raise error from block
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
    return value if result is None else result


def apply_all(
    checks: Sequence[Guardrail], scope: Scope, value: Any, validate: Callable[[object], Any]
) -> Any:
    """Only a changed value is validated again, since a validator may transform it."""
    for guardrail in checks:
        before = to_text(value)  # it may be changed in place
        passed = _apply(guardrail, scope, value)
        if passed is value and to_text(value) == before:
            continue
        try:
            value = validate(passed)
        except (InputError, OutputError) as error:
            raise OutputError(
                f"Guardrail {guardrail.name!r} gave a value that cannot be used. {error}"
            ) from error
    return value

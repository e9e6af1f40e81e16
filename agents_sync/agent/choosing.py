"""Choosing which of an agent's skills serves a turn."""

from collections.abc import Collection
from itertools import count
from typing import Any, cast

from agents_sync.agent.loop import ModelLoop, TurnState
from agents_sync.agent.step import Step, StepCodec
from agents_sync.codec import codec_for
from agents_sync.errors import OutputError
from agents_sync.frozen import frozen
from agents_sync.hooks.callbacks import Hook
from agents_sync.kernel.scope import Scope
from agents_sync.model import Message

_NAME = codec_for(str)


@frozen()
class Chooser:
    """Picks one of `skills`, by asking a model or the agent's `select_skill`."""

    skills: Collection[str]
    ask: ModelLoop | Hook

    def choose(self, scope: Scope, input: Any, query: Message, turn: TurnState) -> str:
        """The chosen skill's name.

        A function's choice is stored as a model's is, in the tasks "choice-N". So a turn keeps
        its skill even if `select_skill` is added or removed before it is resumed.
        """
        select = self.ask
        if isinstance(select, ModelLoop):
            return _ask_model(select, scope, query, turn)

        def choose(task: Scope) -> Step:
            with task.user_code():
                name = self._checked(task, select(task, input))
            return Step(Message.assistant(""), "stop", answer=(name,))

        codec = StepCodec(_NAME, scope.journal.read_file)
        tries = (scope.perform(f"choice-{number}", choose, codec) for number in count())
        return cast(str, next(step.answer[0] for step in tries if step.answer))

    def _checked(self, scope: Scope, name: object) -> str:
        if not isinstance(name, str) or name not in self.skills:
            raise OutputError(
                f"select_skill gave {name!r}, but the skills of {scope.agent_id!r} are "
                f"{', '.join(self.skills)}."
            )
        return name


def _ask_model(loop: ModelLoop, scope: Scope, query: Message, turn: TurnState) -> str:
    """The call counts against the turn's budget, but no guardrail sees its answer."""
    choosing = TurnState(spending=turn.spending)
    step = loop.run(scope, query, choosing)
    turn.spending = choosing.spending
    assert isinstance(step, Step) and step.answer
    return cast(str, step.answer[0])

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
        """A function's choice is the task "select", and a model's are the tasks "choice-N".

        A turn keeps to the tasks that it began with, even if `select_skill` has been added or
        removed since. Otherwise another skill could be given the first one's stored results.
        """

        def ask(scope: Scope) -> str:
            if isinstance(self.ask, ModelLoop):
                return _ask_model(self.ask, scope, query, turn)
            with scope.user_code():
                return self._checked(scope, self.ask(scope, input))

        def ask_as_step(task: Scope) -> Step:
            return Step(Message.assistant(""), "stop", answer=(ask(task),))

        steps = StepCodec(_NAME, scope.read_file)
        if isinstance(self.ask, ModelLoop) and not scope.recall("select", _NAME):
            return ask(scope)
        if not scope.recall("choice-0", steps):
            return cast(str, scope.perform("select", ask, _NAME))
        tries = (scope.perform(f"choice-{number}", ask_as_step, steps) for number in count())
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

"""An unfinished turn keeps its skill, even if `select_skill` is added or removed."""

import pytest

from agents_sync import Agent, Middleware, ProviderError, Skill
from agents_sync.testing import ScriptedModel

DOWN = ProviderError("Down.")
SKILLS = [Skill("poem", prompt="Rhyme."), Skill("essay", prompt="Argue.")]


class Twice(Middleware):
    def wrap_turn(self, ctx, input, call_next):
        return call_next(input) + call_next(input)


def writer(runtime, *replies, select=None, **options):
    options["select_skill"] = select and (lambda query: select)
    return Agent("a", model=ScriptedModel(*replies), skills=SKILLS, runtime=runtime, **options)


def fail(agent):
    with pytest.raises(ProviderError):
        agent.invoke("go", thread_id="t")


def prompt(request):
    return request.system if request.system in ("Rhyme.", "Argue.") else "essay"


@pytest.mark.parametrize(
    ("replies", "before", "after", "output"),
    [
        ([], "poem", None, "Rhyme."),
        ([], "poem", "essay", "Rhyme."),
        (["poem"], None, "essay", "Rhyme."),
        (["no such skill", "poem"], None, "essay", "Rhyme."),
        (["no such skill"], None, "essay", "Argue."),
    ],
    ids=["removed", "changed", "added", "added after two tries", "added before a choice"],
)
def test_a_stored_choice_stands(runtime, replies, before, after, output):
    fail(writer(runtime, *replies, DOWN, select=before))
    agent = writer(runtime, prompt, select=after)
    assert (agent.recover("t"), len(agent.model.requests)) == (output, 1)
    assert agent.invoke("go", thread_id="t") == "Argue."


@pytest.mark.parametrize(
    ("replies", "before", "after"), [([], "poem", None), (["poem"], None, "essay")]
)
def test_a_choice_that_is_still_to_be_made_goes_by_the_new_code(runtime, replies, before, after):
    fail(writer(runtime, *replies, DOWN, select=before, middleware=[Twice()]))
    agent = writer(runtime, prompt, select=after, middleware=[Twice()])
    assert agent.recover("t") == "Rhyme.Argue."

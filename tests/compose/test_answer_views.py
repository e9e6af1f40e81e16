"""Every view of the answer has only the text of the member that gives it."""

import threading
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, computed_field

from agents_sync import (
    Agent,
    Branch,
    Forum,
    Graph,
    InputError,
    Loop,
    Middleware,
    Parallel,
    ProviderError,
    Runnable,
    Runtime,
    Skill,
    Token,
)
from agents_sync.testing import ScriptedModel, call


def says(text, name="a", **options):
    return Agent(name, model=ScriptedModel(lambda request: text), **options)


def code(function, **options):
    return Agent("code", skills=[Skill("code", implemented_by=function)], **options)


class Reviewed(Runnable):
    def __init__(self, first, second, *, answers):
        super().__init__("reviewed", members=[first, second])
        self.answers = answers

    def run(self, ctx, input):
        return ctx.run(self.members[1], ctx.run(self.members[0], input), answers=self.answers)


def delegating(notes):
    model = ScriptedModel(call("notes", task="Think."), "The answer.")
    return Agent("a", model=model).absorb(notes)


STREAMED, WHOLE = ["The ", "answer."], ["The answer."]
OPERATORS = {
    "pipeline": (lambda notes, answer: notes | answer, STREAMED),
    "inner pipeline": (
        lambda notes, answer: Loop(notes | notes, lambda _: None) | answer,
        STREAMED,
    ),
    "wrap": (lambda notes, answer: notes.wrap(answer), STREAMED),
    "branch": (lambda notes, answer: Branch(notes, {str: answer}), STREAMED),
    "forum": (lambda notes, answer: Forum([notes, notes], answer), STREAMED),
    "graph": (lambda notes, answer: Graph(str, {"a": notes, "b": answer}, {"a": "b"}), STREAMED),
    "absorb": (lambda notes, answer: delegating(notes), STREAMED),
    "own": (lambda notes, answer: Reviewed(notes, answer, answers=True), STREAMED),
    "own, unsaid": (lambda notes, answer: Reviewed(notes, answer, answers=False), WHOLE),
    "loop": (lambda notes, answer: Loop(notes | answer, lambda text: None), WHOLE),
    "code last": (lambda notes, answer: notes | code(lambda text: "The answer."), WHOLE),
    "routed graph": (
        lambda notes, answer: Graph(
            str, {"a": notes, "b": answer}, {"a": "b", "b": lambda _: None}
        ),
        WHOLE,
    ),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_views_have_only_the_answer_but_tokens_come_from_every_member(operator):
    build, pieces = OPERATORS[operator]

    def session():
        return build(says("Private notes.", "notes"), says("The answer.")).session("Go.")

    assert list(session().iter_text()) == pieces
    drafts = list(session().iter_partial())
    assert drafts[-1] == "The answer."
    assert all("The answer.".startswith(draft) for draft in drafts)
    tokens = [each for each in session().iter_events() if isinstance(each, Token)]
    assert {each.is_answer for each in tokens if each.agent_id == "notes"} == {False}


def test_parallel_members_give_no_text():
    assert list(Parallel(says("one two"), says("X Y")).session("Go.").iter_text()) == []


def test_a_handoffs_target_answers():
    target = says("The answer.", "target")
    first = Agent("a", model=ScriptedModel(call("transfer_to_target")), handoffs=[target])
    assert list((says("Notes.") | first).session("Go.").iter_text()) == STREAMED


def test_an_earlier_step_of_the_answers_type_gives_no_draft():
    @dataclass
    class Note:
        text: str

    first = says('{"text": "private"}', output_type=Note)
    last = says('{"text": "public"}', input_type=Note, output_type=Note)
    assert "priv" not in repr(list((first | last).session("Go.").iter_partial()))


def test_an_answer_that_was_not_streamed_follows_the_text_that_was():
    class Apologise(Middleware):
        def wrap_turn(self, ctx, input, call_next):
            try:
                return call_next(input)
            except ProviderError:
                return "Sorry."

    broken = Agent(
        "a", model=ScriptedModel(["Hal", ProviderError("Cut.")]), middleware=[Apologise()]
    )
    assert "".join(broken.session("Go.").iter_text()) == "Hal\n\nSorry."
    model = ScriptedModel(["One moment.", call("transfer_to_code")])
    handing = Agent("a", model=model, handoffs=[code(lambda text: "Done.")])
    assert "".join(handing.session("Go.").iter_text()) == "One moment.\n\nDone."


def test_a_member_cannot_answer_past_an_output_guardrail():
    writer = says("It is 4111.")
    agent = code(
        lambda text, ctx: ctx.run(writer, text, answers=True),
        output_guardrails=[lambda text: text.replace("4111", "[card]")],
    )
    assert list(agent.session("Go.").iter_text()) == ["It is [card]."]


@pytest.mark.parametrize(("stopped_in", "kept"), [("notes", ""), ("answer", "answer ")])
def test_stopped_text_is_only_the_answers(stopped_in, kept):
    def member(name):
        pause = [threading.Event()] if name == stopped_in else []
        return Agent(name, model=ScriptedModel([f"{name} ", *pause]))

    with Runtime("memory://") as runtime:
        both = (member("notes") | member("answer")).with_runtime(runtime)
        session = both.session("Go.", thread_id="t")
        for event in session.iter_events():
            if isinstance(event, Token) and event.agent_id == stopped_in:
                session.cancel()
        assert event.partial_text == kept
        assert [each.text for each in runtime.history("t")] == ["Go.", kept][: 1 + bool(kept)]


@dataclass
class Basket:
    items: list[str]


def adding(output_type=int):
    def add(basket):
        basket.items.append("x")
        return output_type(len(basket.items))

    return code(add, input_type=Basket, output_type=output_type)


@pytest.mark.parametrize(
    ("shared", "output"),
    [
        (Parallel(adding(), adding()), (1, 1)),
        (adding(str).wrap(adding()), 1),
        (Branch(adding(), {int: adding()}, pass_input=True), 1),
        (Forum([adding()], code(lambda text: text.partition("\n")[0])), '{"items": []}'),
    ],
    ids=["parallel", "wrap", "branch", "forum"],
)
def test_members_that_share_an_input_each_get_their_own(shared, output):
    assert str(shared.invoke(Basket([]))).replace(" ", "") == str(output).replace(" ", "")


def test_a_shared_input_that_cannot_be_copied_is_refused():
    lock = code(lambda text: threading.Lock(), output_type=object)
    reader = code(lambda value: "ok", input_type=object)
    with pytest.raises(InputError, match="cannot be copied"):
        (lock | Parallel(reader, reader)).invoke("Go.")


class Order(BaseModel):
    euros: int

    @computed_field
    def cents(self) -> int:
        return self.euros * 100


def test_a_stored_output_is_what_the_runs_own_process_shows(tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url) as here, Runtime(url) as elsewhere:
        agent = says('{"euros": 2}', output_type=Order, runtime=here)
        *_, outcome = agent.session("Go.", thread_id="t", request_id="r").iter_events()
        assert outcome.to_dict()["output"] == {"euros": 2, "cents": 200}
        assert elsewhere.status("t").output == {"euros": 2, "cents": 200}
        assert list(elsewhere.follow("t"))[-1].output == {"euros": 2, "cents": 200}
        again = agent.with_runtime(elsewhere).invoke("Go.", thread_id="t", request_id="r")
        assert again == Order(euros=2)

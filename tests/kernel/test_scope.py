"""The task seam, as the author of a `Runnable` meets it."""

import threading
from contextlib import contextmanager, suppress

import pytest

from agents_sync import (
    Answer,
    Parallel,
    Runnable,
    Runtime,
    SkillCompleted,
    SkillStarted,
    StoreError,
    TaskFailed,
    ThreadStateError,
    UsageError,
    UserEvent,
)
from agents_sync.kernel.scope import SkillSpan
from agents_sync.model.cancel import Interrupted
from support import PATIENCE
from tests.compose.parts import code, of, says, suspend


class Script(Runnable):
    def __init__(self, function, runtime=None):
        super().__init__("script", runtime=runtime)
        self.function = function

    def run(self, ctx, input):
        return str(self.function(ctx))


@pytest.fixture
def runtime():
    with Runtime("memory://") as runtime:
        yield runtime


def ask(ctx):
    return ctx.task("ask", lambda task: task.ask("?"), str)


def key(task):
    return task.idempotency_key.split(":")[1]


def test_a_key_is_the_tasks_place():
    member = Script(lambda ctx: ctx.task("a", key, str))

    def function(ctx):
        return [
            ctx.task("a", key, str),
            ctx.task("b", lambda task: task.task("a", key, str), str),
            ctx.task("a", key, str),
            ctx.task("input", key, str),
            ctx.run(member, "x"),
            *ctx.run_all([(member, "x"), (member, "x")]),
            ctx.task("c", lambda task: task.run(member, "x"), str),
        ]

    expected = ["a", "b/a", "a#1", "input#1", "0/a", "1/a", "2/a", "c/0/a"]
    assert Script(function).invoke("q") == str(expected)


@pytest.mark.parametrize("name", ["", "0", "a/b", "a#1", "a?", "a\n", "a" * 101, 3])
def test_a_name_that_could_be_taken_for_another_key_is_refused(name):
    with pytest.raises(UsageError, match="A task's name is a word"):
        Script(lambda ctx: ctx.task(name, key, str)).invoke("q")


def test_a_finished_task_returns_its_typed_result_without_running_or_emitting(runtime):
    runs = []

    def work(task):
        runs.append(task.run_id)
        task.emit("test.worked", 1, {})
        return {1, 2}

    def function(ctx):
        return ctx.task("work", work, set[int]), ctx.task("none", runs.append, None), ask(ctx)

    script = Script(function, runtime)
    assert script.resume("t", suspend(script, "q")) == "({1, 2}, None, 'yes')"
    assert (len(runs), len(of(UserEvent, runtime.events("t")))) == (2, 1)


def test_a_failed_task_loses_its_events_and_keeps_its_idempotency_key(runtime):
    keys = []

    def work(task):
        keys.append(task.idempotency_key)
        task.emit("test.worked", 1, len(keys))
        return 1 // (len(keys) - 1)

    script = Script(lambda ctx: ctx.task("work", work, int), runtime)
    with pytest.raises(ZeroDivisionError):
        script.invoke("q", thread_id="t")
    assert script.recover("t") == "1"
    log = runtime.events("t")
    assert [(e.task, e.error_type) for e in of(TaskFailed, log)] == [("work", "ZeroDivisionError")]
    assert [event.payload for event in of(UserEvent, log)] == [2]
    script.invoke("q", thread_id="t")
    assert keys[0] == keys[1] != keys[2]


def test_a_result_that_cannot_be_stored_fails_its_task(runtime):
    with pytest.raises(StoreError, match="cannot be stored as int"):
        Script(lambda ctx: ctx.task("t", lambda task: "x", int), runtime).invoke("q", thread_id="t")


def test_a_stored_result_that_no_longer_fits_is_refused(runtime):
    answers = suspend(Script(lambda ctx: (ctx.task("t", key, str), ask(ctx)), runtime), "q")
    with pytest.raises(ThreadStateError, match="task 't' no longer fits"):
        Script(lambda ctx: ctx.task("t", key, int), runtime).resume("t", answers)


@pytest.mark.parametrize("act", [lambda ctx: ctx.emit("a.b", 1, {}), lambda ctx: ctx.ask("?")])
def test_what_a_replay_would_repeat_needs_a_task(act):
    with pytest.raises(UsageError, match="Only a task can"):
        Script(act).invoke("q")


def test_a_task_gets_its_answers_in_order(runtime):
    script = Script(lambda ctx: ctx.task("t", lambda t: [t.ask(1), t.ask(2)], list[str]), runtime)
    *_, outcome = script.resume_session("t", suspend(script, "q")).iter_events()
    (item,) = outcome.pending
    assert item.question == 2
    assert script.resume("t", [Answer.reply(item.id, "no")]) == "['yes', 'no']"


def test_a_failure_that_is_handled_inside_a_task_is_not_met_again_in_a_replay(runtime):
    flaky = says("flaky", RuntimeError("down"), "up again")

    def attempt(task):
        try:
            return task.run(flaky, "q")
        except RuntimeError:
            return task.run(code("spare"), "spare")

    script = Script(lambda ctx: (ctx.task("attempt", attempt, str), ask(ctx)), runtime)
    assert script.resume("t", suspend(script, "q")) == "('spare', 'yes')"


# Skill events in a replay


def brackets(session):
    events = of(SkillStarted | SkillCompleted, session.iter_events())
    return " ".join(("+" if isinstance(e, SkillStarted) else "-") + e.skill_name for e in events)


def test_a_replay_announces_only_what_has_work_left(runtime):
    asker = code("asker", lambda text, ctx: ctx.ask("?"))
    pipeline = (says("done", "x") | code("coded") | asker | code("last")).with_runtime(runtime)
    session = pipeline.resume_session("t", suspend(pipeline, "q"))
    assert brackets(session) == "+pipeline +asker -asker +last -last -pipeline"


def test_a_member_that_still_waits_is_silent(runtime):
    both = Parallel(*[code(name, lambda text, ctx: ctx.ask("?")) for name in "ab"], runtime=runtime)
    first, second = suspend(both, "q")
    assert brackets(both.resume_session("t", [second])) == "+b -b"
    assert brackets(both.resume_session("t", [first])) == "+a -a"


def test_a_block_with_no_task_is_announced_in_a_replay_too(runtime):
    def function(ctx):
        ask(ctx)
        with ctx.skill("empty"):
            return "x"

    script = Script(function, runtime)
    assert brackets(script.resume_session("t", suspend(script, "q"))) == "+empty -empty"


def test_no_member_gets_ahead_of_the_announcement_that_another_is_making():
    announcing, release, order = threading.Event(), threading.Event(), []

    def announce():
        announcing.set()
        assert release.wait(PATIENCE)
        order.append("outer")

    outer = SkillSpan(announce, None)
    first, second = [
        threading.Thread(target=SkillSpan(lambda: order.append("inner"), outer).open) for _ in "ab"
    ]
    first.start()
    assert announcing.wait(PATIENCE)
    second.start()
    second.join(0.05)  # its chance to get ahead
    release.set()
    first.join()
    second.join()
    assert order == ["outer", "inner", "inner"]


# Fanning out


def failing(error, after):
    def fail(text):
        assert after.wait(PATIENCE)
        raise error

    return code("failing", fail)


def test_no_members_give_no_outputs():
    assert Script(lambda ctx: ctx.run_all([])).invoke("q") == "[]"


@pytest.mark.parametrize("consequence", [Interrupted(), RuntimeError("only a consequence")])
def test_the_first_failure_is_raised_and_not_what_cancelling_caused(consequence):
    error, begun = ValueError("the cause"), threading.Event()

    def bystander(text, ctx):
        begun.set()
        with suppress(Interrupted):
            ctx.sleep(PATIENCE)
        raise consequence

    with pytest.raises(ValueError, match="the cause"):
        Parallel(Parallel(code("b", bystander), code("c")), failing(error, begun)).invoke("q")


def test_a_real_failure_is_raised_even_if_an_interruption_came_before_it():
    begun = threading.Event()

    def late(text, ctx):
        begun.set()
        with suppress(Interrupted):
            ctx.sleep(PATIENCE)
        raise ValueError("real")

    with pytest.raises(ValueError, match="real"):
        Parallel(failing(Interrupted(), begun), code("late", late)).invoke("q")


def test_a_worker_context_cannot_swallow_a_members_failure():
    with Runtime(worker_context=lambda: suppress(ZeroDivisionError)) as runtime:
        with pytest.raises(ZeroDivisionError):
            Parallel(code("a"), code("b", lambda text: 1 / 0), runtime=runtime).invoke("q")


def test_a_worker_context_that_fails_fails_the_run():
    @contextmanager
    def broken():
        yield
        raise OSError("no database")

    with Runtime(worker_context=broken) as runtime:
        with pytest.raises(OSError, match="no database"):
            Parallel(code("a"), code("b"), runtime=runtime).invoke("q")


def test_a_failure_beside_a_question_wins_and_recovery_then_waits_for_the_answer(runtime):
    asked, errors = threading.Event(), [ValueError("once")]

    def asker(text, ctx):
        asked.set()
        return ctx.ask("?")

    def flaky(text):
        assert asked.wait(PATIENCE)
        if errors:
            raise errors.pop()
        return "fine"

    both = Parallel(code("asker", asker), code("flaky", flaky), runtime=runtime)
    with pytest.raises(ValueError, match="once"):
        both.invoke("q", thread_id="t")
    *_, outcome = both.recover_session("t").iter_events()
    assert both.resume("t", [Answer.reply(outcome.pending[0].id, "yes")]) == ("yes", "fine")


def test_a_run_begun_by_a_member_has_limits_of_its_own():
    barrier = threading.Barrier(2, timeout=PATIENCE)
    meet = code("meet", lambda text: str(barrier.wait()))
    inner = code("inner", lambda text: "".join(sorted(Parallel(meet, meet).invoke(text))))
    assert Parallel(inner, *[code("filler")] * 64).invoke("q")[0] == "01"


def test_a_failure_cancels_a_run_that_another_member_began():
    begun = threading.Event()
    stalled = says("stalled", [begun.set, PATIENCE, "Too late."])
    answers = []
    caller = code("caller", lambda text: answers.append(stalled.invoke(text)))
    with pytest.raises(ValueError, match="the cause"):
        Parallel(caller, failing(ValueError("the cause"), begun)).invoke("q")
    assert not answers

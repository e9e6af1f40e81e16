"""A turn from top to bottom, and the two ways to start one: in this thread, or on a worker."""

from collections.abc import Callable, Sequence
from typing import Any

from agents_sync._concurrency import event_loop
from agents_sync._concurrency.workers import calling_scope, spawn
from agents_sync.codec import to_text
from agents_sync.codec.typed import OutputCodec
from agents_sync.kernel.journal import INPUT_TASK, TaskResult
from agents_sync.kernel.run import Run
from agents_sync.kernel.scope import Scope
from agents_sync.streaming.listeners import Subscription


def run_turn(run: Run) -> None:
    """Admit the run, execute its runnable from the top, and close it with an outcome."""
    if not run.admit():  # Raises if the request is refused.
        return
    try:
        with run.executing():
            root, member = root_scope(run), run.request.member
            input = take_input(root)
            output = member._deliver(member.run(root, input))
            answer = _answer(root, output)
        run.complete(answer)
    except BaseException as error:
        run.unwound(error)
    finally:
        run.close()


def root_scope(run: Run) -> Scope:
    """Make the outermost runnable's scope. It becomes the caller of any run started within it."""
    journal, request = run.journal, run.request
    root = Scope(run, run.token, request.member.name, history=journal.history, writes_history=True)
    root.attachments = tuple(request.attachments)
    calling_scope.set(root)  # `Run.executing` resets it.
    return root


def take_input(root: Scope) -> Any:
    """Perform the turn's first task, which applies the input guardrails and stores the query."""
    run = root._run
    request, member = run.request, run.request.member

    def work(task: Scope) -> Any:
        value = member._guard_input(task, run.registry.policy.guard_input(task, request.input))
        task.add_message(request.query(to_text(value), task.attachments))
        return value

    input = root.perform(INPUT_TASK, work, member._input)
    root.attachments = run.journal.messages[0].files  # As the guardrails left them.
    run.token.check()
    return input


def _answer(root: Scope, output: Any) -> TaskResult:
    """Return the output as a result, with a message unless the turn ends in a model's reply."""
    journal, codec = root._run.journal, OutputCodec(root.outermost._output)
    last = journal.messages[-1]
    if last.role == "assistant" and not last.tool_calls:
        return journal.result(output, codec)
    return journal.result(output, codec, [root._run.registry.policy.answer_message(root, output)])


def invoke(run: Run, body: Callable[[Run], None] = run_turn) -> Any:
    """Run in this thread, and return the output or raise what stands for the outcome."""
    with run.cancelled_with_caller():
        try:
            run.take_start(in_this_thread=True)
            run.consumers.start()
            body(run)
        except BaseException as error:
            run.abort(error)
            raise
    run.broadcaster.ended.wait()
    run.consumers.wait_for_listeners()
    return run.result()


def start(run: Run, *, blocking: bool = True, joining: Sequence[Subscription] = ()) -> None:
    """Run on a worker, unless the run has started.

    Raises if the request is refused, and the listeners in `joining` then get no event. If not
    `blocking`, the worker does the admission, and a refusal is only the run's outcome.
    """

    def work() -> None:
        if not blocking:
            event_loop.tool_loop.set(run.callers_loop)
        try:
            run_turn(run)
        except BaseException as error:
            if error is not run.error_at_start:
                raise

    is_starter = run.lifecycle.state == "new"
    if is_starter and not blocking:
        run.callers_loop = event_loop.CallersLoop(event_loop.running_loop())
    try:
        if is_starter := run.take_start(in_this_thread=False):
            if blocking:
                run.open()
            run.consumers.start()
            spawn("worker", work)
    except BaseException as error:
        if is_starter:
            run.abort(error, joining)
        raise
    if run.refusal and not is_starter:
        raise run.refusal

"""A plain turn stays small enough to read, and leaves nothing for the garbage collector."""

import gc
import inspect
import sys
import weakref
from pathlib import Path

import pytest

import agents_sync
from agents_sync import Agent, RunContext, Runtime
from agents_sync.testing import ScriptedModel, call
from support.processes import run_python

PACKAGE = str(Path(agents_sync.__file__).parent)


def with_one_call(function, **options):
    def reply(request):
        return call(function.__name__) if request.messages[-1].role == "user" else "Done."

    return Agent("a", model=ScriptedModel(reply), tools=[function], **options)


def test_a_plain_turn_enters_at_most_40_files_and_its_tool_is_at_most_20_frames_deep():
    frames, files = [], set()

    def look() -> str:
        frames[:] = [each.function for each in inspect.stack(0) if PACKAGE in each.filename]
        return "Seen."

    agent = with_one_call(look)
    agent.invoke("Warm up")
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        agent.invoke("Go")
    finally:
        sys.setprofile(None)
    ours = sorted(each.removeprefix(PACKAGE) for each in files if each.startswith(PACKAGE))
    assert 5 < len(frames) <= 20, frames
    assert 10 < len([each for each in ours if not each.startswith("/testing")]) <= 40, " ".join(
        ours
    )


@pytest.mark.parametrize("thread_id", [None, "t"])
def test_a_finished_run_is_freed_without_the_collector(thread_id):
    journals = []

    def look(ctx: RunContext) -> str:
        journals.append(weakref.ref(ctx._run.journal))
        return "Seen."

    with Runtime("memory://") as runtime:
        agent = with_one_call(look, runtime=runtime)
        gc.disable()
        try:
            agent.invoke("Go", thread_id=thread_id)
            assert [each() for each in journals] == [None]
        finally:
            gc.enable()


def test_a_program_with_no_store_imports_nothing_that_runs_a_stored_turn():
    code = """
import sys
from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel

with Runtime() as runtime:
    Agent("a", model=ScriptedModel("Hi."), runtime=runtime).invoke("Go")
print("agents_sync.conversations.storage" in sys.modules)
"""
    assert run_python(code).stdout.strip() == "False"

"""Attachments and tools' files, in runs and in the store."""

import base64
import hashlib
import logging
import random
import threading
from collections import OrderedDict
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field, RootModel

from agents_sync import (
    Agent,
    Answer,
    Block,
    File,
    GuardrailError,
    InputError,
    Parallel,
    ProviderError,
    RunContext,
    RunSuspendedError,
    Runtime,
    Token,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from compat_tests.compositions import OPERATORS, AgentPlan, World, mix
from support.files import png
from support.stored import echo, tap

pytest_plugins = ["support.stored"]

IMAGE = File(png(marker=b"image-marker"), "image/png", "screen.png")
CHART = File(png(marker=b"chart-marker"), "image/png", "chart.png")
PDF = File(b"%PDF-1.4", "application/pdf", "bill.pdf")


class NoPdf(ScriptedModel):
    def check_file(self, file):
        if file.media_type == "application/pdf":
            raise InputError("No PDF.")


def stored(folder):
    return b"".join(file.read_bytes() for file in folder.iterdir())


def test_files_come_back_after_approval_recovery_and_in_later_turns(runtime):
    draw = tool(lambda: ["Here.", CHART], name="draw")
    pay = tool(lambda: "Paid.", name="pay", needs_approval=True)
    model = ScriptedModel(call("draw"), call("pay"), ProviderError("Down."), "Done.", "Yes.")
    agent = Agent("a", model=model, tools=[draw, pay], runtime=runtime)
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("Look.", thread_id="t", attachments=[IMAGE])
    with pytest.raises(ProviderError):
        agent.resume("t", [Answer.approve(raised.value.pending[0].id)])
    session = agent.recover_session("t")
    session.result()
    agent.invoke("Sure?", thread_id="t")
    views = [
        *[each.messages for each in model.requests[1:]],
        runtime.history("t"),
        session.messages,
    ]
    for messages in views:
        assert messages[0].files == (IMAGE,)
        assert messages[2].tool_results[0].files == (CHART,)


@dataclass
class Report:
    chart: File


class Page(BaseModel):
    charts: list[File]
    private: str = Field("marker", exclude=True)


RESULTS = {
    "alone": lambda: CHART,
    "list": lambda: [CHART],
    "tuple": lambda: ("Text", CHART),
    "deep": lambda: {"pages": [{"figures": [{"chart": CHART}]}]},
    "subclass": lambda: OrderedDict(chart=CHART),
    "dataclass": lambda: Report(CHART),
    "model": lambda: [Page(charts=[CHART])],
    "root": lambda: RootModel[list[File]]([CHART]),
    "generator": lambda: {"charts": (each for each in [CHART])},
}


@pytest.mark.parametrize("draw", RESULTS.values(), ids=RESULTS)
def test_a_tools_file_is_sent_and_only_described_in_events(draw, caplog):
    caplog.set_level(logging.DEBUG)
    model = ScriptedModel(call("draw"), "Done.")
    with Runtime("memory://") as runtime:
        agent = Agent("a", model=model, tools=[tool(draw, name="draw")], runtime=runtime)
        events = list(agent.session("Look.", thread_id="t", attachments=[IMAGE]).iter_events())
    assert model.requests[1].messages[-1].tool_results[0].files == (CHART,)
    shown = "".join(each.to_json() + repr(each) for each in events) + caplog.text
    shown += repr(model.requests)
    assert "chart.png" in shown and "marker" not in shown
    assert base64.b64encode(CHART.data[:30]).decode() not in shown


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda kind: str(kind()))
def test_attachments_reach_whoever_reads_the_conversation(operator):
    def reply(request):
        seen.append((request.messages[0].text == "earlier", request.messages[-1].files))
        return mix(request.messages[-1].text)

    seen = []
    root = operator(AgentPlan(), AgentPlan()).build(World(leaf_model=ScriptedModel(reply)), "root")
    earlier = [{"role": "user", "content": "earlier"}, {"role": "assistant", "content": "Yes."}]
    root.invoke("hello", history=earlier, attachments=[IMAGE])
    assert seen
    assert all(files == ((IMAGE,) if reads_history else ()) for reads_history, files in seen)


def test_a_handoffs_target_and_its_tools_get_the_attachments(runtime):
    def names(ctx: RunContext) -> str:
        return ",".join(file.name for file in ctx.attachments)

    target = Agent("target", model=ScriptedModel(call("names"), "Seen."), tools=[names])
    model = ScriptedModel(call("transfer_to_target"))
    agent = Agent("a", model=model, handoffs=[target], runtime=runtime)
    agent.invoke("Look.", thread_id="t", attachments=[IMAGE, PDF])
    first, *_, last = target.model.requests[-1].messages
    assert (first.files, last.tool_results[0].content) == ((IMAGE, PDF), "screen.png,bill.pdf")


def test_a_file_alone_is_a_query(runtime):
    echo(runtime).invoke("", thread_id="t", attachments=[IMAGE])
    assert runtime.status("t").title == "screen.png"


def test_a_refused_attachment_stores_and_sends_nothing(runtime):
    picky, open_minded = Agent("picky", model=NoPdf(), runtime=runtime), echo(runtime)
    for root, files in [
        (picky, [PDF]),
        (picky | open_minded, [IMAGE, PDF]),
        (Parallel(picky, picky), [PDF]),
        (picky, IMAGE),
        (picky, ["screen.png"]),
    ]:
        with pytest.raises(InputError):
            root.invoke("Look.", thread_id="t", attachments=files)
    assert (runtime.threads(), picky.model.requests) == ([], [])


def test_a_file_is_stored_once_and_erased_with_its_thread(tmp_path):
    image = File(png(marker=b"image-marker" + random.Random(1).randbytes(2_000_000)), "image/png")
    url = f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url) as runtime:
        for number in range(10):
            echo(runtime).invoke("Look.", thread_id="t", attachments=[image] * (number < 2))
    assert image.size < len(stored(tmp_path)) < 1.3 * image.size
    with Runtime(url) as runtime:
        runtime.delete_thread("t")
        assert b"image-marker" not in stored(tmp_path)


def blocked(runtime):
    def block(answer):
        raise Block("No.")

    with pytest.raises(GuardrailError):
        agent = echo(runtime, output_guardrails=[block])
        agent.invoke("Look.", thread_id="t", attachments=[IMAGE, CHART])


def rewound(runtime):
    echo(runtime).invoke("Look.", thread_id="t", attachments=[IMAGE, CHART])
    runtime.rewind("t")


def drawing(runtime, last):
    model = ScriptedModel(call("draw"), last)
    return Agent("a", model=model, tools=[tool(lambda: CHART, name="draw")]) | echo(runtime)


def members_own(runtime):
    drawing(runtime, "Done.").invoke("Draw.", thread_id="t")
    echo(runtime).invoke("Until now, it was kept for a regeneration.", thread_id="t")


def members_own_then_stopped(runtime):
    with drawing(runtime, ["It", threading.Event()]).session("Draw.", thread_id="t") as session:
        next(session.observe(Token))
    echo(runtime).invoke("Never mind.", thread_id="t")


@pytest.mark.parametrize("turn", [blocked, rewound, members_own, members_own_then_stopped])
def test_a_file_that_no_message_has_is_removed(runtime, turn):
    echo(runtime).invoke("First.", thread_id="t", attachments=[IMAGE])
    turn(runtime)
    store = runtime._store
    digest = hashlib.sha256(CHART.data).hexdigest()
    assert store.file(store.thread("t").incarnation, digest) is None
    assert runtime.history("t")[0].files == (IMAGE,)


def test_a_history_that_is_read_during_a_rewind_is_as_before_or_after(runtime):
    for file in (IMAGE, CHART):
        echo(runtime).invoke("Look.", thread_id="t", attachments=[file])
    tap(runtime._store, "file", before=lambda: runtime.rewind("t"))
    assert [each.files for each in runtime.history("t")] == [(IMAGE,), ()]

import json
import re
import threading
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import Decision, StaticSampler
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from packaging.version import Version

from agents_sync import (
    Agent,
    AgentsError,
    Answer,
    Block,
    File,
    Parallel,
    ProviderError,
    RunContext,
    Runtime,
    Skill,
    TenantMismatchError,
    ToolError,
    Usage,
    tool,
)
from agents_sync.testing import ScriptedModel, call
from agents_sync.tracing import trace_session, trace_thread
from support.clocks import let_a_lease_pass
from support.files import CSV, PNG
from support.processes import run_python
from support.provider_server import HttpError
from support.waiting import PATIENCE, wait_until

# An older SDK exports the same spans, but comes with a list that lacks the newer names.
KNOWS_CURRENT_CONVENTIONS = Version(version("opentelemetry-sdk")) >= Version("1.46")
CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN")}
# The conventions renamed this from `cache_creation` after they moved out of that package.
CONVENTIONS.add("gen_ai.usage.cache_write.input_tokens")


class Spans(SpanProcessor):
    """The real SDK, and a count of the spans that were started."""

    def __init__(self):
        self.started = 0
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def all(self):
        return sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.all if span.name == name]

    def under(self, parent):
        id = parent and parent.context.span_id
        return [span for span in self.all if (span.parent and span.parent.span_id) == id]

    def tree(self, parent=None):
        return [
            (span.name, below) if (below := self.tree(span)) else span.name
            for span in self.under(parent)
        ]

    def outcomes(self):
        return [span.attributes["agents_sync.outcome"] for span in self.under(None)]

    def session(self, session, **options):
        return trace_session(session, tracer_provider=self.provider, **options)

    def run(self, runnable, content=False, **options):
        with suppress(AgentsError, KeyError):
            self.session(runnable.session("secret query", **options), content=content).result()

    def thread(self, runtime, **options):
        return trace_thread(runtime, "t", tracer_provider=self.provider, **options)


@pytest.fixture
def spans():
    """Whatever the test did, every span has ended, within its parent, by the conventions."""
    spans = Spans()
    yield spans
    assert spans.started == len(spans.all)
    for span in spans.all:
        if KNOWS_CURRENT_CONVENTIONS:
            assert {key for key in span.attributes if key.startswith("gen_ai.")} <= CONVENTIONS
        assert (span.status.status_code == StatusCode.ERROR) == ("error.type" in span.attributes)
        for child in spans.under(span):
            assert span.start_time <= child.start_time <= child.end_time <= span.end_time


@pytest.fixture
def runtime():
    with Runtime("memory://") as runtime:
        yield runtime


def agent(*replies, name="a", **options):
    return Agent(name, model=ScriptedModel(*replies, model="m", usage=Usage(10, 2, 4)), **options)


def look(ctx: RunContext, what: str) -> str:
    ctx.sleep(0.02)
    return "secret result"


def looker(**options):
    return agent(call("look", what="secret"), "secret answer", tools=[look], **options)


LOOKER = ("invoke_agent a", ["chat m", "execute_tool look", "chat m"])


def contents(span, side):
    return json.loads(span.attributes[f"gen_ai.{side}.messages"])


def test_a_run_lies_under_the_callers_span_and_holds_no_content(spans):
    with spans.provider.get_tracer("app").start_as_current_span("request"):
        spans.run(looker())
    assert spans.tree() == [("request", [LOOKER])]
    _, run, chat, tool_span, _ = spans.all
    assert (run.kind, chat.kind) == (SpanKind.INTERNAL, SpanKind.CLIENT)
    assert run.attributes["gen_ai.agent.name"] == "a"
    assert run.attributes["gen_ai.usage.input_tokens"] == 20
    assert chat.attributes["gen_ai.request.model"] == "m"
    assert chat.attributes["gen_ai.usage.cache_read.input_tokens"] == 4
    assert tool_span.attributes["gen_ai.tool.name"] == "look"
    assert tool_span.end_time - tool_span.start_time >= 19e6
    assert not any("secret" in span.to_json() for span in spans.all)


def test_the_provider_and_its_reply_are_named(spans, provider_server, protocol):
    provider_server.reply("Hi")
    spans.run(Agent("a", model=provider_server.client(protocol)))
    chat = spans.named("chat test-model")[0].attributes
    assert chat["gen_ai.provider.name"] == protocol.partition("-")[0]
    assert (chat["gen_ai.response.model"], chat["server.address"]) == ("test-model", "127.0.0.1")
    assert chat["gen_ai.response.finish_reasons"] == ("stop",)
    assert ("gen_ai.response.id" in chat) == (protocol != "ollama")


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("reply", ["Hi", HttpError(401)], ids=["returned", "failed"])
def test_a_call_says_where_it_went_even_if_it_failed(spans, provider_server, reply, streaming):
    provider_server.reply(reply)
    spans.run(Agent("a", model=provider_server.client("anthropic"), streaming=streaming))
    chat = spans.named("chat test-model")[0].attributes
    assert (chat["gen_ai.provider.name"], chat["gen_ai.request.model"]) == (
        "anthropic",
        "test-model",
    )
    assert f"//{chat['server.address']}:{chat['server.port']}" in provider_server.url
    assert chat.get("gen_ai.request.stream", False) is streaming
    assert ("error.type" in chat) == (reply != "Hi")


def test_cache_counts_are_on_the_model_call_alone(spans):
    spans.run(Agent("a", model=ScriptedModel("Hi", usage=Usage(10, 2, 4, cache_write_tokens=5))))
    run, chat = spans.all
    assert chat.attributes["gen_ai.usage.cache_write.input_tokens"] == 5
    assert not any("cache" in name for name in run.attributes)


def test_a_composition_is_a_workflow(spans):
    target = agent("y", name="c")
    spans.run(agent("x") | agent(call("transfer_to_c"), name="b", handoffs=[target]))
    last = ["chat m", "execute_tool transfer_to_c", ("invoke_agent c", ["chat m"])]
    assert spans.tree() == [
        ("invoke_workflow pipeline", [("invoke_agent a", ["chat m"]), ("invoke_agent b", last)])
    ]
    assert spans.named("invoke_agent b")[0].events[0].attributes["agents_sync.target"] == "c"


def test_parallel_agents_of_one_name_stay_apart(spans):
    spans.run(Parallel(looker(), looker()))
    assert spans.tree() == [("invoke_workflow parallel", [LOOKER, LOOKER])]


def test_concurrent_calls_of_one_subagent_each_lie_under_their_own_tool_span(spans):
    barrier = threading.Barrier(2)

    def reply(request):
        if len(request.messages) > 1:
            return "done"
        return [barrier.wait, call("look", what="x") if request.messages[0].text == "2" else "done"]

    child = agent(reply, tools=[look])
    boss = agent([call("a", task="1"), call("a", task="2")], "ok", name="boss", subagents=[child])
    spans.run(boss)
    ids = [each.id for each in boss.model.requests[1].messages[1].tool_calls]
    trees = {
        span.attributes["gen_ai.tool.call.id"]: spans.tree(span)
        for span in spans.named("execute_tool a")
    }
    assert trees == {ids[0]: [("invoke_agent a", ["chat m"])], ids[1]: [LOOKER]}


def test_subagents_that_are_code_or_compositions_and_a_tools_own_model_call(spans):
    def ask(ctx: RunContext) -> str:
        return ctx.accounted(helper.model).chat(boss.model.requests[0]).message.text

    helper = agent("aside")
    code = Agent("code", skills=[Skill("s", implemented_by=lambda text: text)])
    calls = [call("code", task="x"), call("pipeline", task="x"), call("ask")]
    boss = agent(*calls, "ok", tools=[ask], subagents=[code, agent("x", name="b") | code])
    spans.run(boss)
    assert [each for each in spans.tree()[0][1] if each != "chat m"] == [
        ("execute_tool code", ["invoke_agent code"]),
        ("execute_tool pipeline", [("invoke_workflow pipeline", [("invoke_agent b", ["chat m"])])]),
        ("execute_tool ask", ["chat m"]),
    ]


def test_failures_give_their_type_and_never_their_message(spans):
    def polite() -> str:
        raise ToolError("secret")

    def rude() -> str:
        raise KeyError("secret")

    spans.run(agent(call("polite"), call("rude"), tools=[polite, rude]))
    spans.run(agent([0.02, ProviderError("secret")], name="b"))
    spans.run(agent([60.0], name="c"), timeout=0.2)
    assert {span.name: span.attributes.get("error.type") for span in spans.all} == {
        "invoke_agent a": "KeyError",
        "chat m": "ProviderError",
        "execute_tool polite": "tool_error",
        "execute_tool rude": "KeyError",
        "invoke_agent b": "ProviderError",
        "invoke_agent c": "DeadlineExceededError",
    }
    *returned, failed = spans.named("chat m")
    assert [span.attributes.get("error.type") for span in returned] == [None] * 2
    assert failed.end_time - failed.start_time >= 19e6
    assert not any("secret" in span.to_json() for span in spans.all)


def test_cancelling_inside_a_subagent_ends_every_span(spans):
    child = agent(call("look", what="x"), [lambda: session.cancel(wait=False), 60.0], tools=[look])
    session = spans.session(agent(call("a", task="x"), name="boss", subagents=[child]).session("q"))
    with pytest.raises(AgentsError):
        session.result()
    assert spans.outcomes() == ["cancelled"]
    [span] = spans.named("invoke_agent a")
    assert spans.tree(span) == ["chat m", "execute_tool look"]
    assert not any("error.type" in span.attributes for span in spans.all)


def test_a_stuck_tool_does_not_hold_the_spans_back(spans, runtime):
    release = threading.Event()

    def stuck() -> str:
        session.cancel(wait=False)
        return str(release.wait(PATIENCE))

    helper = agent(call("stuck"), tools=[stuck], runtime=runtime)
    session = spans.session(helper.session("q", thread_id="t"))
    with pytest.raises(AgentsError):
        session.result()
    release.set()
    assert spans.outcomes() == ["cancelled"]


def test_a_broken_or_stalled_sdk_cannot_touch_the_run(caplog):
    class Broken(StaticSampler):
        def should_sample(self, *args, **kwargs):
            assert release.wait(PATIENCE)
            raise RuntimeError("broken")

    release = threading.Event()
    provider = TracerProvider(Broken(Decision.RECORD_AND_SAMPLE), shutdown_on_exit=False)
    session = trace_session(agent("word " * 3000).session("q"), tracer_provider=provider)
    assert len(list(session.iter_text())) == 3000
    release.set()
    assert session.result().startswith("word") and "could not be traced" in caplog.text


def test_content_is_the_turns_messages(spans):
    spans.run(looker(), content=True)
    run, *others = spans.all
    query, request, result = contents(run, "input")
    assert query == {"role": "user", "parts": [{"type": "text", "content": "secret query"}]}
    assert request["parts"][0]["arguments"] == {"what": "secret"}
    assert result["parts"][0]["response"] == "secret result"
    [answer] = contents(run, "output")
    assert (answer["parts"][0]["content"], answer["finish_reason"]) == ("secret answer", "stop")
    assert not any("secret" in span.to_json() for span in others)


def refuse(text: str) -> str:
    if "secret" in text:
        raise Block("secret reason")
    return text


@pytest.mark.parametrize("replayed", [False, True])
def test_content_shows_only_a_files_name_type_and_size(spans, runtime, replayed):
    def fetch() -> File:
        return CSV

    reader = agent(call("fetch"), "Done.", tools=[fetch], runtime=runtime)
    if replayed:
        reader.invoke("Look.", attachments=[PNG], thread_id="t")
        spans.thread(runtime, after_seq=0, content=True).close()
    else:
        spans.run(reader, content=True, attachments=[PNG])
    query, _, result = contents(spans.under(None)[0], "input")
    assert [query["parts"][-1], result["parts"][-1]] == [
        {"type": "file", "name": file.name, "mime_type": file.media_type, "size": file.size}
        | {
            "modality": "image" if file is PNG else "document",
            "file_id": sha256(file.data).hexdigest(),
        }
        for file in (PNG, CSV)
    ]
    assert not re.search("PNG|iVBOR|Oslo", "".join(span.to_json() for span in spans.all))


def test_a_blocked_turn_has_no_content(spans):
    spans.run(agent("secret", output_guardrails=[refuse]), content=True)
    assert spans.all[0].events[0].attributes["agents_sync.phase"] == "output"
    assert not any("secret" in span.to_json() for span in spans.all)


def test_a_thread_is_traced_from_now_on_with_its_tenant(spans, runtime):
    @tool(needs_approval=True)
    def pay() -> str:
        return "paid"

    helper = agent("old", call("pay"), "ok", "late", tools=[pay], runtime=runtime)
    helper.invoke("q", thread_id="t", tenant_id="acme")
    with pytest.raises(TenantMismatchError):
        spans.thread(runtime, after_seq=0)
    with spans.thread(runtime, tenant_id="acme"):
        with suppress(AgentsError):
            helper.invoke("q", thread_id="t", tenant_id="acme")
        wait_until(lambda: spans.under(None))
        [item] = runtime.status("t", tenant_id="acme").pending
        helper.resume("t", [Answer.approve(item.id)], tenant_id="acme")
    helper.invoke("q", thread_id="t", tenant_id="acme")
    assert spans.outcomes() == ["suspended", "completed"]
    assert {span.attributes["gen_ai.conversation.id"] for span in spans.all} == {"t"}


def test_another_tenant_who_takes_the_id_is_not_traced(spans, runtime):
    with spans.thread(runtime, tenant_id="acme", content=True):
        agent("ok", runtime=runtime).invoke("q", thread_id="t", tenant_id="other")
    assert spans.all == []


def test_each_replayed_run_gets_its_own_turns_content(spans, runtime):
    helper = agent("A", ProviderError("down"), "C", input_guardrails=[refuse], runtime=runtime)
    for query in ("one", "secret", "two", "three", "secret"):
        with suppress(AgentsError):
            helper.invoke(query, thread_id="t")
    spans.thread(runtime, after_seq=0, content=True).close()
    assert [
        [part["content"] for message in contents(span, "input") for part in message["parts"]]
        if "gen_ai.input.messages" in span.attributes
        else None
        for span in spans.under(None)
    ] == [["one"], None, ["two"], ["three"], None]


def test_a_steer_or_a_failed_regeneration_does_not_shift_the_content(spans):
    runtime = Runtime("memory://", queue=lambda *ids: None)

    def steer():
        helper.submit("more", thread_id="t", if_busy="steer")

    helper = agent("A", [steer, "B"], "C", ProviderError("down"), runtime=runtime)
    runtime.register(helper)
    for query in ("one", "two"):
        helper.invoke(query, thread_id="t")

    def queries():
        spans.thread(runtime, after_seq=0, content=True).close()
        traced = [span for span in spans.under(None) if "gen_ai.input.messages" in span.attributes]
        found = [contents(span, "input")[0]["parts"][0]["content"] for span in traced]
        spans.exporter.clear()
        spans.started = 0
        return found

    assert queries() == ["one", "two"]
    with pytest.raises(ProviderError):
        helper.regenerate("t")
    assert queries() == ["two"]  # The last run's. Those of the others cannot be told.


@pytest.mark.parametrize("blocked_in", ["another run", "a subagent", "a subagent, forgiven"])
def test_a_block_further_in_does_not_give_a_run_another_turns_content(spans, runtime, blocked_in):
    def inner(task: str) -> str:
        return guarded.invoke(task)

    guarded = agent(name="inner", input_guardrails=[refuse])
    options = {"tools": [inner]} if blocked_in == "another run" else {"subagents": [guarded]}
    if "forgiven" in blocked_in:
        options["on_error"] = lambda error, call: "no"
    helper = agent("A", call("inner", task="secret"), "B", "C", runtime=runtime, **options)
    for query in ("one", "two", "three"):
        with suppress(AgentsError):
            helper.invoke(query, thread_id="t")
    spans.thread(runtime, after_seq=0, content=True).close()
    assert contents(spans.under(None)[0], "input")[0]["parts"][0]["content"] == "one"


def test_a_trace_that_loses_its_thread_says_so(spans, runtime, caplog):
    with spans.thread(runtime, tenant_id="acme"):
        agent("ok", runtime=runtime).invoke("q", thread_id="t", tenant_id="other")
        wait_until(lambda: "no longer traced: tenant_mismatch" in caplog.text)


CRASH = """
    import os, sys
    from agents_sync import Agent, Runtime
    from agents_sync.testing import ScriptedModel, call
    from support.clocks import LONG_LEASE

    def look(what: str) -> str:
        return "ok"

    model = ScriptedModel(call("look", what="x"), "ok", call("look", what="x"),
                          [lambda: os._exit(0)], model="m")
    agent = Agent("a", model=model, tools=[look], runtime=Runtime(sys.argv[1], lease=LONG_LEASE))
    for query in "12":
        agent.invoke(query, thread_id="t")
"""


def test_runs_in_another_process_and_a_crash_there(spans, tmp_path):
    url = f"sqlite:///{tmp_path}/runs.db"
    with Runtime(url, poll_interval=0.01) as runtime, spans.thread(runtime):
        run_python(CRASH, url)
        let_a_lease_pass(url)
        assert runtime.status("t").state == "interrupted"
        agent("ok", tools=[look], runtime=runtime).recover("t")
    assert spans.outcomes() == ["completed", "interrupted", "completed"]
    assert spans.tree() == [LOOKER, (LOOKER[0], LOOKER[1][:2]), (LOOKER[0], ["chat m"])]


@pytest.mark.parametrize("ending", ["close", "delete"])
def test_a_run_under_way_is_ended_when_tracing_ends(spans, runtime, ending):
    reached = threading.Event()
    helper = agent(call("look", what="x"), [reached.set, 60.0], tools=[look], runtime=runtime)
    with spans.thread(runtime) as tracing, helper.session("q", thread_id="t").start():
        assert reached.wait(PATIENCE)
        if ending == "close":
            tracing.close()
        else:
            wait_until(lambda: tracing._seen == 3)
            runtime.delete_thread("t")
            wait_until(lambda: spans.under(None))
    assert spans.outcomes() == ["unknown"]
    assert spans.tree() == [(LOOKER[0], LOOKER[1][:2])]

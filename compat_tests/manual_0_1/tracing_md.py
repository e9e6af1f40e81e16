from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel
from agents_sync.tracing import trace_session, trace_thread

exporter = InMemorySpanExporter()
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

agent = Agent("helper", model=ScriptedModel(lambda request: "Hello."))

with trace.get_tracer("myapp").start_as_current_span("request"):
    trace_session(agent.session("Hi")).result()

names = [span.name for span in exporter.get_finished_spans()]
assert names == ["chat scripted", "invoke_agent helper", "request"]


exporter.clear()
with Runtime("sqlite:///runs.db") as runtime:
    with trace_thread(runtime, "chat-1", tenant_id="acme", content=True):
        agent.with_runtime(runtime).invoke("Hi", thread_id="chat-1", tenant_id="acme")

run = exporter.get_finished_spans()[-1]
assert run.attributes["gen_ai.conversation.id"] == "chat-1"
assert "Hello." in run.attributes["gen_ai.output.messages"]

from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel

runtime = Runtime("sqlite:///runs.db")
model = ScriptedModel(lambda request: f"That is message {len(request.messages)}.")
agent = Agent("helper", model=model, runtime=runtime)

agent.invoke("Hello", thread_id="chat-1")
assert agent.invoke("Again", thread_id="chat-1") == "That is message 3."


first = agent.session("Hello")
first.result()
assert agent.invoke("Again", history=first.messages) == "That is message 3."


answer = agent.invoke("Book it", thread_id="chat-1", request_id="click-7")
assert agent.invoke("Book it", thread_id="chat-1", request_id="click-7") == answer


status = runtime.status("chat-1")
assert (status.state, status.output) == ("completed", answer)
assert [each.thread_id for each in runtime.threads()] == ["chat-1"]
assert runtime.events("chat-1", after_seq=8)[0].name == "agent.run_completed"


import queue

from agents_sync import RunCompleted

events = queue.Queue()
with runtime.subscribe("chat-1", events.put, after_seq=status.last_seq):
    agent.invoke("One more", thread_id="chat-1")
    while not isinstance(event := events.get(timeout=30), RunCompleted):
        print(event.name)


from agents_sync import TenantMismatchError

agent.invoke("Hello", thread_id="chat-2", tenant_id="acme")
try:
    runtime.history("chat-2")
except TenantMismatchError as error:
    print(error)


assert runtime.delete_thread("chat-2", tenant_id="acme")
runtime.close()

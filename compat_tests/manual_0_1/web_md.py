from agents_sync.web import Reveal

Reveal(
    arguments=True,  # `arguments` in tool_call_ready: True for all tools, or their names
    results=["find_order"],  # `result` in tool_call_finished, unless the call failed
    events=["myapp.checked"],  # your own events, with their `payload`: names or EventTypes
    thinking=True,  # agent.thinking_delta, with a token's fields
)

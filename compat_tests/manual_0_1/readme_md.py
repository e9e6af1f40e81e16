from agents_sync import Agent, Completed, Failed, Token


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"7 °C and raining in {city}"


agent = Agent("helper", model="ollama:llama3.2", prompt="Be brief.", tools=[get_weather])

print(agent.invoke("Weather in Oslo?"))  # blocks, in this thread

for event in agent.session("Weather in Oslo?").iter_events():  # `break` closes the socket
    match event:
        case Token(text=text):
            print(text, end="", flush=True)
        case Completed(usage=usage):
            print("\n", usage)
        case Failed(cause=error):
            raise error

agent.stream("Weather in Oslo?", print).result()  # a callback, on its own thread


from agents_sync import Runtime

with Runtime("sqlite:///runs.db") as runtime:
    chat = agent.with_runtime(runtime)
    chat.invoke("Weather in Oslo?", thread_id="trip")
    chat.invoke("And in Bergen?", thread_id="trip")
    print(len(runtime.history("trip")), "messages")

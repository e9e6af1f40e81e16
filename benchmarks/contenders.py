"""Each contender, built the way its own documentation streams an agent's turn.

A builder returns `turn(prompt, on_text)`, a plain or async function that runs one turn and hands
over each piece of text. With `db`, every turn continues one conversation stored there, and the
model is sent all of it. Builders do their own imports, since a cold start counts them.
"""

import json
import os
import queue
import threading

MODEL = "replay"

# Nothing may leave the machine, or go through a proxy on its way to the server.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    AGNO_TELEMETRY="false",
    PYDANTIC_AI_NO_BANNER="1",
    DO_NOT_TRACK="1",
    no_proxy="127.0.0.1",
)


def lookup(key: str) -> str:
    """Look a key up."""
    return key.upper()


def bare_history(db):
    """Functions that read all the messages in a SQLite table, and commit one more."""
    import sqlite3

    connection = sqlite3.connect(db)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("CREATE TABLE messages (id INTEGER PRIMARY KEY, body TEXT)")

    def read():
        rows = connection.execute("SELECT body FROM messages ORDER BY id")
        return [json.loads(body) for (body,) in rows]

    def save(message):
        with connection:
            connection.execute("INSERT INTO messages (body) VALUES (?)", [json.dumps(message)])

    return read, save


def floor(url, protocol="openai", db=None):
    """No agent at all: requests, sseclient-py and json in the calling thread."""
    import requests
    import sseclient

    http = requests.Session()
    http.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=1000))
    read, save = bare_history(db) if db else (list, lambda message: None)

    def post(path, messages, field="messages"):
        body = {"model": MODEL, field: messages, "stream": True}
        return http.post(url + path, json=body, stream=True)

    def openai(prompt, on_text):
        def add(**message):
            messages.append(message)
            save(message)

        messages = read()
        add(role="user", content=prompt)
        while True:
            call, arguments, texts = None, "", []
            response = post("/v1/chat/completions", messages)
            for event in sseclient.SSEClient(response.iter_content(None)).events():
                if event.data != "[DONE]" and (choices := json.loads(event.data)["choices"]):
                    delta = choices[0]["delta"]
                    if text := delta.get("content"):
                        on_text(text)
                        texts.append(text)
                    elif calls := delta.get("tool_calls"):
                        call = call or calls[0]
                        arguments += calls[0]["function"]["arguments"]
            if not call:
                return add(role="assistant", content="".join(texts))
            call["function"]["arguments"] = arguments
            add(role="assistant", tool_calls=[call])
            add(role="tool", tool_call_id=call["id"], content=lookup(**json.loads(arguments)))

    def responses(prompt, on_text):
        response = post("/v1/responses", [{"role": "user", "content": prompt}], "input")
        for event in sseclient.SSEClient(response.iter_content(None)).events():
            if event.event == "response.output_text.delta":
                on_text(json.loads(event.data)["delta"])

    def anthropic(prompt, on_text):
        response = post("/v1/messages", [{"role": "user", "content": prompt}])
        for event in sseclient.SSEClient(response.iter_content(None)).events():
            if event.event == "content_block_delta":
                on_text(json.loads(event.data)["delta"]["text"])

    def ollama(prompt, on_text):
        response = post("/api/chat", [{"role": "user", "content": prompt}])
        for line in response.iter_lines(None):
            if text := json.loads(line)["message"]["content"]:
                on_text(text)

    turns = {
        "openai": openai,
        "openai-responses": responses,
        "anthropic": anthropic,
        "ollama": ollama,
    }
    return turns[protocol]


def threaded_floor(url):
    """The floor on a worker thread, with a bare queue to the caller, as a session has."""
    floor_turn = floor(url)

    def turn(prompt, on_text):
        texts = queue.SimpleQueue()

        def work():
            try:
                floor_turn(prompt, texts.put)
            finally:
                texts.put(None)

        threading.Thread(target=work).start()
        for text in iter(texts.get, None):
            on_text(text)

    return turn


def our_client(url, protocol="openai", **options):
    from agents_sync import providers

    if protocol == "openai-responses":
        options["api"] = "responses"
    if protocol.startswith("openai"):
        return providers.OpenAIClient(MODEL, base_url=f"{url}/v1", api_key="x", **options)
    if protocol == "anthropic":
        return providers.AnthropicClient(MODEL, base_url=url, api_key="x", **options)
    return providers.OllamaClient(MODEL, base_url=url, **options)


def agents_sync(url, protocol="openai", db=None, listeners=0, bridge=False):
    from agents_sync import Agent, Runtime, Token, store

    runtime = Runtime(store.SqliteStore(db)) if db else None
    agent = Agent("a", model=our_client(url, protocol), tools=[lookup], runtime=runtime)
    thread_id = "t" if db else None

    def iterate(prompt, on_text):
        for event in agent.session(prompt, thread_id=thread_id).iter_events():
            if isinstance(event, Token):
                on_text(event.text)

    def listen(prompt, on_text):
        def listener(event):
            if isinstance(event, Token):
                on_text(event.text)

        # By default a listener skips what it has no room for. Here each must get every token.
        session = agent.session(prompt, thread_id=thread_id)
        session.start(*[listener] * listeners, overflow="block").result()

    async def cross(prompt, on_text):
        async for event in agent.session(prompt, thread_id=thread_id):
            if isinstance(event, Token):
                on_text(event.text)

    return cross if bridge else listen if listeners else iterate


def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="x")
    agent = Agent(OpenAIChatModel(MODEL, provider=provider), tools=[lookup])

    async def turn(prompt, on_text):
        async with agent.run_stream(prompt) as run:
            async for text in run.stream_text(delta=True, debounce_by=None):
                on_text(text)

    return turn


def openai_agents(url, db=None):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    http = AsyncOpenAI(base_url=f"{url}/v1", api_key="x")
    client = agents.OpenAIChatCompletionsModel(MODEL, http)
    agent = agents.Agent(name="a", model=client, tools=[agents.function_tool(lookup)])
    session = agents.SQLiteSession("t", db) if db else None

    async def turn(prompt, on_text):
        run = agents.Runner.run_streamed(agent, prompt, session=session)
        async for event in run.stream_events():
            if event.type == "raw_response_event" and event.data.type.endswith("output_text.delta"):
                on_text(event.data.delta)

    return turn


def langgraph(url, db=None):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    saver = None
    if db:
        import sqlite3

        from langgraph.checkpoint.sqlite import SqliteSaver

        saver = SqliteSaver(sqlite3.connect(db, check_same_thread=False))
    client = ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key="x")
    agent = create_agent(client, [lookup], checkpointer=saver)
    config = {"configurable": {"thread_id": "t"}}

    def turn(prompt, on_text):
        state = {"messages": [("user", prompt)]}
        for message, _ in agent.stream(state, config, stream_mode="messages"):
            if message.content and message.type != "tool":
                on_text(message.content)

    return turn


def agno(url, db=None):
    from agno.agent import Agent
    from agno.models.openai.like import OpenAILike

    stored = {}
    if db:
        from agno.db.sqlite import SqliteDb

        # Agno would send only the last three turns.
        history = {"add_history_to_context": True, "num_history_runs": 10_000}
        stored = {"db": SqliteDb(db_file=db), "session_id": "t", **history}
    client = OpenAILike(id=MODEL, base_url=f"{url}/v1", api_key="x")
    agent = Agent(model=client, tools=[lookup], telemetry=False, **stored)

    def turn(prompt, on_text):
        for event in agent.run(prompt, stream=True):
            if event.event == "RunContent" and event.content:
                on_text(event.content)

    return turn


FLOOR, THREADED_FLOOR, OURS = "floor", "threaded_floor", "agents_sync"
PEERS = ("pydantic_ai", "openai_agents", "langgraph", "agno")
BUILDERS = {
    builder.__name__: builder
    for builder in (floor, threaded_floor, agents_sync, pydantic_ai, openai_agents, langgraph, agno)
}

from agents_sync.model import Price
from agents_sync.providers import AnthropicClient, OpenAIClient, client_for

local = client_for("ollama:llama3.2:1b")
vllm = OpenAIClient("qwen3", base_url="http://localhost:8000/v1", temperature=0)
claude = AnthropicClient(
    "claude-sonnet-4-6",
    api_key="your-key",
    thinking={"type": "adaptive"},
    price=Price(input=3, output=15),
)


deepseek = OpenAIClient(
    "deepseek-chat",
    base_url="https://api.deepseek.com",
    api_key="your-key",
    extra_body={"thinking": {"type": "disabled"}},
)


from agents_sync import Agent
from agents_sync.model import EndChunk, LlmResponse, Message, ModelClient, TextChunk


class Echo(ModelClient):
    model = "echo"

    def chat(self, request):
        return LlmResponse(Message.assistant(request.messages[-1].text))

    def chat_stream(self, request):
        for line in request.messages[-1].text.splitlines(keepends=True):
            request.cancel.check()
            yield TextChunk(line)
        yield EndChunk()


assert list(Agent("echo", model=Echo()).session("one\ntwo").iter_text()) == ["one\n", "two"]

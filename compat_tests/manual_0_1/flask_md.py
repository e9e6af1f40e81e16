from flask import Flask, session

from agents_sync import Agent, Runtime
from agents_sync.testing import ScriptedModel
from agents_sync.web.flask import blueprint

model = ScriptedModel(lambda request: "Hello there.")  # or "ollama:llama3.2"
agent = Agent("helper", model=model, runtime=Runtime("sqlite:///chat.db"))


def authorize(request, thread_id):
    return session.get("user_id")  # the tenant's id as a string, or None to refuse


app = Flask(__name__)
app.secret_key = "change me"
app.register_blueprint(blueprint(agent, authorize=authorize), url_prefix="/chat")


client = app.test_client()
assert client.post("/chat/t1/turns", json={"input": "Hi"}).status_code == 403

with client.session_transaction() as cookie:
    cookie["user_id"] = "ann"
stream = client.post("/chat/t1/turns", json={"input": "Hi", "request_id": "r1"})
assert '"output":"Hello there."' in stream.text
assert client.get("/chat/t1/status").json["state"] == "completed"


from flask import request

from agents_sync.web.flask import sse_response

app = Flask(__name__)


@app.get("/ask")
def ask():
    return sse_response(agent.session(request.args["q"]), heartbeat=5, grace=15)


assert '"type":"agent.token"' in app.test_client().get("/ask?q=Hi").text


from flask import current_app

from agents_sync import RunContext
from agents_sync.testing import call
from agents_sync.web import Reveal


def whoami(ctx: RunContext) -> str:
    """Say who the user is."""
    return f"{ctx.context} at {current_app.config['SHOP']}"


app = Flask(__name__)
app.config["SHOP"] = "Acme"
model = ScriptedModel(call("whoami"), "You are Ann.")
routes = blueprint(
    Agent("helper", model=model, tools=[whoami], runtime=agent.runtime),
    authorize=lambda request, thread_id: request.remote_user,
    context=lambda request: request.remote_user,
    reveal=Reveal(results=["whoami"]),
)
app.register_blueprint(routes)

signed_in = {"REMOTE_USER": "ann"}
stream = app.test_client().post("/t2/turns", json={"input": "Who?"}, environ_base=signed_in)
assert '"result":"ann at Acme"' in stream.text

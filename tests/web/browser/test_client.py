"""The client module, in Node, where there is no DOM."""

import json
import subprocess
from importlib.resources import files

import pytest

from support.waiting import PATIENCE

from .shop import echo

pytestmark = pytest.mark.browser

PROGRAM = """
const { connect } = await import(process.argv[1]);
const client = await connect(process.argv[2], { headers: { Cookie: process.argv[3] } });
const conversation = client.open();
conversation.addEventListener("change", () => {
  if (!conversation.isSettled) return;
  conversation.close();
  console.log(JSON.stringify(conversation.turns[0].parts.map((part) => [part.kind, part.text])));
});
conversation.send("Hello");
"""


def test_the_client_holds_a_conversation_with_no_dom(make_agent, site_of):
    site = site_of(make_agent(echo))
    module = (files("agents_sync.web.page") / "static/client/index.js").as_uri()
    arguments = [
        module,
        f"http://127.0.0.1:{site.port}/chat/",
        f"visitor=ann; csrftoken={'a' * 32}",
    ]
    command = ["node", "--input-type=module", "-e", PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [["user", "Hello"], ["text", "Re: Hello"]]

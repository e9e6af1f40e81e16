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
conversation.addEventListener("change", () => conversation.send("Again"), { once: true });
conversation.addEventListener("change", () => {
  if (!conversation.isSettled || conversation.waiting.length) return;
  if (conversation.turns.length < 2) return;
  conversation.close();
  const parts = conversation.turns.flatMap((turn) => turn.parts);
  console.log(JSON.stringify(parts.map((part) => part.text)));
});
conversation.send("Hello");
"""


def test_the_client_holds_a_conversation_with_no_dom(make_agent, site_of):
    site = site_of(make_agent(echo), if_busy="queue")
    module = (files("agents_sync.web.page") / "static/client/index.js").as_uri()
    arguments = [
        module,
        f"http://127.0.0.1:{site.port}/chat/",
        f"visitor=ann; csrftoken={'a' * 32}",
    ]
    command = ["node", "--input-type=module", "-e", PROGRAM, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["Hello", "Re: Hello", "Again", "Re: Again"]

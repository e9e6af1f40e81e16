"""The real client of `@ai-sdk/react` under Node, installed on first use."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

from support import ROOT
from support.mcp.npm import require_node
from support.web import CSRF_TOKEN

HERE = Path(__file__).parent
FOLDER = ROOT / ".venv-use-chat"


@cache
def _script():
    require_node(22)
    FOLDER.mkdir(exist_ok=True)
    manifest, stamp = HERE / "package.json", FOLDER / "installed.json"
    if not stamp.exists() or stamp.read_bytes() != manifest.read_bytes():
        shutil.copy(manifest, FOLDER)
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        subprocess.run(["npm", "install", *options], cwd=FOLDER, check=True)
        shutil.copy(manifest, stamp)
    return shutil.copy(HERE / "page.mjs", FOLDER)


class Page:
    """One Node process. After each order, `messages`, `status` and `error` are the chat's."""

    def __init__(self, major):
        self._command = ["node", _script(), str(major)]
        self._start()

    def _start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(self._command, text=True, **pipes)
        self._busy = False

    def leave(self):
        """End the chat's request. A process that is stuck must not fail later tests too."""
        if self._busy:
            self.__exit__()
            self._start()
        else:
            self.run("await chat?.stop()")

    def run(self, code):
        """Run the body of an async function, which has `chat` and `page`."""
        self._busy = True
        print(json.dumps(code), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline())
        self._busy = False
        assert "thrown" not in reply, reply["thrown"]
        self.messages, self.status = reply["messages"], reply["status"]
        self.error = reply.get("error")
        return reply.get("value")

    def open(self, site, transport="{}", **more):
        """Load the page, and return whether an answer is under way."""
        token = {"Cookie": f"csrftoken={CSRF_TOKEN}", "X-CSRFToken": CSRF_TOKEN}
        headers = json.dumps({"X-Tenant": "ann", **token, **more})
        api = f"http://127.0.0.1:{site.port}/chat/ai-sdk"
        return self.run(f"return page.open('{api}', 't', {headers}, {transport})")

    def call(self, method, argument=None):
        """Call a method of the chat, and wait for the end of the request that it leads to."""
        given = "" if argument is None else json.dumps(argument)
        self.run(f"await page.settle(() => chat.{method}({given}))")

    def send(self, text, **more):
        self.call("sendMessage", {"text": text, **more})

    def until_text(self, text):
        has = f"chat.lastMessage?.parts.some((part) => part.text === {json.dumps(text)})"
        self.run(f"await page.until(() => {has} || chat.error)")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.communicate()

"""The chat in Debian's Firefox, which Playwright cannot drive. This speaks its Marionette protocol.

Each message is its length, a colon and JSON. Selectors are matched inside the <agent-chat>.
"""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from support.waiting import PATIENCE, wait_until

ENTER, ESCAPE = "\ue007", "\ue00c"

_PREFERENCES = {
    "marionette.port": 0,  # It picks one, and writes it in the profile.
    "network.dns.disabled": True,  # So it reaches no host but by a numeric address.
    "ui.prefersReducedMotion": 1,
    "ui.primaryPointerCapabilities": 6,  # A mouse, which a headless browser lacks.
    "dom.ipc.processPrelaunch.enabled": False,
}
_ROOT = "document.querySelector('agent-chat')?.shadowRoot"


@contextmanager
def firefox(profile):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Firefox was not found. Run: apt-get install firefox-esr"
    profile.mkdir()
    lines = [f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in _PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    env = {**os.environ, "HOME": str(profile)}
    with subprocess.Popen(command, env=env, start_new_session=True, **quiet) as process:
        try:
            file = profile / "MarionetteActivePort"
            port = wait_until(lambda: file.exists() and file.read_text().strip(), 4 * PATIENCE)
            with (
                socket.create_connection(("127.0.0.1", int(port)), 4 * PATIENCE) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Tab(stream)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, stream):
        self._stream = stream
        self._receive()  # its greeting
        self._call("NewSession")

    def open(self, url):
        self._call("Navigate", url=url)

    def back(self):
        self._call("Back")

    def run(self, code):
        """The value of `code` in the page, once any promise has settled."""
        is_library = len(code) > 10_000
        return self._call("ExecuteScript", script=code if is_library else f"return {code}", args=[])

    def find(self, selector):
        """Wait for an element, and give its id."""
        found = wait_until(lambda: self.run(f"{_ROOT}?.querySelector({json.dumps(selector)})"))
        return next(iter(found.values()))

    def click(self, selector):
        self._call("ElementClick", id=self.find(selector))

    def type(self, selector, text):
        self._call("ElementSendKeys", id=self.find(selector), text=text)

    def shows(self, selector, texts):
        found = f"[...{_ROOT}?.querySelectorAll({json.dumps(selector)}) ?? []]"
        wait_until(lambda: self.run(f"{found}.map((each) => each.textContent.trim())") == texts)

    def picture(self, name):
        if folder := os.environ.get("AGENTS_SYNC_SCREENSHOTS"):
            data = self._call("TakeScreenshot", full=False)
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(data))

    def _call(self, command, **parameters):
        data = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(data), data))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)).isdigit():
            length += byte
        return json.loads(self._stream.read(int(length)))

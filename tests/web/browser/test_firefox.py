"""One visit in Firefox, through each feature that leans on the browser."""

import threading

import pytest

from agents_sync.testing import call
from agents_sync.web import Reveal
from support.firefox import ENTER, ESCAPE, firefox

from .shop import PICTURE, RUN_AXE, find_order, host_page, one_framework, refund_tool

pytestmark = [pytest.mark.browser, one_framework]

CARD = """
document.querySelector("agent-chat").renderTool("find_order", ({ result }) => result.item);
window.errors = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"]) {
    addEventListener(type, (event) => errors.push(`${type} ${event.message ?? event.reason}`));
}
"""
NOT_SIGNED_IN = "Sie sind nicht angemeldet oder dazu nicht berechtigt."
ANSWER = "1042. **Found**\n\n```python\nif x: pass\n```\n"


def test_a_whole_visit(make_agent, site_of, axe, tmp_path):
    paid, go_on, euros = [], threading.Event(), 2**53 + 1
    agent = make_agent(
        call("find_order", number=1042),
        [ANSWER, go_on],
        call("refund", order=1042, euros=euros),
        "Bezahlt.",
        ["Es war", threading.Event()],
        tools=[find_order, refund_tool(paid)],
    )
    session = {"user": "ann"}
    options = {"reveal": Reveal(results=True), "feedback": True}
    site = site_of(agent, authorize=lambda *_: session["user"], **options)
    site.pages["bye"] = "Signed out."
    site.pages["order"] = host_page('{{ agent_chat(mode="bubble") }}', "de")
    site.pages["site.js"] = CARD
    (picture := tmp_path / "crack.png").write_bytes(PICTURE["buffer"])

    with firefox(tmp_path / "profile") as chat:
        chat.open(f"http://127.0.0.1:{site.port}/order")
        chat.click(".launcher")
        chat.type("#picker", str(picture))
        chat.find("#attachments [aria-busy=false]")
        chat.type("#message", f"Wo ist sie?{ENTER}")
        chat.shows(".hljs-keyword", ["if", "pass"])
        assert chat.run("document.querySelector('agent-chat > *').textContent") == "Blue kettle"
        chat.type("#message", f"Sie leckt.{ENTER}")
        chat.shows(".unread small span", ["Wird während dieser Antwort gelesen"])
        go_on.set()
        chat.shows(".card dd", ["1042", str(euros)])
        chat.find("#pending:enabled")
        chat.picture("firefox-bubble")
        chat.run(axe)
        assert chat.run(RUN_AXE) == []
        chat.click(".card .primary")
        chat.click(".can-rewind .reply:last-child .good")
        chat.find(".good[aria-pressed=true]")
        assert paid == [euros]

        chat.type("#message", f"Mehr{ENTER}")
        chat.shows(".turn:nth-of-type(2) .text", ["Es war"])
        chat.type("#message", ESCAPE)
        chat.shows(".notice p", ["Gestoppt."])
        chat.find(".notice button")
        assert chat.run("errors") == []

        chat.type("#message", "Meine Adresse")
        chat.open(f"http://127.0.0.1:{site.port}/bye")
        session["user"] = None
        chat.back()
        chat.shows(".barrier p, .bubble, #message", [NOT_SIGNED_IN])
        session["user"] = "ann"

        [status] = agent.runtime.threads(tenant_id="ann")
        chat.open(f"http://127.0.0.1:{site.port}/chat/ui#{status.thread_id}")
        chat.shows(".bubble", ["Wo ist sie?", "Sie leckt.", "Mehr"])
        chat.shows("#threads a span", ["Wo ist sie?"])
        chat.picture("firefox-page")
        chat.run(axe)
        assert chat.run(RUN_AXE) == []

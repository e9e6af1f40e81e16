"""axe-core on each state of the page, and the libraries against their packages on npm."""

import json
import threading
from importlib.resources import files

import pytest

from agents_sync import Agent, ProviderError
from agents_sync.model import ThinkingChunk
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Page, Reveal
from scripts.vendor_page import FILES, download
from support.browser import DESKTOP, PHONE

from .shop import PICTURE, RUN_AXE, book_pickup, find_order, one_framework, refund_tool

pytestmark = pytest.mark.browser

PAGE = Page(
    title="Kettle & Co",
    greeting="How can we help with your order?",
    suggestions=["Where is order 1042?", "How do I return something?"],
    links={"Orders": "/orders"},
)
ANSWER = """\
### Your order

It was delivered on **Monday**. See [our returns page](/returns), or:

1. Pack the kettle in its box.
2. Write `RET-1042` on it.

| Item | Status | Euros |
|---|---|--:|
| Blue kettle | Delivered | 39 |

```python
def refund(order: int) -> str:  # in euros
    return f"Paid {order * 39}"
```
"""


@one_framework
@pytest.mark.parametrize(("device", "scheme"), [("desktop", "light"), ("phone", "dark")])
def test_axe_finds_nothing_in_any_state(make_agent, site_of, visit, axe, device, scheme):
    go_on = threading.Event()
    billing = Agent(
        "billing",
        model=ScriptedModel(
            [call("book_pickup"), call("refund", order=1042, euros=39)],
            '{"ticket": 17, "refunded": true, "next_steps": ["Pack it", "Wait for the van"]}',
            call("refund", order=1042, euros=500),
            ProviderError("Overloaded.", kind="rate_limit"),
        ),
        tools=[book_pickup, refund_tool([])],
    )
    agent = make_agent(
        [ThinkingChunk("I should look it up."), call("find_order", number=1042)],
        [ANSWER, go_on],
        call("transfer_to_billing"),
        tools=[find_order],
        handoffs=[billing],
    )
    site = site_of(
        agent,
        page=PAGE,
        reveal=Reveal(arguments=True, results=True, thinking=True),
        allow_edits=True,
        feedback=True,
        may_answer=lambda request, pending: pending.arguments.get("euros", 0) < 100,
    )
    is_phone = device == "phone"
    screen = {"viewport": PHONE if is_phone else DESKTOP, "has_touch": is_phone}
    chat = visit(site, color_scheme=scheme, **screen)
    chat.page.evaluate(axe)

    def check(state):
        chat.picture(f"{device}-{scheme}-{state}")
        assert chat.page.evaluate(RUN_AXE) == [], state

    chat.attach(PICTURE, {"name": "receipt.txt", "mimeType": "text/plain", "buffer": b"39 euros"})
    chat.expect(chat.button("Send")).to_be_enabled()
    check("new")

    chat.say("Where is order 1042?")
    chat.expect(".code").to_be_visible()
    chat.box.fill("And the lid?")
    check("writing")
    chat.box.fill("")
    go_on.set()
    chat.wait_for("idle")
    for summary in chat.page.locator("summary").all():
        summary.click()
    chat.click("Edit message")
    check("details")
    chat.click("Cancel")
    chat.click("Bad answer")
    chat.expect(".comment").to_be_visible()
    check("comment")
    chat.click("Skip")

    chat.say("It leaks. Please take it back.")
    chat.expect(chat.button("Approve")).to_be_enabled()
    check("pending")
    chat.page.get_by_label("Your reply").fill("Friday")
    chat.click("Reply")
    chat.expect(".card").to_have_count(1)
    chat.click("Edit")
    check("arguments")
    chat.click("Approve with changes")

    chat.say("And 500 for my trouble.")
    chat.expect(chat.button("Stop waiting for a decision")).to_be_enabled()
    check("staff")
    chat.click("Stop waiting for a decision")
    chat.expect(chat.button("Try again")).to_be_visible()
    chat.say("Hello?")
    chat.expect(".notice.error").to_be_visible()
    check("failed")

    agent.runtime.take_over(chat.thread_id, by="Eva", tenant_id="ann")
    agent.runtime.append(chat.thread_id, "I will look into it.", by="Eva", tenant_id="ann")
    chat.expect(".by-person").to_be_visible()
    check("person")

    if is_phone:
        chat.click("Conversations")
        check("drawer")
    chat.page.locator("#threads a").hover()
    chat.click("Delete Where is order 1042?")
    check("dialog")


@pytest.mark.parametrize("package", FILES)
def test_a_library_is_its_package_unchanged(package):
    vendor = files("agents_sync.web.page") / "static" / "vendor"
    version = json.loads((vendor / "versions.json").read_text())[package]
    published = download(package, version, FILES[package].values())
    for name, path in FILES[package].items():
        assert (vendor / name).read_bytes() == published[path], name

"""Redraw docs/images/page.png. Run `python -m scripts.page_picture` from the root."""

import threading
from io import BytesIO

from flask import Flask
from PIL import Image, ImageOps
from werkzeug.serving import make_server

from agents_sync import Agent, Runtime, tool
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Page, Reveal
from agents_sync.web.flask import blueprint
from support.browser import Visitor, chromium

EARLIER = ["Descaling the kettle", "Change my delivery address", "Invoice for March"]
ANSWER = """It was delivered on **Monday**, and is still under warranty.

| Item | Status | Euros |
|---|---|--:|
| Blue kettle | Delivered | 39 |
"""


def find_order(number: int) -> str:
    return "A blue kettle, delivered on Monday."


@tool(needs_approval=True)
def book_pickup(order: int, day: str) -> str:
    return "Booked."


def main() -> None:
    pickup = call("book_pickup", order=1042, day="Friday")
    model = ScriptedModel(*["Yes."] * len(EARLIER), call("find_order", number=1042), ANSWER, pickup)
    runtime = Runtime("memory://")
    agent = Agent("shop", model=model, tools=[find_order, book_pickup], runtime=runtime)
    for number, title in enumerate(EARLIER):
        agent.invoke(title, thread_id=f"earlier-{number}", tenant_id="me")

    app = Flask(__name__)
    routes = blueprint(
        agent,
        authorize=lambda request, thread_id: "me",
        reveal=Reveal(arguments=True, results=True),
        page=Page(title="Kettle & Co"),
        manage_threads=True,
        uploads=True,
    )
    app.register_blueprint(routes, url_prefix="/chat")
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    screen = {"viewport": {"width": 960, "height": 770}, "device_scale_factor": 1.5}
    with runtime, chromium() as browser, Visitor(browser, **screen) as visitor:
        chat = visitor.open(f"http://127.0.0.1:{server.server_port}/chat/ui")
        chat.say("Where is order 1042?")
        chat.expect("table").to_be_visible()
        chat.say("It leaks. Can you collect it on Friday?")
        chat.wait_for("waiting")
        chat.expect(chat.button("Approve")).to_be_enabled()
        chat.page.mouse.move(0, 0)
        picture = Image.open(BytesIO(chat.page.screenshot(animations="disabled"))).convert("RGB")
    framed = ImageOps.expand(picture, 2, "#dddddd")
    framed.quantize(256, dither=Image.Dither.NONE).save("docs/images/page.png", optimize=True)


if __name__ == "__main__":
    main()

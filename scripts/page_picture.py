"""Redraw docs/images/page.png from the support desk. Run `python -m scripts.page_picture`."""

import tempfile
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageOps

from support import ROOT
from support.browser import Visitor, chromium
from support.provider_server import Call, ProviderServer
from support.web import Server

MANAGE = ROOT / "examples/support_desk/manage.py"
SCREEN = {"viewport": {"width": 1000, "height": 740}, "device_scale_factor": 1.5}


def take_picture(chat):
    chat.page.get_by_label("Username").fill("customer")
    chat.page.get_by_label("Password").fill("demo")
    chat.click("Log in")
    chat.say("Where is my kettle?")
    chat.expect(chat.button("Regenerate")).to_be_visible()
    chat.say("It leaks. Can I send it back?")
    chat.expect(".sources").to_be_visible()
    chat.page.mouse.move(0, 0)
    return Image.open(BytesIO(chat.page.screenshot(animations="disabled"))).convert("RGB")


def main():
    with tempfile.TemporaryDirectory() as folder, ProviderServer() as model:
        model.reply(Call("my_orders", {}))
        model.reply("It has been **delivered**.")
        model.reply(Call("search_help", {"words": "return"}))
        model.reply("Sorry about that! You can return it within **30 days** of its delivery [1].")
        env = model.environ | {"DATA": folder, "MODEL": "openai:test-model", "BROKER": ""}
        with (
            Server([MANAGE, "demo", "{port}"], Path(folder), env) as server,
            chromium() as browser,
            Visitor(browser, **SCREEN) as visitor,
        ):
            picture = take_picture(visitor.open(f"{server.wait_until_up().url}orders/1001/"))
    framed = ImageOps.expand(picture, 2, "#dddddd")
    framed.quantize(256, dither=Image.Dither.NONE).save("docs/images/page.png", optimize=True)


if __name__ == "__main__":
    main()

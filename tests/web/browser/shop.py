"""What the browser tests share: a shop's tools and pages, and a picture."""

import mimetypes
import struct
import zlib

import flask
import pytest

from agents_sync import RunContext, ToolError, tool

#: For a test of the page alone, to which the framework makes no difference.
one_framework = pytest.mark.parametrize("framework", ["flask"])

STRICT = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; require-trusted-types-for 'script'; trusted-types lit-html"
)
RUN_AXE = """axe.run({ resultTypes: ["violations"] }).then(({ violations }) =>
    violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html}`)))"""


def add_pages(site):
    """Serve `site.pages` by name. One with no suffix is a template, under `site.policy`."""
    site.pages, site.policy = {}, STRICT

    @site.app.get("/<name>")
    def page(name):
        if name not in site.pages:
            flask.abort(404)
        if "." in name:
            return flask.Response(site.pages[name], mimetype=mimetypes.guess_type(name)[0])
        policy = {"Content-Security-Policy": site.policy} if site.policy else {}
        return flask.render_template_string(site.pages[name]), policy


def host_page(body, lang="en", head=""):
    """A page whose own script, `site.js`, runs after the chat's."""
    return f"""<!doctype html><html lang="{lang}"><head><meta charset="utf-8"><title>Order</title>
        <meta name="viewport" content="width=device-width, initial-scale=1">{head}</head>
        <body><main><h1>Order 1042</h1>{body}</main>
        <script type="module" src="/site.js"></script></body></html>"""


def echo(request):
    message = request.messages[-1]
    return " ".join([f"Re: {message.text}", *(file.name for file in message.files)])


def find_order(number: int) -> dict[str, object]:
    """Look up an order by its number."""
    if number != 1042:
        raise ToolError(f"There is no order {number}.")
    return {"item": "Blue kettle", "euros": 39, "delivered": True}


def book_pickup(ctx: RunContext) -> str:
    """Have a parcel collected."""
    return f"Booked for {ctx.ask('Which day suits you?')}."


def refund_tool(paid):
    """A tool that needs approval, and adds each amount to the list `paid`."""

    @tool(needs_approval=True)
    def refund(order: int, euros: int) -> str:
        """Pay a customer back."""
        paid.append(euros)
        return f"Paid {euros}."

    return refund


def png(width=120, height=90):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = b"".join(b"\0" + bytes([60, 90 + y, 200]) * width for y in range(height))
    parts = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in parts)


PICTURE = {"name": "crack.png", "mimeType": "image/png", "buffer": png()}

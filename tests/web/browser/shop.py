"""What the browser tests share: a shop's tools, and a picture."""

import struct
import zlib

import pytest

from agents_sync import RunContext, ToolError, tool

#: For a test of the page alone, to which the framework makes no difference.
one_framework = pytest.mark.parametrize("framework", ["flask"])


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

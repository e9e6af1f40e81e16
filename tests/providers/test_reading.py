"""What models really write is read the same way in every protocol, streamed or not."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest

from agents_sync import Agent
from support.provider_server import Call
from tests.providers.frames import decode, delta, sse

EXACT = "12.345678901234567891"
PAYMENT = f'{{"amount": {EXACT}, "parts": [0.10, 1e-400]}}'


@dataclass
class Payment:
    amount: Decimal
    parts: list[Decimal]
    note: str = "none"


def as_text(payment):
    return [str(payment.amount), *map(str, payment.parts), payment.note]


EXPECTED = [EXACT, "0.10", "1E-400", "none"]


@pytest.fixture(params=[True, False], ids=["streamed", "whole"])
def agent(request, provider_server, protocol):
    model = provider_server.client(protocol)
    return lambda **options: Agent("a", model=model, streaming=request.param, **options)


def test_arguments(provider_server, agent):
    calls = [
        Call("pay", f'{{"payment": {PAYMENT}}}'),
        Call("functions.pay", f'{{"payment": {PAYMENT}, "times": null}}'),
        Call("pay", {"payment": PAYMENT}),
        Call("pay", json.dumps(f'{{"payment": {PAYMENT}}}')),
    ]
    paid = []

    def pay(payment: Payment, times: int = 1) -> str:
        paid.append((as_text(payment), times))
        return "Paid."

    for call in calls:
        provider_server.reply(call)
    provider_server.reply("Done.")
    assert agent(tools=[pay]).invoke("Pay.") == "Done."
    assert paid == [(EXPECTED, 1)] * len(calls)


def test_answers(provider_server, agent):
    replies = [
        [PAYMENT],
        ["<thi", 'nk>Not {"amount": 1, "parts": []}.</th', "ink>", PAYMENT],
        ["Here it is:\n```json\n", PAYMENT, "\n```\nSee [1]."],
        [json.dumps(PAYMENT)],
        [PAYMENT.removesuffix("}"), ', "note": null}'],
    ]
    for reply in replies:
        provider_server.reply(*reply)
        assert as_text(agent(output_type=Payment).invoke("?")) == EXPECTED
    assert len(provider_server.requests) == len(replies)


def test_a_stream_that_sends_arguments_as_an_object_keeps_their_digits():
    call = {"index": 0, "id": "c", "function": {"name": "pay", "arguments": "HERE"}}
    block = {"type": "tool_use", "id": "c", "name": "pay", "input": "HERE"}
    start = {"type": "content_block_start", "index": 0, "content_block": block}
    bodies = {
        "openai": sse(delta("tool_calls", tool_calls=[call])),
        "anthropic": sse(start, {"type": "message_stop"}),
    }
    for protocol, body in bodies.items():
        reply = decode(protocol, body.replace(b'"HERE"', PAYMENT.encode()))
        assert reply.message.tool_calls[0].arguments == PAYMENT

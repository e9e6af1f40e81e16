"""How a reply is shown: Markdown, tools, handoffs and typed answers."""

import random
import re
import threading
from dataclasses import dataclass

import pytest

from agents_sync import Agent, ProviderError, Retry
from agents_sync.model import EndChunk, ThinkingChunk
from agents_sync.testing import ScriptedModel, call
from agents_sync.web import Reveal
from support.waiting import wait_until

from .shop import find_order, one_framework

pytestmark = pytest.mark.browser

CODE = 'if a < b and c:\n    print("<b>&amp;</b>")'


def copy(chat, what):
    """What a button puts on the clipboard. The page writes to it some time after the click."""
    chat.page.evaluate("navigator.clipboard.writeText('')")
    chat.click(f"Copy {what}")
    return wait_until(lambda: chat.page.evaluate("navigator.clipboard.readText()"))


@one_framework
def test_markdown_is_formatted_as_it_streams_and_can_be_copied(make_agent, site_of, visit):
    go_on = threading.Event()
    start = f"Two **steps**:\n\n1. Boil\n2. Pour\n\n```python\n{CODE}"
    rest = "\n```\n\n| Item | Euros |\n|---|--:|\n| Kettle<br>blue | 39 |\n\n- [x] Done"
    site = site_of(make_agent([start, go_on, rest]))
    chat = visit(site, permissions=["clipboard-read", "clipboard-write"])
    chat.say("A list and some code, please.")
    chat.expect(".text ol li").to_have_text(["1. Boil", "2. Pour"])
    chat.expect(".text strong").to_have_text("steps")
    chat.expect(".text pre .hljs-keyword").to_have_text(["if", "and"])

    chat.page.locator(".text strong").select_text()
    go_on.set()
    chat.wait_for("idle")
    assert chat.page.evaluate("getSelection().toString()") == "steps"
    chat.expect(".text td").to_have_text(["Kettleblue", "39"])
    chat.expect(".text ul").to_have_text("- ☑ Done")
    assert copy(chat, "code") == CODE
    assert copy(chat, "table") == "Item\tEuros\nKettle blue\t39"
    assert copy(chat, "answer") == start + rest


@one_framework
def test_markup_stays_text_and_nothing_is_loaded(make_agent, chat_with):
    markup = '<img src="/seen" onerror="document.title=1"> <script>document.title=1</script>'
    reply = (
        f"{markup}\n\nIn a line: <code><b>bold</b></code> <style>p {{}}</style>\n\n"
        "![a chart](/seen.png) [run](javascript:document.title=1) [help](/help)\n\n"
        '```"><img src=/seen>\ncode\n```'
    )
    agent = make_agent(call("find_order", number=markup), reply, tools=[find_order])
    chat = chat_with(agent, reveal=Reveal(arguments=True))
    urls = []
    chat.page.on("request", lambda request: urls.append(request.url))
    chat.say(markup)
    chat.expect(".text").to_contain_text(markup)
    chat.wait_for("idle")
    chat.expect(".text").to_contain_text("<code><b>bold</b></code>")
    for shown in (".bubble", ".tool .value"):
        chat.expect(shown).to_have_text(markup)
    chat.expect("#threads a").to_contain_text("<img src=")
    chat.expect(".window :is(img, script, style, b)").to_have_count(0)
    chat.expect(".text a[href]").to_have_text(["Image: a chart", "help"])
    chat.expect(".text a[href$='/help']").to_have_attribute("rel", "noopener noreferrer")
    assert [url for url in urls if "seen" in url] == []


@one_framework
def test_a_reload_mid_answer_shows_each_part_once(make_agent, chat_with):
    go_on = threading.Event()
    first = [ThinkingChunk("An order."), "Let me look.", call("find_order", number=7)]
    replies = [first, call("find_order", number=1042), ["It came ", go_on, "on Monday."]]
    agent = make_agent(*replies, tools=[find_order])
    chat = chat_with(agent, reveal=Reveal(arguments=True, results=True, thinking=True))
    chat.say("Where is it?")

    def check(answer, phase):
        chat.shows("Where is it?", "Let me look.", answer, phase=phase)
        chat.expect(".tool .line").to_have_text(["Find orderFailed", "Find orderDone"])
        chat.expect(".thinking").to_have_text(["ReasoningAn order."])

    check("It came", "working")
    chat.page.reload()
    check("It came", "working")
    chat.page.locator(".tool summary").last.click()
    go_on.set()
    check("It came on Monday.", "idle")
    chat.expect(".tool[open] dd").to_have_text(["1042", "Blue kettle", "39", "Yes"])


@one_framework
def test_a_retried_model_call_starts_its_text_afresh(make_agent, chat_with):
    fail, answer, finish = (threading.Event() for _ in range(3))
    broken = ["Wrong start", fail, ProviderError("Cut off.", retryable=True)]
    agent = make_agent(broken, [answer, "Right.", finish], middleware=[Retry(delay=0.01)])
    chat = chat_with(agent)
    chat.say("Hello")
    chat.shows("Hello", "Wrong start", phase="working")
    fail.set()
    chat.expect("#progress").to_contain_text("Trying again (try 2)")
    chat.shows("Hello", phase="working")
    answer.set()
    chat.shows("Hello", "Right.", phase="working")


@one_framework
def test_a_handoff_is_shown_live_and_after_a_reload(make_agent, chat_with):
    go_on = threading.Event()
    billing = Agent("billing", model=ScriptedModel(["Billing here.", go_on]))
    chat = chat_with(make_agent(call("transfer_to_billing"), handoffs=[billing]))
    chat.say("My invoice is wrong.")
    chat.expect(".parts > *").to_have_text(["Handed over to Billing", "Billing here."])
    go_on.set()
    chat.wait_for("idle")
    chat.page.reload()
    chat.expect(".parts > *").to_have_text(["Handed over to Billing", "Billing here."])


@dataclass
class Ticket:
    short_title: str
    tags: list[str]


@one_framework
def test_a_typed_answer_is_shown_as_fields_while_it_is_written(make_agent, chat_with):
    go_on = threading.Event()
    reply = ['{"short_title": "Leaking ket', go_on, 'tle", "tags": ["refund", "urgent"]}']
    chat = chat_with(make_agent(reply, output_type=Ticket), reveal=Reveal(partial=True))
    chat.say("It leaks.")
    chat.expect(".typed :is(dt, dd)").to_have_text(["Short title", "Leaking ket"])
    go_on.set()
    for _ in range(2):
        chat.wait_for("idle")
        chat.expect(".typed .value").to_have_text(["Leaking kettle", "refund", "urgent"])
        chat.page.reload()


@one_framework
def test_an_answer_that_is_nested_too_deeply_does_not_break_the_page(make_agent, chat_with):
    quotes, lists = ">" * 20_000 + " Deep.", "[" * 2000 + '"Deeper."' + "]" * 2000
    chat = chat_with(make_agent(quotes, lists, "**Fine.**"))
    for question, answer in ("One", "Deep."), ("Two", "Deeper."), ("Three", "Fine."):
        chat.say(question)
        chat.expect(".turn:last-child .text").to_contain_text(answer)
    chat.expect(".text strong").to_have_text("Fine.")


PROSE = [
    "1042.",
    "1042. It is on its way.",
    "1. Boil\n5. Pour\n2) Wait",
    "3~5 days or 6~8 days",
    "[Answer]: yes",
    "See [1] and [the guide][2].",
    "2*3*4 or 2**3**4",
    "π*r*r, a[0]*b[1]*c or 5€*2*3",
    "x**y**z, 2 *x*y or 3*单价*数量",
    "x**n 和 y**n",
    "COUNT(*) or SUM(*)",
    "*args and x*y, or **kwargs and x**2",
    "Look in src/*/tests/*/ for *.* and **/*.py",
    "Use <br> for a new line.",
    "Call __init__ or snake_case_name.",
    r"C:\temp\*.txt on \\server\share, and \(x\)",
    "Ends with \\\nthis",
    "- 5",
    "-",
    "+ fast\n+ cheap",
    "> 5 days",
    ">= 3",
    "#",
    "Total\n=",
    "| a |\n|---|\n| 1 | 2 |",
    "items[0](2) and [run](javascript:go) and [](/empty)",
    "AT&amp;T &#65; <b> <!-- note -->",
    '{"order_id": 9007199254740993, "isPaid": null}',
    "[1, 2.50]",
]


@one_framework
def test_ordinary_emphasis_is_still_formatted(make_agent, chat_with):
    chat = chat_with(make_agent("**a**, *b* (_c_) ***d*** ~~e~~ **f *g* h** 中**文**字"))
    chat.say("Go on.")
    chat.shows("Go on.", "a, b (c) d e f g h 中文字")
    chat.expect(".text strong").to_have_text(["a", "d", "f g h", "文"])


@one_framework
def test_part_of_a_word_can_be_bold(make_agent, chat_with):
    text = "**un**seen un**believ**able **H**TML 请**注意**3天 API**调用 v2**ok **とても**OK"
    chat = chat_with(make_agent(text))
    chat.say("Go on.")
    chat.shows("Go on.", text.replace("*", ""))
    chat.expect(".text strong").to_have_text(["un", "believ", "H", "注意", "调用 v2", "とても"])


@one_framework
def test_no_character_of_an_answer_is_lost(make_agent, site_of, visit):
    agent = make_agent(*PROSE)
    for _ in PROSE:
        agent.invoke("Go on.", thread_id="t", tenant_id="ann")
    chat = visit(site_of(agent), "ui#t")
    chat.page.locator(".earlier").dispatch_event("click")
    chat.expect(".text").to_have_count(len(PROSE))
    shown = chat.page.locator(".text").evaluate_all(
        "(all) => all.map((text) => (text.querySelector('pre') ?? text).innerText)"
    )
    assert [text.split() for text in shown] == [text.split() for text in PROSE]
    # A long number is not cut off at the edge of the chat.
    edge = chat.page.locator(".text").first.bounding_box()["x"]
    assert chat.page.locator(".marker").first.bounding_box()["x"] >= edge


SYNTAX = [*"*_~`#>-+|[]<>\\:!&=. \n", "\n\n", "**", "```", "---", "\n- ", "\n|-|\n", "]: ", ". "]
DRAW_EACH = """async (texts) => {
    const { version } = await (await fetch("ui/settings.json")).json();
    const load = (name) => import(`/chat/ui/${version}/view/${name}.js`);
    const [{ Markdown }, { render }] = await Promise.all(["markdown", "lit"].map(load));
    const markdown = new Markdown({ words: { get: String }, redraw() {} }, 3);
    return texts.map((text) => {
        const box = document.createElement("div");
        render(markdown.view(text), box);
        return box.textContent;
    });
}"""


@one_framework
def test_no_mixture_of_syntax_loses_a_number(make_agent, chat_with):
    dice = random.Random(7)
    texts = [
        "".join(dice.choice([*SYNTAX, *[str(dice.randrange(1000))] * 8]) for _ in range(25))
        for _ in range(3000)
    ]
    shown = chat_with(make_agent()).page.evaluate(DRAW_EACH, texts)
    for text, drawn in zip(texts, shown, strict=True):
        assert re.findall(r"\d", drawn) == re.findall(r"\d", text), text


@one_framework
def test_a_cut_off_answer_keeps_its_text_and_notice_after_a_reload(make_agent, chat_with):
    chat = chat_with(make_agent(["It is", EndChunk(finish_reason="length")]))
    chat.say("Go.")
    for _ in range(2):
        chat.shows("Go.", "It is")
        chat.expect(".window").to_contain_text("The answer reached its limit of length.")
        chat.page.reload()

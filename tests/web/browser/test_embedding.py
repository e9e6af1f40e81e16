"""The element in a site's own pages: its modes, renderers, languages, and the host's CSS."""

import threading
from pathlib import Path

import django.contrib.admin
import pytest

from agents_sync import Block, EventType, Limit, RunContext, Runtime
from agents_sync.testing import call
from agents_sync.web import Owner, Page, Reveal
from scripts.vendor_page import download
from support.browser import PHONE
from support.waiting import wait_until

from .shop import RUN_AXE, echo, find_order, host_page, one_framework

pytestmark = [pytest.mark.browser, one_framework]

BUBBLE = '{{ agent_chat(mode="bubble") }}'
Packed = EventType("shop.packed", 1, int)
RENDERERS = """
const chat = document.querySelector("agent-chat");
const card = (text) =>
    Object.assign(document.createElement("p"), { className: "mine", textContent: text });
chat.renderTool("find_order", ({ arguments: given, result }) =>
    card(`${given?.number} ${result.item}`));
chat.renderTool("pack", () => { throw new Error("A bug."); });
chat.renderEvent("shop.packed", ({ payload }) => card(`${payload} boxes`));
window.types = [];
document.addEventListener("agent-event", ({ detail }) => types.push(detail.type));
"""
# Rules that reach any element that they can, and properties that would be inherited.
ROUGH_CSS = """
html { font-size: 62.5%; }
* { color: red; font: italic 30px/3 serif; letter-spacing: 4px; text-align: right;
    text-transform: uppercase; white-space: nowrap; cursor: help; }
:root { --accent: red; --background: red; --border: red; --text: red; --width: 10px; }
button, div, p, textarea { padding: 30px; background: red; }
"""
HEADS = {
    "host.js": '<script src="/host.js"></script>',
    "host.css": '<link rel="stylesheet" href="/host.css">',
}
LOOKS = """(all) => all.map((each) => {
    const style = getComputedStyle(each);
    const names = ["color", "backgroundColor", "font", "letterSpacing", "textAlign",
        "textTransform", "whiteSpace", "padding", "margin", "cursor", "borderRadius"];
    return [each.className, each.offsetWidth, each.offsetHeight,
        ...names.map((name) => style[name])];
})"""


def pack(ctx: RunContext) -> str:
    """Pack the order."""
    Packed.emit(ctx, 2)
    return "Packed."


def test_a_closed_bubble_loads_under_10_kb(make_agent, embedded):
    chat = embedded(make_agent(echo), BUBBLE)
    launcher = chat.button("Assistant")
    chat.expect(launcher).to_be_visible()
    sizes = chat.page.evaluate("""performance.getEntriesByType("resource")
        .filter((each) => each.name.includes("/chat/")).map((each) => each.transferSize)""")
    assert len(sizes) == 2
    assert 0 < sum(sizes) < 10_000

    launcher.click()
    chat.expect(chat.box).to_be_focused()
    chat.say("Hello")
    chat.shows("Hello", "Re: Hello")
    chat.page.reload()  # It stays open, at the same conversation.
    chat.shows("Hello", "Re: Hello")
    assert chat.page.url.endswith("/order")

    chat.box.press("Escape")
    chat.expect(".window").to_be_hidden()
    chat.expect(launcher).to_be_focused()
    [status] = chat.site.agent.runtime.threads(tenant_id="ann")
    chat.site.agent.runtime.append(status.thread_id, "Hi!", by="Eva", tenant_id="ann")
    chat.expect(launcher).to_have_accessible_description("New message")


def test_renderers_draw_the_same_after_a_reload_and_a_bug_spoils_one_card(make_agent, embedded):
    go_on = threading.Event()
    replies = call("find_order", number=1042), call("pack"), ["Done.", go_on]
    reveal = Reveal(results=["find_order"], events=[Packed])
    chat = embedded(make_agent(*replies, tools=[find_order, pack]), script=RENDERERS, reveal=reveal)
    chat.page.evaluate("document.querySelector('agent-chat').send('Pack it.')")

    def check(phase):
        chat.shows("Pack it.", "Done.", phase=phase)
        chat.expect("agent-chat > * > .mine").to_have_text(["undefined Blue kettle", "2 boxes"])
        chat.expect(".parts > *").to_have_class(["own", "tool", "own", "text"])

    check("working")
    assert "shop.packed" in chat.page.evaluate("types")
    chat.page.reload()
    check("working")
    go_on.set()
    check("idle")
    chat.page.reload()
    check("idle")
    chat.new_chat()
    chat.expect(".mine").to_have_count(0)


def test_the_site_hears_of_a_run_that_came_and_went_between_two_polls(make_agent, embedded):
    agent = make_agent("Hi.", call("pack"), "Packed.", tools=[pack])
    body = '{{ agent_chat(thread="order-7") }}'
    chat = embedded(agent, body, RENDERERS, reveal=Reveal(events=[Packed]))
    chat.say("Hello")
    chat.shows("Hello", "Hi.")
    chat.expect(".new-chat, .menu").to_have_count(0)
    agent.invoke("Pack it.", thread_id="order-7", tenant_id="ann")
    chat.page.wait_for_function("() => types.includes('shop.packed')")


def test_a_chat_waits_no_longer_for_a_conversation_that_has_yet_to_begin(make_agent, embedded):
    agent = make_agent("It has shipped.")
    chat = embedded(agent, '{{ agent_chat(thread="order-7") }}')
    chat.page.evaluate("""() => {
        window.waits = [];
        const set = setTimeout;
        window.setTimeout = (action, ms) => (waits.push(ms), set(action, ms));
    }""")
    # The longer timers are the time-outs of its requests.
    wait = wait_until(lambda: chat.page.evaluate("waits.find((ms) => ms > 1000 && ms < 20_000)"))
    assert wait == 1500
    agent.invoke("Any news?", thread_id="order-7", tenant_id="ann")
    chat.shows("Any news?", "It has shipped.")


def test_a_pages_script_gets_the_element(make_agent, site_of, visit):
    agent = make_agent(call("find_order", number=1042), "Here.", tools=[find_order])
    site = site_of(agent, page=Page(script="/cards.js"), reveal=Reveal(results=True))
    site.pages["cards.js"] = """export default (chat) =>
        chat.renderTool("find_order", ({ result }) => result.item)"""
    chat = visit(site)
    chat.say("Where is it?")
    chat.expect("agent-chat > [slot]").to_have_text("Blue kettle")


def test_a_stylesheet_sets_the_variables_of_the_chats_own_page(make_agent, site_of, visit):
    site = site_of(make_agent(), page=Page(stylesheet="/own.css"))
    site.pages["own.css"] = ":root { --background: rgb(1, 2, 3); --chat-text: rgb(4, 5, 6); }"
    chat = visit(site)
    chat.expect(".window").to_have_css("background-color", "rgb(1, 2, 3)")
    chat.expect(".window").to_have_css("color", "rgb(4, 5, 6)")


def test_two_chats_share_a_page_and_a_users_latest_conversation_opens(make_agent, embedded):
    agent = make_agent(echo)
    for user in "ann", "bob":
        agent.invoke(f"From {user}", thread_id=user, tenant_id="acme", user_id=user)
    body = '{{ agent_chat() }}{{ agent_chat(thread="other") }}'
    owner = {"authorize": lambda request, thread_id: Owner("acme", "ann"), "manage_threads": False}
    chat = embedded(agent, body, **owner)
    first, second = chat.page.locator("agent-chat").all()
    chat.expect(first.locator(".bubble")).to_have_text("From ann")
    second.locator("#message").fill("Second")
    second.locator("#send").click()
    chat.expect(second.locator(".text")).to_have_text("Re: Second")
    chat.expect(first.locator(".text")).to_have_text("Re: From ann")


def test_typing_does_not_reach_the_sites_shortcuts(make_agent, embedded):
    script = "window.keys = []; addEventListener('keydown', (event) => keys.push(event.key));"
    chat = embedded(make_agent(), script=script)
    chat.wait_for("idle")
    chat.expect(chat.box).not_to_be_focused()
    chat.box.press_sequentially("s/?")
    assert chat.page.evaluate("keys") == []


def host_styles(name):
    """A stylesheet or a script, and its name."""
    if name == "bootstrap":
        path = "dist/css/bootstrap.min.css"
        return "host.css", download("bootstrap", "5.3.9", [path])[path]
    if name == "tailwind":
        path = "dist/index.global.js"
        return "host.js", download("@tailwindcss/browser", "4.3.5", [path])[path]
    if name == "admin":
        folder = Path(django.contrib.admin.__file__).parent / "static/admin/css"
        sheets = [folder / f"{each}.css" for each in ("base", "dark_mode", "responsive")]
        return "host.css", "".join(sheet.read_text() for sheet in sheets)
    return "host.css", ROUGH_CSS


@pytest.mark.parametrize("host", ["bootstrap", "tailwind", "admin", "rough"])
def test_the_chat_and_its_host_do_not_change_each_other(make_agent, site_of, visit, host):
    agent = make_agent("# Hi\n\n- `one`\n- [two](/two)\n\n| a |\n|---|\n| 1 |")
    agent.invoke("Hello", thread_id="t", tenant_id="ann")
    site = site_of(agent)
    name, content = host_styles(host)
    head = (
        f'<script src="/{name}"></script>'
        if name == "host.js"
        else f'<link rel="stylesheet" href="/{name}">'
    )
    own = '<div id="own"><p class="text card p-4">A</p><button class="primary">B</button></div>'
    site.policy = None
    site.pages.update({name: content, "site.js": "", "plain": host_page(BUBBLE)})
    site.pages.update(styled=host_page(own + BUBBLE, head=head), alone=host_page(own, head=head))

    def looks(page, selector):
        chat.page.goto(f"http://127.0.0.1:{site.port}/{page}")
        if page != "alone":
            chat.expect(".window table").to_be_visible()
        if host == "tailwind" and page != "plain":  # Its script writes the CSS a moment later.
            chat.expect("#own p").to_have_css("padding-top", "16px")
        return chat.page.locator(selector).evaluate_all(LOOKS)

    chat = visit(site, "/plain")
    chat.click("Assistant")
    chat.page.mouse.move(0, 0)
    parts = ".window, .window *:not(#announcer, #announcer *)"
    assert looks("styled", parts) == looks("plain", parts)
    assert looks("styled", "#own *") == looks("alone", "#own *")


def test_htmx_can_swap_the_chat_in_and_out_in_mid_answer(make_agent, site_of, visit):
    go_on = threading.Event()
    site = site_of(make_agent(["One ", go_on, "two."], "Three."))
    links = """<a hx-get="/chat-tab" hx-target="#tab" href="#">Chat</a>
        <a hx-get="/other" hx-target="#tab" href="#">Other</a>"""
    site.policy = None
    site.pages.update(
        {
            "site.js": download("htmx.org", "2.0.11", ["dist/htmx.esm.js"])["dist/htmx.esm.js"],
            "order": host_page(f'{links}<div id="tab"></div>'),
            "chat-tab": "{{ agent_chat() }}",
            "other": "Nothing here.",
        }
    )
    chat = visit(site, "/order")
    tab = chat.page.get_by_role("link", name="Chat")
    tab.click()
    chat.say("Count.")
    chat.shows("Count.", "One", phase="working")
    chat.box.fill("Half a thought")
    with chat.page.expect_event("requestfailed", lambda request: request.url.endswith("/turns")):
        chat.page.get_by_role("link", name="Other").click()
    tab.click()
    chat.shows("Count.", "One", phase="working")
    go_on.set()
    chat.shows("Count.", "One two.")
    chat.expect(chat.box).to_have_value("Half a thought")

    # An element that is only moved, as `hx-preserve` does, keeps all that it has drawn.
    answer = chat.page.locator(".text").element_handle()
    chat.page.locator("agent-chat").evaluate("(chat) => document.body.append(chat)")
    chat.say("Again.")
    chat.shows("Count.", "One two.", "Again.", "Three.")
    assert answer.evaluate("(text) => text.isConnected")


def test_it_speaks_the_pages_language_refusals_too(make_agent, embedded, axe):
    words = {"de": {"write": "Ihre Frage", "tool.find_order": "Bestellung suchen"}}
    agent = make_agent(call("find_order", number=1042), "Hier.", tools=[find_order])
    chat = embedded(agent, lang="de-AT", page=Page(words=words))
    chat.expect(".title, .greeting").to_have_text(["Assistent", "Wie kann ich helfen?"])
    chat.page.locator("#picker").set_input_files(
        {"name": "a.zip", "mimeType": "", "buffer": b"PK\0\0"}
    )
    chat.expect("#composer-problem").to_contain_text("a.zip wurde nicht angehängt. Der Assistent")
    chat.page.get_by_placeholder("Ihre Frage").fill("Wo ist sie?")
    chat.click("Senden")
    chat.expect(".tool").to_have_text("Bestellung suchenErledigt")
    chat.page.evaluate(axe)
    assert chat.page.evaluate(RUN_AXE) == []

    chat.page.context.clear_cookies()
    chat.expect(".barrier").to_contain_text("Sie sind nicht angemeldet")
    assert chat.page.evaluate(RUN_AXE) == []


def test_right_to_left_mirrors_the_bubble_which_fills_a_phone(make_agent, embedded, axe):
    screen = {"viewport": PHONE, "has_touch": True}
    chat = embedded(make_agent("نعم."), BUBBLE, lang="ar", screen=screen)
    assert chat.button("Assistant").bounding_box()["x"] == 20
    chat.button("Assistant").tap()
    chat.say("مرحبا")
    chat.shows("مرحبا", "نعم.")
    assert chat.page.locator(".window").bounding_box() == {"x": 0, "y": 0, **PHONE}
    for on_the_left in ".bubble", "#send":
        assert chat.page.locator(on_the_left).bounding_box()["x"] < 40
    chat.page.evaluate(axe)
    assert chat.page.evaluate(RUN_AXE) == []
    chat.button("Close the chat").tap()
    chat.expect(chat.button("Assistant")).to_be_visible()


def test_a_limit_or_a_block_with_no_message_is_told_in_the_pages_language(
    make_agent, stack, store, embedded
):
    def polite(text):
        if "Zut" in text:
            raise Block("Rude.")

    allowance = {"turns": 9}
    limit = Limit(turns=lambda tenant_id: allowance["turns"], per="month")
    runtime = stack.enter_context(Runtime(store, limits=[limit]))
    agent = make_agent(["Un ", threading.Event()], input_guardrails=[polite])
    chat = embedded(agent.with_runtime(runtime), lang="fr")

    def say(text):
        chat.box.fill(text)
        chat.click("Envoyer")
        chat.shows("Bonjour", "Un", phase="working")

    say("Bonjour")
    say("Zut")
    chat.expect(".notice").to_contain_text("Les règles de cet assistant")
    chat.expect(chat.box).to_have_value("Zut")
    allowance["turns"] = 1
    say("Deux")
    chat.expect(".notice").to_contain_text("Une limite")

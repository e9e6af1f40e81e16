"""The list of conversations, drafts, edit and regenerate, and attachments."""

import threading

import pytest

from agents_sync import Answer, RunSuspendedError
from agents_sync.testing import call
from agents_sync.web import Page

from .shop import PICTURE, echo, one_framework, refund_tool

pytestmark = pytest.mark.browser

SEND_FILE = """([type, name, text]) => {
    const data = new DataTransfer();
    data.items.add(new File([text], name));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
    document.querySelector("agent-chat").shadowRoot.querySelector("#message").dispatchEvent(event);
}"""


def click_in_list(chat, action, title):
    chat.page.get_by_role("link", name=title).hover()
    chat.click(f"{action} {title}")


def test_an_old_chat_is_in_the_list_and_can_be_renamed_and_deleted(make_agent, chat_with, visit):
    chat = chat_with(make_agent(echo))
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    chat.new_chat()
    chat.shows()
    chat.say("Toaster")
    chat.expect("#threads a").to_have_text(["Toaster", "Kettle"])
    chat.page.get_by_role("link", name="Kettle").click()
    chat.shows("Kettle", "Re: Kettle")

    click_in_list(chat, "Rename", "Kettle")
    chat.page.get_by_label("Title").fill("Leak")
    chat.page.route("**/rename", lambda route: route.abort(), times=1)
    chat.click("Save")
    chat.expect("dialog .problem").to_have_text("The server cannot be reached.")
    chat.click("Save")
    chat.expect("#threads [aria-current]").to_have_text("Leak")
    chat.expect(chat.page).to_have_title("Leak – Assistant")

    bob = visit(chat.site, f"ui#{chat.thread_id}", name="bob")
    bob.expect(".barrier p").to_have_text("This conversation is not available to you.")
    bob.expect(bob.box).to_have_count(0)
    bob.expect("#threads").to_have_text("Your conversations will appear here.")
    bob.page.locator(".barrier button").click()
    bob.shows()

    click_in_list(chat, "Delete", "Leak")
    chat.click("Delete")
    chat.expect("#threads a").to_have_text(["Toaster"])
    chat.shows()
    assert [each.title for each in chat.site.agent.runtime.threads(tenant_id="ann")] == ["Toaster"]


@one_framework
def test_an_answer_goes_on_while_another_chat_is_open(make_agent, chat_with):
    go_on = threading.Event()
    chat = chat_with(make_agent(["Slow ", go_on, "answer."], "Quick."), grace=0, heartbeat=0.01)
    chat.say("Kettle")
    chat.shows("Kettle", "Slow", phase="working")
    chat.new_chat()
    chat.say("Toaster")
    chat.shows("Toaster", "Quick.")
    go_on.set()
    chat.expect("#threads a").to_have_text(["Kettle", "Toaster"])  # It has ended, and moved up.
    chat.page.get_by_role("link", name="Kettle").click()
    chat.shows("Kettle", "Slow answer.")


@one_framework
def test_a_long_list_comes_in_pages(make_agent, chat_with):
    agent = make_agent(echo)
    for number in range(35):
        agent.invoke(f"Chat {number}", thread_id=f"é {number}%", tenant_id="ann")
    chat = chat_with(agent)
    chat.expect("#threads a").to_have_count(30)
    chat.click("Show more")
    chat.expect("#threads a").to_have_count(35)
    chat.page.get_by_role("link", name="Chat 0").click()
    chat.shows("Chat 0", "Re: Chat 0")


@one_framework
def test_each_conversation_keeps_its_own_draft(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    chat.box.fill("About the lid")
    chat.new_chat()
    chat.expect(chat.box).to_have_value("")
    chat.box.fill("Something new")
    chat.page.reload()
    chat.expect(chat.box).to_have_value("Something new")
    chat.page.go_back()
    chat.expect(chat.box).to_have_value("About the lid")


@one_framework
def test_regenerate_and_edit_replace_what_followed(make_agent, chat_with):
    chat = chat_with(make_agent("One.", "Two.", "Two again.", echo))
    chat.attach(PICTURE)
    chat.say("First")
    chat.say("Second")
    chat.shows("First", "One.", "Second", "Two.")
    chat.click("Regenerate")
    chat.shows("First", "One.", "Second", "Two again.")

    chat.button("Edit message").first.click()
    chat.page.get_by_label("Edited message").fill("Better")
    chat.page.keyboard.press("Enter")
    chat.shows("Better", "Re: Better crack.png")
    chat.page.reload()
    chat.shows("Better", "Re: Better crack.png")


def test_files_come_by_button_paste_and_drop(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    with chat.page.expect_file_chooser() as chooser:
        chat.click("Attach files")
    chooser.value.set_files(PICTURE)
    for way, name in [("paste", "pasted.txt"), ("drop", "Dropped.CSV"), ("drop", "wrong.txt")]:
        chat.page.evaluate(SEND_FILE, [way, name, f"Some text in {name}"])
    chat.expect(chat.button("Send")).to_be_enabled()  # All are read, and the list stays as it is.
    chat.click("Remove wrong.txt")
    chat.say("See these.")
    chat.shows("See these.", "Re: See these. crack.png pasted.txt Dropped.CSV")
    chat.expect("#attachments li").to_have_count(0)

    chat.page.reload()
    chat.expect(".message img").to_have_js_property("naturalWidth", 120)
    with chat.page.expect_download() as download:
        chat.page.get_by_role("link", name="pasted.txt").click()
    assert download.value.path().read_text() == "Some text in pasted.txt"


@one_framework
def test_a_file_that_cannot_be_sent_is_named_when_it_is_picked(make_agent, chat_with):
    chat = chat_with(make_agent(echo), max_upload=2048)
    chat.wait_for("idle")
    for text, words in [("x" * 3000, "2 kB of files"), ("", "It is empty")]:
        chat.page.evaluate(SEND_FILE, ["drop", "notes.txt", text])
        chat.expect("#composer-problem").to_contain_text(words)

    chat.page.evaluate(SEND_FILE, ["drop", "notes.txt", "Notes"])
    chat.page.evaluate(SEND_FILE, ["drop", "backup.zip", "PK\0\0"])
    chat.expect("#composer-problem").to_contain_text("backup.zip was not attached. It is not")
    chat.expect("#attachments b").to_have_text(["notes.txt"])
    chat.click("Send")
    chat.shows("notes.txt", "Re: notes.txt notes.txt")


def test_the_page_alone_offers_only_what_its_routes_have(make_agent, site_of, visit):
    page = Page(
        title="Shop", greeting="Ask us.", suggestions=["Hours?"], accent="#fc0", links={"Home": "/"}
    )
    chat = visit(site_of(make_agent(echo), page=page, manage_threads=False, uploads=False), "ui/")
    chat.expect(".title, .greeting").to_have_text(["Shop", "Ask us."])
    chat.expect(".header .avatar").to_have_css("background-color", "rgb(255, 204, 0)")
    chat.click("Hours?")
    chat.shows("Hours?", "Re: Hours?")
    controls = chat.page.locator(":is(a, button):visible")
    names = controls.evaluate_all("all => all.map((each) => each.ariaLabel ?? each.textContent)")
    assert names == ["Home", "New chat", "Copy message", "Copy answer", "Send"]


@one_framework
def test_coming_back_to_an_answer_takes_no_other_answers_place(make_agent, chat_with):
    go_on = threading.Event()
    agent = make_agent(["Slow ", go_on, "answer."], ["Busy", threading.Event()])
    chat = chat_with(agent, grace=0, heartbeat=0.01)
    chat.say("Kettle")
    chat.shows("Kettle", "Slow", phase="working")
    chat.new_chat()
    chat.shows()
    chat.say("Toaster")
    streams = []
    chat.page.on("request", lambda request: streams.append(request.url.endswith("/events")))
    for _ in range(3):
        chat.shows("Toaster", "Busy", phase="working")
        chat.new_chat()
        chat.shows()
        chat.page.get_by_role("link", name="Toaster").click()
    go_on.set()
    chat.expect("#threads a").to_have_text(["Kettle", "Toaster"])  # It has ended, and moved up.
    chat.page.get_by_role("link", name="Kettle").click()
    chat.shows("Kettle", "Slow answer.")
    assert not any(streams)


@one_framework
def test_an_address_of_dots_sends_nothing_outside_the_routes(make_agent, site_of, visit):
    chat = visit(site_of(make_agent(echo)), "ui#%2E.")
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")


@one_framework
def test_a_click_in_the_list_survives_a_change_to_another_row(make_agent, chat_with):
    agent = make_agent(echo)
    for title in "Toaster", "Kettle":
        agent.invoke(title, thread_id=title, tenant_id="ann")
    chat = chat_with(agent)
    chat.page.get_by_role("link", name="Kettle").hover()
    chat.page.mouse.down()
    agent.runtime.update_thread("Toaster", title="Grill", tenant_id="ann")
    chat.page.evaluate("dispatchEvent(new Event('online'))")
    chat.expect("#threads a").to_have_text(["Kettle", "Grill"])
    chat.page.mouse.up()
    chat.shows("Kettle", "Re: Kettle")


@one_framework
def test_files_with_the_same_bytes_keep_their_names_through_an_edit(make_agent, chat_with):
    chat = chat_with(make_agent(echo))
    chat.attach(
        *[{"name": name, "mimeType": "text/plain", "buffer": b"39"} for name in ("a.txt", "b.txt")]
    )
    chat.say("Two")
    chat.shows("Two", "Re: Two a.txt b.txt")
    chat.click("Edit message")
    chat.page.get_by_label("Edited message").fill("Both")
    chat.click("Send again")
    chat.shows("Both", "Re: Both a.txt b.txt")
    with chat.page.expect_download() as download:
        chat.page.get_by_role("link", name="b.txt").click()
    assert download.value.suggested_filename == "b.txt"


@one_framework
def test_search_finds_words_in_messages(make_agent, chat_with):
    agent = make_agent("Descale it with vinegar.", "Unplug it first.")
    for title in "Kettle", "Toaster":
        agent.invoke(title, thread_id=title, tenant_id="ann")
    chat = chat_with(agent)
    search = chat.page.get_by_label("Search")
    search.fill("VINEGAR")
    chat.expect("#threads a").to_have_text(["Kettle"])
    search.fill("blender")
    chat.expect("#threads").to_have_text("No conversation has those words.")
    search.press("Escape")
    chat.expect("#threads a").to_have_text(["Toaster", "Kettle"])


@one_framework
def test_the_list_follows_a_wait_in_another_conversation(make_agent, chat_with):
    agent = make_agent(call("refund", order=1, euros=39), "Paid.", tools=[refund_tool([])])
    with pytest.raises(RunSuspendedError):
        agent.invoke("Refund", thread_id="t", tenant_id="ann")
    [item] = agent.runtime.status("t", tenant_id="ann").pending
    chat = chat_with(agent)
    chat.expect("#threads small").to_have_text("Waiting")
    click_in_list(chat, "Delete", "Refund")
    chat.expect("dialog").to_contain_text("It will be withdrawn")
    chat.click("Cancel")
    agent.resume("t", [Answer.approve(item.id, by="eva")], tenant_id="ann")
    chat.expect("#threads a").to_have_text("Refund")

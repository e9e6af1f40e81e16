"""An edit or a regeneration that does not take the old turns' place."""

import threading

import pytest

from agents_sync import Block, ProviderError

from .shop import one_framework, png

pytestmark = [pytest.mark.browser, one_framework]

PICTURE = {"name": "crack.png", "mimeType": "image/png", "buffer": png()}
OLD = ("Kettle", "Re: Kettle crack.png", "Lid", "Re: Lid")


def echo(request):
    message = request.messages[-1]
    return " ".join([f"Re: {message.text}", *(file.name for file in message.files)])


def polite(text):
    if "Darn" in text:
        raise Block("No.")


def talk(chat):
    chat.wait_for("idle")
    chat.page.locator("#picker").set_input_files(PICTURE)
    chat.expect("#attachments img").to_have_count(1)
    chat.say("Kettle")
    chat.shows(*OLD[:2])
    chat.say("Lid")
    chat.shows(*OLD)
    return chat


def edit_first(chat, text):
    chat.button("Edit message").first.click()
    chat.page.get_by_label("Edited message").fill(text)
    chat.page.keyboard.press("Enter")


@pytest.mark.parametrize("guardrails", ["input_guardrails", "output_guardrails"])
def test_a_blocked_edit_leaves_the_old_turns_and_comes_back(make_agent, chat_with, guardrails):
    chat = talk(chat_with(make_agent(echo, **{guardrails: [polite]})))
    edit_first(chat, "Darn")
    chat.expect(".notice").to_have_text(
        "That was blocked by this assistant's rules. Try other words."
    )
    chat.shows(*OLD)
    chat.expect(chat.box).to_have_value("Darn")
    chat.say("Drat")
    chat.shows(*OLD, "Drat", "Re: Drat crack.png")


def test_a_refused_edit_leaves_the_old_turns_and_comes_back(make_agent, chat_with):
    chat = talk(chat_with(make_agent(echo), max_body=4096))
    edit_first(chat, text := "x" * 5000)
    chat.expect(".notice").to_contain_text("too large")
    chat.shows(*OLD)
    chat.expect(chat.box).to_have_value(text)


def test_a_blocked_regeneration_leaves_the_old_answer(make_agent, chat_with):
    chat = chat_with(make_agent("One.", "Darn", output_guardrails=[polite]))
    chat.say("Kettle")
    chat.shows("Kettle", "One.")
    chat.click("Regenerate")
    chat.expect(".notice").to_contain_text("blocked")
    chat.shows("Kettle", "One.")
    chat.expect(chat.box).to_have_value("")


@pytest.mark.parametrize("notice", ["Something went wrong on the server.", "Stopped."])
def test_a_regeneration_that_never_began_offers_no_recovery(make_agent, chat_with, notice):
    def moderated(text, ctx):
        if is_down.is_set():
            ctx.sleep(3600 if notice == "Stopped." else 0)
            raise OSError("The moderation service is down.")

    is_down = threading.Event()
    chat = chat_with(make_agent("One.", "Two.", input_guardrails=[moderated]))
    chat.say("Kettle")
    chat.shows("Kettle", "One.")
    is_down.set()
    chat.click("Regenerate")
    if notice == "Stopped.":
        chat.click("Stop")
    chat.expect(".notice").to_have_text(notice)
    chat.shows("Kettle", "One.")
    is_down.clear()
    chat.click("Regenerate")
    chat.shows("Kettle", "Two.")


def test_a_regeneration_that_fails_later_can_be_tried_again(make_agent, chat_with):
    chat = chat_with(make_agent("One.", ProviderError("Down."), "Two."))
    chat.say("Kettle")
    chat.shows("Kettle", "One.")
    chat.click("Regenerate")
    chat.click("Try again")
    chat.shows("Kettle", "Two.")

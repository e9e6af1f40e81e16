"""An edit or a regeneration that does not take the old turns' place."""

import threading

import pytest

from agents_sync import Block, ProviderError

from .shop import PICTURE, echo, one_framework

pytestmark = [pytest.mark.browser, one_framework]

OLD = ("Kettle", "Re: Kettle crack.png", "Lid", "Re: Lid")


def polite(text):
    if "Darn" in text:
        raise Block("No.")


def talk(chat):
    chat.wait_for("idle")
    chat.attach(PICTURE)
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


@pytest.mark.parametrize("notice", ["The model could not answer.", "Stopped."])
def test_a_regeneration_that_does_not_complete_leaves_the_old_answer(make_agent, chat_with, notice):
    second = ["Tw", threading.Event() if notice == "Stopped." else ProviderError("Down.")]
    chat = chat_with(make_agent("One.", second, "Three."))
    chat.say("Kettle")
    chat.shows("Kettle", "One.")
    chat.click("Regenerate")
    if notice == "Stopped.":
        chat.shows("Kettle", "Tw", phase="working")
        chat.click("Stop")
    chat.expect(".notice p").to_have_text(notice)
    chat.shows("Kettle", "One.")
    chat.click("Try again")
    chat.shows("Kettle", "Three.")


def test_a_device_that_has_not_seen_the_newest_turn_cannot_remove_it(make_agent, chat_with):
    chat = talk(chat_with(make_agent(echo)))
    chat.page.route("**/status?version=*", lambda route: route.fulfill(status=204))
    chat.site.agent.invoke("Plug", thread_id=chat.thread_id, tenant_id="ann")
    chat.click("Regenerate")
    chat.expect(".notice").to_contain_text("The conversation had moved on")
    chat.shows(*OLD, "Plug", "Re: Plug")


def test_an_earlier_turn_keeps_how_it_ended(make_agent, chat_with):
    chat = chat_with(make_agent(["Half", ProviderError("Down.", kind="timeout")], "Whole."))
    chat.say("Kettle")
    chat.expect(".notice p").to_have_text("The model took too long to answer.")
    chat.say("Lid")
    for _ in range(2):
        chat.shows("Kettle", "Half", "Lid", "Whole.")
        chat.expect(".ending").to_have_text("The model took too long to answer.")
        chat.page.reload()

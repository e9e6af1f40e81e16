"""Signing in and out: nobody sees another's conversation or draft."""

from urllib.parse import parse_qs, urlsplit

import pytest

from agents_sync.web import Page, Refuse

from .shop import echo, host_page, one_framework

pytestmark = [pytest.mark.browser, one_framework]


def started(chat):
    chat.say("Kettle")
    chat.shows("Kettle", "Re: Kettle")
    chat.expect("#threads a").to_have_text(["Kettle"])
    chat.box.fill("My address is")
    return chat


def has_nothing_of_ann(chat):
    shown = chat.page.locator(".window").inner_html() + chat.page.title()
    return "Kettle" not in shown and "My address" not in shown


def test_back_after_signing_out_shows_no_draft_and_the_next_user_erases_it(make_agent, chat_with):
    chat = started(chat_with(make_agent(echo)))
    chat.site.pages.update({"bye": host_page("Signed out."), "site.js": ""})
    chat.page.goto(f"http://127.0.0.1:{chat.site.port}/bye")
    chat.page.context.clear_cookies()
    chat.page.go_back()
    chat.expect(".barrier").to_contain_text("You are not signed in")
    assert has_nothing_of_ann(chat)

    chat.sign_in("bob")
    chat.page.reload()
    chat.page.locator(".barrier button").click()
    chat.expect(chat.box).to_have_value("")
    assert "My address" not in chat.page.evaluate("JSON.stringify(sessionStorage)")


def test_a_page_that_the_browser_freezes_for_back_holds_nothing(make_agent, chat_with):
    chat = started(chat_with(make_agent(echo)))
    chat.page.evaluate("dispatchEvent(new PageTransitionEvent('pagehide', { persisted: true }))")
    assert has_nothing_of_ann(chat)
    chat.page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
    chat.shows("Kettle", "Re: Kettle")
    chat.expect(chat.box).to_have_value("My address is")


@pytest.mark.parametrize("next_visitor", [None, "bob"])
def test_an_open_tab_drops_all_that_it_had(make_agent, chat_with, next_visitor):
    chat = started(chat_with(make_agent(echo)))
    chat.page.context.clear_cookies()
    if next_visitor:
        chat.sign_in(next_visitor)
    chat.wait_for("denied")
    chat.expect("#threads a").to_have_count(0)
    chat.expect(chat.box).to_have_count(0)
    assert has_nothing_of_ann(chat)


def test_signing_in_again_returns_to_the_conversation_and_the_message(make_agent, chat_with):
    chat = started(chat_with(make_agent(echo), page=Page(sign_in_url="/login?next=/chat/ui&a=1")))
    url = chat.page.url
    chat.page.route("**/status?version=*", lambda route: route.fulfill(status=204))
    chat.page.context.clear_cookies()
    chat.click("Send")
    link = chat.page.get_by_role("link", name="Sign in").get_attribute("href")
    query = parse_qs(urlsplit(link).query)
    assert query == {"next": [f"/chat/ui#{chat.thread_id}"], "a": ["1"]}

    chat.page.goto(link)
    chat.sign_in("ann")
    chat.page.goto(url)
    chat.shows("Kettle", "Re: Kettle")
    chat.expect(chat.box).to_have_value("My address is")


def test_a_refusal_of_the_applications_is_shown_as_written(make_agent, chat_with):
    def authorize(request, thread_id):
        raise Refuse("The chat is for <premium> members.")

    chat = chat_with(make_agent(), authorize=authorize)
    chat.expect(".barrier").to_have_text("The chat is for <premium> members.")
    chat.expect(chat.box).to_have_count(0)

"""Approvals and questions."""

import pytest

from agents_sync import Answer, tool
from agents_sync.testing import call

from .shop import book_pickup, one_framework, refund_tool

pytestmark = pytest.mark.browser


@one_framework
def test_a_double_click_approves_only_what_was_shown(make_agent, chat_with):
    paid = []
    refunds = [call("refund", order=1, euros=euros) for euros in (5, 500)]
    chat = chat_with(make_agent(*refunds, "Done.", tools=[refund_tool(paid)]))
    chat.say("Refund both.")
    chat.expect(chat.button("Approve")).to_be_enabled()
    # The second click comes at the worst moment: just as the next card appears.
    chat.page.evaluate("""() => {
        const pending = document.querySelector("agent-chat").shadowRoot.querySelector("#pending");
        const isNext = () => pending.textContent.includes("500");
        new MutationObserver(() => isNext() && pending.querySelector(".primary").click())
            .observe(pending, { childList: true, subtree: true });
    }""")
    chat.click("Approve")
    chat.expect(".card dd").to_have_text(["1", "500"])
    chat.expect(chat.button("Approve")).to_be_enabled()
    chat.button("Approve").dispatch_event("click", {"detail": 2})  # or it comes very late
    chat.click("Reject")
    chat.shows("Refund both.", "Done.")
    assert paid == [5]
    chat.expect(".tool .state").to_have_text(["Done", "Declined"])


def test_a_customer_waits_for_staff_and_the_page_goes_on_by_itself(make_agent, chat_with):
    paid = []
    agent = make_agent(call("refund", order=1, euros=39), "Paid.", tools=[refund_tool(paid)])
    chat = chat_with(agent, may_answer=lambda request, pending: False)
    chat.say("Refund it.")
    chat.expect(".card").to_contain_text("Someone else has to answer this.")
    chat.expect(".card button").to_have_count(0)
    chat.expect(".tool .state").to_have_text("Waiting")

    [item] = agent.runtime.status(chat.thread_id, tenant_id="ann").pending
    agent.resume(chat.thread_id, [Answer.approve(item.id, by="staff")], tenant_id="ann")
    chat.shows("Refund it.", "Paid.")
    assert paid == [39]


@one_framework
def test_a_question_keeps_its_reply_while_another_item_is_answered(make_agent, chat_with):
    paid = []
    calls = [call("book_pickup"), call("refund", order=1, euros=39)]
    agent = make_agent(calls, "All set.", tools=[book_pickup, refund_tool(paid)])
    chat = chat_with(agent)
    chat.say("Take it back.")
    chat.expect(".card .heading").to_have_text(
        ["Which day suits you?", "Refund needs your approval"]
    )
    chat.page.get_by_label("Your reply").fill("Friday")
    chat.click("Approve")
    chat.expect(".card .heading").to_have_text(["Which day suits you?"])
    chat.click("Reply")
    chat.shows("Take it back.", "All set.")
    history = agent.runtime.history(chat.thread_id, tenant_id="ann")
    results = [result.content for message in history for result in message.tool_results]
    assert results == ["Booked for Friday.", "Paid 39."]


@one_framework
def test_arguments_are_shown_and_edited_with_every_digit(make_agent, chat_with):
    paid, long = [], 2**53 + 1
    agent = make_agent(call("refund", order=1, euros=long), "Paid.", tools=[refund_tool(paid)])
    chat = chat_with(agent, allow_edits=True)
    chat.page.set_viewport_size({"width": 800, "height": 400})
    chat.say("Refund it.")
    chat.expect(".card dd").to_have_text(["1", str(long)])
    chat.click("Edit")
    chat.expect(chat.button("Approve with changes")).to_be_in_viewport()
    chat.page.get_by_label("Euros").fill("twenty")
    chat.click("Approve with changes")
    chat.expect(".card textarea:invalid").to_have_count(1)
    chat.page.get_by_label("Euros").fill(str(long + 2))
    chat.click("Approve with changes")
    chat.shows("Refund it.", "Paid.")
    assert paid == [long + 2]


@one_framework
@pytest.mark.parametrize("skips", [True, False])
def test_a_visitor_can_say_something_else_instead(make_agent, chat_with, skips):
    paid = []
    agent = make_agent(call("refund", order=1, euros=39), "Kept.", tools=[refund_tool(paid)])
    chat = chat_with(agent)
    chat.say("Refund it.")
    chat.wait_for("waiting")
    chat.box.fill("No, I will keep it.")
    chat.expect("#composer-hint").to_have_text("Sending a message declines the request above.")
    if skips:
        chat.click("Skip this step")
        chat.expect(".notice").to_contain_text("Stopped.")
    chat.click("Send")
    chat.shows("Refund it.", "No, I will keep it.", "Kept.")
    chat.expect(".tool .state").to_have_text("Not finished" if skips else "Declined")
    assert paid == []


@one_framework
def test_an_edit_leaves_the_other_arguments_exactly_as_they_were(make_agent, chat_with):
    sent = []

    @tool(needs_approval=True)
    def mail(to: str, letter: str) -> str:
        """Send a letter."""
        sent.append((to, letter))
        return "Sent."

    agent = make_agent(call("mail", to="Ann", letter="Hi,\r\nBye"), "Done.", tools=[mail])
    chat = chat_with(agent, allow_edits=True)
    chat.say("Write.")
    chat.click("Edit")
    chat.page.locator(".card textarea").first.fill("Bob")
    chat.click("Approve with changes")
    chat.shows("Write.", "Done.")
    assert sent == [("Bob", "Hi,\r\nBye")]


@one_framework
def test_an_edit_says_that_an_approved_action_is_not_undone(make_agent, chat_with):
    paid = []
    agent = make_agent(
        call("refund", order=1, euros=39), "Paid.", "Sent.", tools=[refund_tool(paid)]
    )
    chat = chat_with(agent)
    chat.say("Refund it.")
    chat.click("Approve")
    chat.shows("Refund it.", "Paid.")
    chat.click("Regenerate")
    chat.shows("Refund it.", "Sent.")
    chat.expect(".tool .state").to_have_text("Done")
    assert paid == [39]
    chat.click("Edit message")
    chat.expect(".editor").to_contain_text("What you approved is not undone.")

"""The admin in Chromium. tests/test_support_desk.py also approves there, as a customer watches."""

import pytest

from support.browser import Visitor, chromium
from support.web import Server

SET_UP = """
    from shop.agents import support
    from shop.models import User

    User.objects.create_superuser("eva", password="demo")
    support.invoke("Hello", thread_id="t", user_id=User.objects.create_user("ann"))
"""
ASK = """
    from shop.agents import runtime, support

    support.submit("close 1", thread_id="t")
    runtime.sweep()
"""


@pytest.mark.browser
@pytest.mark.parametrize("kind", ["sqlite"])
def test_staff_follow_a_conversation_reply_and_reject(make_project):
    project = make_project()
    project.python(SET_UP)
    runserver = ["manage.py", "runserver", "--noreload", "{port}"]
    with (
        Server(runserver, project.folder, project.env) as server,
        chromium() as browser,
        Visitor(browser, color_scheme="dark") as staff,
    ):
        tab = staff.open(f"{server.wait_until_up().url}admin/agents_sync/conversation/")
        tab.page.get_by_label("Username").fill("eva")
        tab.page.get_by_label("Password").fill("demo")
        tab.click("Log in")
        tab.page.get_by_role("link", name="Hello").click()
        (reply := tab.page.get_by_label("Write to the user")).fill("One moment.")

        project.python(ASK)
        tab.expect(tab.button("Approve")).to_be_in_viewport()
        tab.expect(reply).to_have_value("One moment.")
        reply.press("Control+Enter")
        tab.expect(".agents-message.staff").to_contain_text("One moment.")

        tab.page.get_by_label("Reason for rejecting").fill("Not yet.")
        tab.page.keyboard.press("Enter")
        tab.expect(".messagelist").to_have_text("You rejected close.")
        tab.expect(".agents-call").to_contain_text("Not yet.")
        tab.click("Take over")
        tab.expect("#agents-facts").to_contain_text("Taken over eva")
        tab.picture("admin-dark")
        assert "Traceback" not in server.log

"""examples/support_desk: its own tests, and the whole of it in Chromium."""

import os
import signal
import subprocess
import sys

import pytest
import requests

from support import ROOT
from support.browser import Visitor, chromium
from support.files import PNG
from support.provider_server import Call, Hold
from support.waiting import PATIENCE, wait_until
from support.web import Server

MANAGE = ROOT / "examples" / "support_desk" / "manage.py"


def settings(folder, broker=""):
    """The developer's own variables do not count."""
    return {"DATA": str(folder), "BROKER": broker, "PREMIUM_MODEL": ""}


@pytest.mark.parametrize("command", ["test desk", "makemigrations --check"])
def test_manage_py_succeeds(command, tmp_path):
    env = os.environ | settings(tmp_path)
    done = subprocess.run([sys.executable, MANAGE, *command.split()], env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    assert b"Ran 0 tests" not in done.stderr
    assert b"WARNINGS" not in done.stderr  # from Django's system checks


@pytest.mark.servers
def test_a_turn_that_ctrl_c_cut_short_goes_on_at_the_next_start(provider_server, tmp_path):
    env = provider_server.environ | settings(tmp_path) | {"MODEL": "openai:test-model"}
    provider_server.reply("One ", Hold())
    provider_server.reply("One moment.")
    with requests.Session() as customer:
        with Server([MANAGE, "demo", "{port}"], tmp_path, env) as server:
            customer.get(server.wait_until_up().url)
            form = {"username": "customer", "password": "demo"}
            token = {"csrfmiddlewaretoken": customer.cookies["csrftoken"]}
            customer.post(f"{server.url}login/", form | token)
            customer.headers["X-CSRFToken"] = customer.cookies["csrftoken"]
            with customer.post(f"{server.url}chat/t1/turns", json={"input": "Hi."}, stream=True):
                wait_until(lambda: provider_server.requests)
                server.process.send_signal(signal.SIGINT)
                assert server.process.wait(PATIENCE) == 0
        with Server([MANAGE, "demo", "{port}"], tmp_path, env) as server:
            status = f"{server.wait_until_up().url}chat/t1/status"
            wait_until(lambda: customer.get(status).json()["output"] == "One moment.")


def log_in(visitor, url, username):
    tab = visitor.open(url)
    tab.page.get_by_label("Username").fill(username)
    tab.page.get_by_label("Password").fill("demo")
    tab.click("Log in")
    return tab


@pytest.mark.browser
@pytest.mark.parametrize("queue", ["threads", pytest.param("celery", marks=pytest.mark.workers)])
def test_the_page_goes_on_once_staff_approve(queue, request, provider_server, tmp_path):
    broker = request.getfixturevalue("redis_server").url if queue == "celery" else ""
    env = settings(tmp_path, broker) | {"MODEL": "openai:test-model"}
    hold = Hold()
    provider_server.reply(Call("my_orders", {}))
    provider_server.reply(Call("refund", {"number": 1001, "reason": "It leaks."}))
    provider_server.reply("Your money ", hold, "is on its way.")
    with (
        Server([MANAGE, "demo", "{port}"], tmp_path, provider_server.environ | env) as server,
        chromium() as browser,
        Visitor(browser) as customer,
        Visitor(browser) as staff,
    ):
        chat = log_in(customer, server.wait_until_up().url, "customer")
        chat.page.get_by_role("link", name="Blue kettle").click()
        chat.wait_for("idle")
        screenshot = {"name": "leak.png", "mimeType": "image/png", "buffer": PNG.data}
        chat.attach(screenshot)
        chat.say("My kettle leaks.")
        chat.wait_for("waiting")
        chat.expect(chat.button("Approve")).to_have_count(0)
        chat.expect(".order-card").to_have_text("Blue kettleOrder 1001 · €39.00delivered")
        assert "about order 1001" in str(provider_server.requests[0])
        chat.picture("desk-waiting")

        admin = log_in(staff, f"{server.url}admin/agents_sync/approval/", "staff")
        admin.page.get_by_role("link", name="My kettle leaks.").click()
        admin.expect("img[alt='leak.png']").not_to_have_js_property("naturalWidth", 0)
        admin.picture("desk-review")
        admin.click("Approve")
        admin.expect(".messagelist").to_contain_text("it ran: Refunded 39.00 euros")

        chat.shows("My kettle leaks.", "Your money", phase="working")
        hold.event.set()
        chat.shows("My kettle leaks.", "Your money is on its way.")
        chat.expect("#details .status").to_have_text("Refunded")
        chat.picture("desk-done")
        chat.page.goto(f"{server.url}orders/1002/")
        chat.shows()  # Each order has conversations of its own.
        assert chat.page.request.get(f"{server.url}orders/2001/chat/").status == 403
        admin.expect(".agents-message.agent").to_contain_text("Your money is on its way.")
        admin.picture("desk-decided")
        assert ("Task agents_sync.work" in server.log) == (queue == "celery")
        assert "Traceback" not in server.log


@pytest.mark.browser
def test_the_next_customer_in_a_tab_does_not_find_the_last_ones_draft(tmp_path):
    with (
        Server([MANAGE, "demo", "{port}"], tmp_path, settings(tmp_path)) as server,
        chromium() as browser,
        Visitor(browser) as visitor,
    ):
        chat = log_in(visitor, server.wait_until_up().url, "customer")
        chat.page.get_by_role("link", name="Chat with support").click()
        chat.wait_for("idle")
        chat.box.fill("My address is")
        chat.page.get_by_role("link", name="My orders").click()
        chat.click("Log out customer")
        chat.page.get_by_label("Username").fill("premium")
        chat.page.get_by_label("Password").fill("demo")
        chat.click("Log in")
        chat.page.get_by_role("link", name="Chat with support").click()
        chat.wait_for("idle")
        chat.expect(chat.box).to_have_value("")

import re

import pytest
import requests

from support import ROOT
from support.web import Server

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]

MANAGE = ROOT / "examples" / "support_desk" / "manage.py"


def log_in(browser, url, username):
    browser.get(f"{url}login/")
    form = {"username": username, "password": "demo"}
    browser.post(f"{url}login/", form | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]})
    browser.headers["X-CSRFToken"] = browser.cookies["csrftoken"]


def test_each_suggestion_calls_its_tool_and_staff_approve_the_refund(large_model, tmp_path):
    settings = {"DATA": str(tmp_path), "BROKER": "", "PREMIUM_MODEL": ""}
    with (
        Server([MANAGE, "demo", "{port}"], tmp_path, large_model.environ | settings) as server,
        requests.Session() as customer,
        requests.Session() as staff,
    ):
        url = server.wait_until_up().url
        log_in(customer, url, "customer")
        for query, tool, outcome in [
            ("List my orders.", "my_orders", "completed"),
            ("Track my parcels.", "track_parcels", "completed"),
            ("Refund order 1001. It leaks.", "refund", "suspended"),
        ]:
            stream = customer.post(f"{url}chat/{tool}/turns", json={"input": query}).text
            assert f'"tool_name":"{tool}"' in stream
            assert f'"type":"agent.{outcome}"' in stream

        log_in(staff, url, "staff")
        queue = staff.get(f"{url}admin/agents_sync/approval/").text
        action, id = re.search(r'(?s)action="/([^"]+/act/)".*?"id" value="([^"]+)"', queue).groups()
        staff.post(url + action, {"action": "approve", "id": id})
        assert '"type":"agent.completed"' in customer.get(f"{url}chat/refund/events").text
        assert "Refunded" in customer.get(url).text

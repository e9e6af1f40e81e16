import pytest
from shop.agents import support

from agents_sync.django.models import Conversation


@pytest.mark.parametrize("again", range(2))
def test_a_tool_sees_the_tests_rows_and_nothing_is_left(client, django_user_model, again):
    assert Conversation.objects.count() == 0
    client.force_login(ann := django_user_model.objects.create_user("ann"))
    url = f"/tickets/{ann.tickets.create().pk}/chat/t1/turns"
    assert b"Result: 2" in client.post(url, {"input": "count"}, "application/json").getvalue()
    assert Conversation.objects.get().user == ann


def test_an_unmarked_test_cannot_reach_the_store():
    with pytest.raises(RuntimeError, match="Database access not allowed"):
        support.invoke("Hi", thread_id="t1")

import pytest

from agents_sync import Agent, Fallback, Parallel, UsageError
from agents_sync.testing import ScriptedModel, block_real_models


def test_no_client_connects_in_any_thread_of_a_run(provider_server, protocol):
    real = Agent("real", model=provider_server.client(protocol))
    spare = Agent("spare", model=provider_server.client(), middleware=[Fallback(scripted())])
    with block_real_models():
        with block_real_models():
            assert Agent("fake", model=scripted()).invoke("Hi") == "Scripted."
        for runnable in (real, spare, Parallel(real, Agent("fake", model=scripted()))):
            with pytest.raises(UsageError, match="block_real_models"):
                runnable.session("Hi").start().result()
    assert provider_server.requests == []
    provider_server.reply("Real.")
    assert real.invoke("Hi") == "Real."


def scripted():
    return ScriptedModel(lambda request: "Scripted.")

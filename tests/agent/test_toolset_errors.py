"""`on_error` lets a turn go on without a toolset that cannot list its tools."""

import pytest

from agents_sync import Agent, Answer, ConfigurationError, RunSuspendedError, Toolset, tool
from agents_sync.mcp import McpError, McpServer
from agents_sync.testing import ScriptedModel, call

look = tool(lambda: "Seen.", name="look")
pay = tool(lambda: "Paid.", name="pay", needs_approval=True)


class Billing(Toolset):
    """Each listing takes the next of `outcomes`, and raises it if it is an exception."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)

    def tools(self, ctx):
        if isinstance(outcome := self.outcomes.pop(0), Exception):
            raise outcome
        return outcome


def unavailable(error, call):
    return f"{call.name} is down ({type(error).__name__})."


def test_the_model_is_told_and_the_next_call_asks_the_toolset_again():
    model, tools = ScriptedModel(call("look"), "Done."), [look, Billing(OSError(), [pay])]
    agent = Agent("a", model=model, prompt="Be brief.", tools=tools, on_error=unavailable)
    assert agent.invoke("go") == "Done."
    assert [(each.system, [spec.name for spec in each.tools]) for each in model.requests] == [
        ("Be brief.\n\nBilling is down (OSError).", ["look"]),
        ("Be brief.", ["look", "pay"]),
    ]


def test_an_approved_call_is_told_why_its_tool_has_gone(runtime):
    model, billing = ScriptedModel(call("pay"), "Sorry."), Billing([pay], OSError(), [pay])
    agent = Agent("a", model=model, tools=[billing], on_error=unavailable, runtime=runtime)
    with pytest.raises(RunSuspendedError) as raised:
        agent.invoke("go", thread_id="t")
    assert agent.resume("t", [Answer.approve(raised.value.pending[0].id)]) == "Sorry."
    [result] = model.requests[1].messages[-1].tool_results
    assert result.is_error and result.content.endswith("did not run. Billing is down (OSError).")


def reraise(error, call):
    raise error


@pytest.mark.parametrize(
    ("listed", "on_error", "raised"),
    [
        (OSError(), None, OSError),
        (OSError(), reraise, OSError),
        ([look], unavailable, ConfigurationError),
        (None, unavailable, ConfigurationError),
    ],
)
def test_an_unhandled_error_or_a_mistake_in_the_set_up_fails_the_run(listed, on_error, raised):
    agent = Agent("a", model=ScriptedModel(), tools=[look, Billing(listed)], on_error=on_error)
    with pytest.raises(raised):
        agent.invoke("go")


def test_an_mcp_server_that_cannot_start(tmp_path):
    model = ScriptedModel("Hi.")
    with McpServer.stdio([str(tmp_path / "missing")]) as server:
        assert Agent("a", model=model, tools=[server], on_error=unavailable).invoke("go") == "Hi."
    assert model.requests[0].system == f"McpServer is down ({McpError.__name__})."

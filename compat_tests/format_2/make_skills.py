"""The program that wrote skills.db, with the release 2aca63b. Never make that file again.

Each of its turns waits for an approval, in the skill that `select_skill` chose.
"""

from contextlib import suppress
from pathlib import Path

from agents_sync import Agent, RunSuspendedError, Runtime, Skill, tool
from agents_sync.testing import ScriptedModel, call


def runnables(select_skill):
    """By the ids of their threads. The answer is the prompt of the skill that gave it."""

    def reply(request):
        has_paid = any(each.name == "pay" for each in request.messages[-1].tool_results)
        return request.system if has_paid else call("pay")

    pay = tool(lambda: "Paid.", name="pay", needs_approval=True)
    skills = [Skill(name, name, prompt=name, tools=[pay]) for name in ("sales", "refunds")]
    clerk = Agent("clerk", model=ScriptedModel(reply), skills=skills, select_skill=select_skill)
    greeter = Agent("greeter", model=ScriptedModel("Hello."))
    return {"alone": clerk, "member": greeter | clerk}


if __name__ == "__main__":
    with Runtime(f"sqlite:///{Path(__file__).with_name('skills.db')}") as runtime:
        for thread_id, runnable in runnables(lambda input: "refunds").items():
            with suppress(RunSuspendedError):
                runnable.with_runtime(runtime).invoke("Hi", thread_id=thread_id)

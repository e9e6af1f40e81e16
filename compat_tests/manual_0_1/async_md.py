import asyncio

from agents_sync import Agent, Completed, Token
from agents_sync.testing import ScriptedModel

agent = Agent("helper", model=ScriptedModel(lambda request: "It is sunny in Oslo."))


async def main():
    print(await agent.ainvoke("Weather in Oslo?"))

    async for event in agent.session("Weather in Oslo?"):
        match event:
            case Token(text=text):
                print(text, end="")
            case Completed(usage=usage):
                print(usage)


asyncio.run(main())


slow = Agent("slow", model=ScriptedModel(["Let me think", 60.0]))


async def impatient():
    try:
        async with slow.session("Why?") as session, asyncio.timeout(0.1):
            await session
    except TimeoutError:
        assert session.status == "cancelled"


asyncio.run(impatient())


async def many():
    return await asyncio.gather(*(agent.ainvoke(f"Question {n}") for n in range(20)))


assert len(asyncio.run(many())) == 20

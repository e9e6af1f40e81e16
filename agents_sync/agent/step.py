"""The result of a model task, and its stored form."""

from typing import Any

from agents_sync.agent.tools.calls import Offer
from agents_sync.codec import Codec
from agents_sync.frozen import frozen
from agents_sync.model import Message
from agents_sync.model.messages import FileReader, read_message


@frozen()
class Step:
    """A model's reply. It has an `answer`, or a `fault`, or else is tool calls or a pause."""

    message: Message
    finish_reason: str
    #: In a tuple, since `None` may be an answer.
    answer: tuple[Any] | None = None
    #: What the model is told, so that it answers again.
    fault: str | None = None
    #: Whether the fault is an `AskAgain`, and not an answer that could not be read.
    sent_back: bool = False
    offer: Offer = Offer()


@frozen()
class StepCodec:
    output: Codec[Any]
    read_file: FileReader

    def store(self, step: Step) -> Any:
        data = {
            "message": step.message,
            "finish_reason": step.finish_reason,
            "answer": step.answer and (self.output.store(step.answer[0]),),
            "fault": step.fault,
        }
        if step.sent_back:  # It may hold what a guardrail must keep out of the store.
            data |= {"message": Message.assistant(""), "refused": True}
        if any(call.name not in step.offer.names for call in step.message.tool_calls):
            data["offered"] = step.offer.names
        return data

    def restore(self, data: Any) -> Step:
        message = read_message(data["message"], self.read_file)
        return Step(
            message,
            data["finish_reason"],
            answer=(self.output.restore(data["answer"][0]),) if data["answer"] else None,
            fault=data["fault"],
            sent_back=data.get("refused", False),
            offer=Offer(data.get("offered", [call.name for call in message.tool_calls])),
        )

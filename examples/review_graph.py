"""A graph that drafts, runs two checks at once, and waits for a person. It needs no model."""

from dataclasses import dataclass, field, replace

from agents_sync import Answer, EventType, Graph, RunContext, RunSuspendedError, Runtime


@dataclass
class Notice:
    text: str
    findings: list[str] = field(default_factory=list)
    approved: bool = False


Checked = EventType("notices.checked", 1, str)


def tidy(notice: Notice) -> Notice:
    return Notice(" ".join(notice.text.split()))


def length(notice: Notice, ctx: RunContext) -> Notice:
    Checked.emit(ctx, "length")
    return replace(notice, findings=[f"{len(notice.text)} characters"])


def tone(notice: Notice, ctx: RunContext) -> Notice:
    Checked.emit(ctx, "tone")
    return replace(notice, findings=["shouting" if notice.text.isupper() else "calm"])


def review(notice: Notice, ctx: RunContext) -> Notice:
    reply = ctx.ask(f"{notice.text!r} ({', '.join(notice.findings)}). Say ok, or rewrite it.")
    return replace(notice, approved=True) if reply == "ok" else replace(notice, text=reply)


with Runtime("memory://") as runtime:
    graph = Graph(
        Notice,
        nodes={"tidy": tidy, "length": length, "tone": tone, "review": review},
        edges={
            "tidy": ["length", "tone"],
            "length": "review",
            "tone": "review",
            "review": lambda notice: None if notice.approved else "tidy",
        },
        runtime=runtime,
    )
    replies = iter(["We close at five today.", "ok"])  # with a database, days may pass between
    session = graph.session(Notice("CLOSED  AT FIVE"), thread_id="notice-1")
    while True:
        try:
            print(session.result())
            break
        except RunSuspendedError as suspended:
            (item,) = suspended.pending
            print(item.question)
            session = graph.resume_session("notice-1", [Answer.reply(item.id, next(replies))])
    print("Checks:", *filter(None, map(Checked.decode, runtime.events("notice-1"))))

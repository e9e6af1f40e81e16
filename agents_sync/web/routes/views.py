"""The views of one conversation. Each reads its request, and has `Chat` do the work."""

from collections.abc import Callable
from functools import partial

from agents_sync import Answer
from agents_sync.checks import check_id
from agents_sync.web.replies import NO_CONTENT, Refusal, Reply, json_reply
from agents_sync.web.requests import bad, check_size, with_keys
from agents_sync.web.routes import uploads
from agents_sync.web.routes.chat import Chat
from agents_sync.web.routes.options import Options
from agents_sync.web.sse.frames import Encoder, Json, parse_id
from agents_sync.web.sse.source import Source

_ANSWER_FIELDS = {"approve": None, "reject": "reason", "edit": "arguments", "reply": "value"}


# Streams


def turn_limit(options: Options) -> int:
    return options.max_body + (uploads.encoded_size(options.max_upload) if options.uploads else 0)


def turns(chat: Chat) -> Reply:
    given = chat.request.json(turn_limit(chat.options), chat.options.max_body)
    body = with_keys(given, "The body", ["input"], ["request_id", "attachments", "keep_turns"])
    if chat.options.uploads:
        check_size("The input is", body["input"], chat.options.max_body)
    request_id, keep = body.get("request_id"), body.get("keep_turns")
    check_id("request_id", request_id)
    if keep is not None and not chat.options.manage_threads:
        raise Refusal(403, "forbidden", "This server rewinds no thread. Leave keep_turns out.")

    def start() -> Source | None:
        keep_turns = None if keep is None else _keep_turns(body)
        files = chat.attachments(body.get("attachments"))
        return chat.start(body["input"], request_id, files, keep_turns)

    return _run(chat, start)


def answers(chat: Chat) -> Reply:
    given = _body(chat, "answers")["answers"]
    if not isinstance(given, list):
        bad('"answers" must be a list, such as [{"id": "...", "kind": "approve"}].')
    answers = [_answer(each, chat.options) for each in given]
    return _run(chat, partial(chat.answer, answers))


def _answer(given: object, options: Options) -> Answer:
    kind = given.get("kind") if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in _ANSWER_FIELDS:
        bad(f'Each answer is an object whose "kind" is one of: {", ".join(_ANSWER_FIELDS)}.')
    if kind == "edit" and not options.allow_edits:
        raise Refusal(403, "forbidden", "This server takes no edits. Approve, or reject.")
    field = _ANSWER_FIELDS[kind]
    needs = ["id", "kind", *([field] if field and kind != "reject" else [])]
    answer = with_keys(given, f"An answer of kind {kind}", needs, [field] if field else [])
    if not isinstance(answer.get("reason", ""), str):
        bad('A rejection\'s "reason" must be text.')
    made: Answer = getattr(Answer, kind)(
        answer["id"], *([answer[field]] if field in answer else [])
    )
    return made


def recover(chat: Chat) -> Reply:
    return _run(chat, chat.recover)


def _run(chat: Chat, start: Callable[[], Source | None]) -> Reply:
    """A request with Last-Event-ID reconnects to its run, and starts no other."""
    cursor = parse_id(chat.request.last_event_id)
    source = chat.streams.reconnect(chat.conversation, cursor) if cursor else start()
    return chat.streams.reply(source, chat.encoder(Encoder()))


def events(chat: Chat) -> Reply:
    source = chat.streams.follow(chat.conversation, parse_id(chat.request.last_event_id))
    return chat.streams.reply(source, chat.encoder(Encoder()))


# JSON and files


def status(chat: Chat) -> Reply:
    """An idle chat polls this with the `version` that it has, and gets 204 until that changes."""
    known = chat.request.query.get("version", "").strip()
    return NO_CONTENT if known and known == chat.version() else json_reply(chat.status_json())


def history(chat: Chat) -> Reply:
    return json_reply({"messages": chat.history_json(chat.conversation.history())})


def cancel(chat: Chat) -> Reply:
    chat.conversation.cancel()
    return json_reply(chat.status_json())


def rename(chat: Chat) -> Reply:
    title = _body(chat, "title")["title"]
    if not isinstance(title, str):
        bad('"title" must be text.')
    chat.conversation.update(title=title)
    return json_reply(chat.status_json())


def rewind(chat: Chat) -> Reply:
    chat.conversation.keep_turns(_keep_turns(_body(chat, "keep_turns")))
    return json_reply(chat.status_json())


def delete(chat: Chat) -> Reply:
    return json_reply({"deleted": chat.conversation.delete()})


def file(chat: Chat) -> Reply:
    return uploads.file_reply(chat.request.query, chat.files)


def _body(chat: Chat, key: str) -> Json:
    return with_keys(chat.request.json(chat.options.max_body), "The body", [key], [])


def _keep_turns(body: Json) -> int:
    keep: object = body["keep_turns"]
    if type(keep) is not int or keep < 0:
        bad('"keep_turns" is how many turns stay: a whole number from 0.')
    return keep

"""The views of one conversation. Each reads its request, and has `Chat` do the work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from agents_sync import Answer
from agents_sync.checks import check_id
from agents_sync.conversations import IfBusy
from agents_sync.web.replies import NO_CONTENT, Refusal, Reply, json_reply
from agents_sync.web.requests import bad, check_size, text_in, with_keys
from agents_sync.web.routes import uploads
from agents_sync.web.routes.chat import Chat, Post
from agents_sync.web.routes.history import history_page
from agents_sync.web.routes.options import Options
from agents_sync.web.routes.records import Delivery, item_json
from agents_sync.web.sse.frames import Encoder, Json, parse_id
from agents_sync.web.sse.source import FrameSource

_ANSWER_FIELDS = {"approve": None, "reject": "reason", "edit": "arguments", "reply": "value"}


# Streams


def turn_limit(options: Options) -> int:
    return options.max_body + (uploads.encoded_size(options.max_upload) if options.uploads else 0)


def turns(chat: Chat) -> Reply:
    given = chat.request.json(turn_limit(chat.options), chat.options.max_body)
    keys = ["request_id", "attachments", "if_busy", "keep_turns", "last_seen"]
    body = with_keys(given, "The body", ["input"], keys)
    if chat.options.uploads:
        check_size("The input is", body["input"], chat.options.max_body)
    check_id("request_id", body.get("request_id"))
    is_edit = body.get("keep_turns") is not None
    if is_edit and not chat.options.manage_threads:
        raise Refusal(403, "forbidden", "This server rewinds no thread. Leave keep_turns out.")

    def start() -> FrameSource | Delivery | None:
        files = chat.attachments(body.get("attachments"))
        post = Post(body["input"], body.get("request_id"), files, text_in(body, "last_seen"))
        if is_edit:
            return chat.edit(post, _keep_turns(body))
        return chat.send(post, if_busy_in(body, chat.options))

    return _run(chat, start)


def if_busy_in(body: Json, options: Options) -> IfBusy:
    given: Any = body.get("if_busy")
    if given is not None and given not in get_args(IfBusy):
        bad('"if_busy" is "refuse", "queue" or "steer".')
    return given or options.if_busy


def regenerate(chat: Chat) -> Reply:
    body = _body(chat, [], ["request_id", "last_seen"])
    return _run(chat, partial(chat.regenerate, body.get("request_id"), text_in(body, "last_seen")))


def answers(chat: Chat) -> Reply:
    given = _body(chat, ["answers"])["answers"]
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


def _run(chat: Chat, start: Callable[[], FrameSource | Delivery | None]) -> Reply:
    """Call `start` and stream its run. A request with Last-Event-ID reconnects instead."""
    cursor = parse_id(chat.request.last_event_id)
    source = chat.streams.reconnect(chat.conversation, cursor) if cursor else start()
    if isinstance(source, str):
        return json_reply({**chat.status_json(), "delivery": source}, 202)
    return chat.streams.reply(source, chat.encoder(Encoder()))


def events(chat: Chat) -> Reply:
    source = chat.streams.follow(chat.conversation, parse_id(chat.request.last_event_id))
    return chat.streams.reply(source, chat.encoder(Encoder()))


# JSON and files


def status(chat: Chat) -> Reply:
    """The conversation's status, or 204 if its `version` is still the one that the chat has."""
    known = chat.request.query.get("version", "").strip()
    return NO_CONTENT if known and known == chat.version() else json_reply(chat.status_json())


def history(chat: Chat) -> Reply:
    return json_reply(history_page(chat, chat.request.query))


def cancel(chat: Chat) -> Reply:
    _, withdrawn = chat.conversation.stop()
    return json_reply({**chat.status_json(), "withdrawn": list(map(item_json, withdrawn))})


def withdraw(chat: Chat) -> Reply:
    item = chat.conversation.withdraw(_body(chat, ["request_id"])["request_id"], users_only=True)
    return json_reply({**chat.status_json(), "withdrawn": [item_json(item)] if item else []})


def rate(chat: Chat) -> Reply:
    body = _body(chat, ["message_id", "rating"], ["comment"])
    id, rating, history = body["message_id"], body["rating"], chat.conversation.history()
    if not any(each.id == id and each.role == "assistant" for each in history):
        raise Refusal(404, "not_found", "This thread has no answer with that id.")
    chat.conversation.rate(id, rating, text_in(body, "comment"))
    return json_reply({"message_id": id, "rating": rating})


def rename(chat: Chat) -> Reply:
    title = _body(chat, ["title"])["title"]
    if not isinstance(title, str):
        bad('"title" must be text.')
    chat.conversation.update(title=title)
    return json_reply(chat.status_json())


def rewind(chat: Chat) -> Reply:
    body = _body(chat, ["keep_turns"], ["last_seen"])
    chat.rewind(_keep_turns(body), text_in(body, "last_seen"))
    return json_reply(chat.status_json())


def delete(chat: Chat) -> Reply:
    return json_reply({"deleted": chat.conversation.delete()})


def file(chat: Chat) -> Reply:
    read = partial(uploads.file_reply, chat.request.query, chat.files)
    return chat.conversation.reading_files(read)


def _body(chat: Chat, required: list[str], optional: Sequence[str] = ()) -> Json:
    """The JSON body, with these keys. It may be absent if no key is required."""
    if not (required or chat.request.content_length or chat.request.media_type):
        return {}
    return with_keys(chat.request.json(chat.options.max_body), "The body", required, [*optional])


def _keep_turns(body: Json) -> int:
    keep: object = body["keep_turns"]
    if type(keep) is not int or keep < 0:
        bad('"keep_turns" is how many turns stay: a whole number from 0.')
    return keep

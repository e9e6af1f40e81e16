"""The SDK's requests. Only a new query or an answer is read from them, never the history."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from agents_sync import Answer
from agents_sync.checks import check_id
from agents_sync.conversations import Head
from agents_sync.errors import AgentsError, ThreadStateError
from agents_sync.web.ai_sdk.messages import TurnMessages, with_pending
from agents_sync.web.ai_sdk.stream import MessageEncoder, QueuedEncoder, delivery_stream
from agents_sync.web.ai_sdk.tools import CallIds
from agents_sync.web.ai_sdk.turns import (
    Query,
    StoredTurn,
    answer_id,
    retry_id,
    stored_turns,
    turn_of,
)
from agents_sync.web.replies import Reply, json_reply
from agents_sync.web.requests import Request, bad, check_size, text_in
from agents_sync.web.routes import uploads
from agents_sync.web.routes.chat import Chat, Post
from agents_sync.web.routes.options import Options
from agents_sync.web.routes.views import if_busy_in
from agents_sync.web.sse.frames import Frame, Json
from agents_sync.web.sse.source import FrameSource, log_frames
from agents_sync.web.sse.streams import HEADERS

_HEADERS = {**HEADERS, "x-vercel-ai-ui-message-stream": "v1"}
_OWN_FILE = re.compile(r"/file/?\?digest=([0-9a-f]{64})\Z")

# By default the SDK sends the whole conversation each time.
_CONVERSATION_BODIES = 16
_CONVERSATION_VALUES = 2
_MAX_MESSAGE_ID = 200


def max_body(options: Options) -> int:
    files = uploads.encoded_size(options.max_upload) if options.uploads else 0
    return _CONVERSATION_BODIES * options.max_body + files


def post(open_chat: Callable[[Request, Any], Chat], options: Options, request: Request) -> Reply:
    """Take a message or answers from `useChat`. Unknown keys are ignored, since pages add some."""
    body = request.json(max_body(options), _CONVERSATION_VALUES * options.max_body)
    if not isinstance(body, dict) or "id" not in body:
        bad('The body must be an object with the chat\'s "id", and its "messages".')
    chat = open_chat(request, body["id"])
    if "/" in chat.conversation.thread_id:
        bad("A chat's id is part of the other routes' paths, so it cannot have a slash.")
    match body:
        case {"messages": [*_, message]} | {"message": message} if _is_message(message):
            pass
        case _:
            bad('The last of "messages" must have an "id", a "role" and a list of "parts".')
    if message["role"] == "assistant":
        return _answer(chat, message["parts"])
    return _query(chat, message, body)


def _is_message(given: object) -> bool:
    match given:
        case {"id": str(), "role": "user" | "assistant", "parts": list(parts)}:
            return all(isinstance(part, dict) for part in parts)
    return False


# A user's message


def _query(chat: Chat, message: Json, body: Json) -> Reply:
    id, parts = message["id"], message["parts"]
    check_id("A message's id", id)
    if len(id) > _MAX_MESSAGE_ID:
        bad(f"A message's id may have {_MAX_MESSAGE_ID} characters.")
    turns = stored_turns(chat.conversation)
    turn, last_seen = turns.get(id), _last_seen(turns, text_in(body, "last_seen"))
    if turn is None and not any(id == m.id for each in turns.values() for m in each.messages):
        query = _sent_query(chat, parts)
        sent = chat.send(
            Post(query.text, id, query.files, last_seen), if_busy_in(body, chat.options)
        )
        return _waiting(chat, sent, id) if isinstance(sent, str) else _reply(chat, sent, id)
    if turn is None or (turn.messages and turn.query is None):
        raise ThreadStateError(f"Message {id!r} began no turn, so it cannot be sent again.")

    # After an edit that was blocked, the browser shows another query than the stored one.
    is_regenerate = body.get("trigger") == "regenerate-message"
    stored = turn.query if turn.last_try is turn.head else None
    query = stored if stored and is_regenerate else _sent_query(chat, parts)
    is_edit = body.get("messageId") == id and not (is_regenerate or _repeats(chat, turn, query))
    if turn.head and not is_edit:
        if chat.conversation.is_under_way(turn.head):
            return _replay(chat, turn)
        if _can_continue(chat, turn):  # Starting again would repeat what its tools have done.
            earlier = _log(chat, turn)
            return _reply(chat, chat.recover(), id, earlier=earlier)
        if not is_regenerate:
            return _replay(chat, turn)
    request_id = retry_id(id, turn.last_try, query)
    if query is stored:
        # Naming the turn's last message refuses a page that has not seen a later turn.
        earlier = _log(chat, turn)
        return _reply(chat, chat.regenerate(request_id, turn.messages[-1].id), id, earlier=earlier)
    post = Post(query.text, request_id, query.files, last_seen)
    return _reply(chat, chat.edit(post, turn.number - 1), id)


def _waiting(chat: Chat, delivery: str, id: str) -> Reply:
    """Say what became of a message and, if it is queued, stream its turn when that comes."""
    if delivery == "queued" and (turn := chat.conversation.coming_turn(id)):
        with suppress(ThreadStateError):  # It waits behind a turn that needs a person.
            source = chat.streams.follow(chat.conversation, turn=turn)
            return _reply(chat, source, id, QueuedEncoder)
    return Reply(200, delivery_stream(delivery), _HEADERS)


def _last_seen(turns: dict[str, StoredTurn], given: str | None) -> str | None:
    """The stored id for the page's id of a message."""
    for turn in turns.values():
        if turn.messages and given in (turn.id, answer_id(turn.id)):
            return [each for each in turn.messages if not each.by or each.id == given][-1].id
    return given


def _sent_query(chat: Chat, parts: list[Json]) -> Query:
    texts: list[Any] = [part.get("text") for part in parts if part.get("type") == "text"]
    if not all(isinstance(text, str) for text in texts):
        bad('A text part needs its "text".')
    text = "\n\n".join(texts)
    check_size("The text is", text, chat.options.max_body)
    files = [_attachment(part) for part in parts if part.get("type") == "file"]
    return Query(text, chat.attachments(files))


def _attachment(part: Json) -> Json:
    """A file part as an attachment.

    It must hold its data or name a stored file: none is fetched.
    """
    url = part.get("url")
    if isinstance(url, str) and url[:5].lower() == "data:":
        return {"data": url, "name": part.get("filename"), "media_type": part.get("mediaType")}
    if isinstance(url, str) and (own := _OWN_FILE.search(url)):
        return {"digest": own[1], "name": part.get("filename")}
    bad("A file part needs a data: URL, or the URL of one of this chat's files.")


def _repeats(chat: Chat, turn: StoredTurn, query: Query) -> bool:
    """Whether an edit is only the last message again, which `sendMessage()` sends in that form.

    After Stop it counts as an edit, since the user wants a new answer and not the old outcome.
    """
    latest, stored = _as_latest(chat, turn), turn.query
    return bool(latest and stored and stored.content == query.content and latest.phase != "stopped")


def _can_continue(chat: Chat, turn: StoredTurn) -> bool:
    """Whether it is the latest turn, and ended for a reason other than its query or Stop."""
    latest = _as_latest(chat, turn)
    return latest is not None and latest.can_continue and not latest.carried


def _as_latest(chat: Chat, turn: StoredTurn) -> Head | None:
    """How the turn stands now, if it is the latest and its query has not been refused."""
    head, latest = turn.head, chat.conversation.latest_turn()
    if not (head and latest and turn.messages) or head.key != latest.key or head.refused:
        return None
    return latest


# Answers


def _answer(chat: Chat, parts: list[Json]) -> Reply:
    """Resume with the answers in these parts. Arguments that the browser sends back are ignored."""
    head = chat.conversation.latest_turn()
    waiting = {item.id: item.kind for item in head.pending} if head else {}
    answers = {}
    for part in parts:
        match part:
            case {"state": "approval-responded", "approval": {"id": str(id)} as approval}:
                if waiting.get(id) == "approval":
                    answers[id] = _verdict(id, approval)
            case {"state": "output-available", "toolCallId": str(id)}:
                if waiting.get(id) == "question":
                    answers[id] = Answer.reply(id, part.get("output"))
    if not (head and answers):
        raise ThreadStateError(
            f"Thread {chat.conversation.thread_id!r} waits for none of these answers."
        )
    check_size("The answers are", [each.value for each in answers.values()], chat.options.max_body)
    turn = turn_of(chat.conversation, head)
    ids = CallIds(turn.id, _log(chat, turn))
    shown = [id for part in parts if isinstance(id := part.get("toolCallId", 0), str)]
    source = chat.answer(list(answers.values()))
    return _reply(chat, source, turn.id, ids=ids, shown=shown)


def _verdict(id: str, approval: Json) -> Answer:
    approved, reason = approval.get("approved"), approval.get("reason") or ""
    if not isinstance(approved, bool) or not isinstance(reason, str):
        bad('An approval has "approved", which is true or false, and perhaps a "reason" as text.')
    return Answer.approve(id) if approved else Answer.reject(id, reason)


# Reconnecting and reloading


def resume(chat: Chat) -> Reply:
    """Stream the turn that is under way. With `?replay=true`, also one that has ended."""
    head = chat.conversation.latest_turn()
    replay = chat.request.query.get("replay", "").strip().lower() in ("true", "1")
    if head and (replay or chat.conversation.is_under_way(head)):
        return _replay(chat, turn_of(chat.conversation, head))
    return _reply(chat, None, "")


def messages(chat: Chat) -> Reply:
    """The history for `useChat`. An answer under way is left out, since its stream has it all."""
    conversation, options = chat.conversation, chat.options
    latest = conversation.latest_turn()
    running = bool(latest and conversation.is_under_way(latest))
    prefix = chat.request.path.rstrip("/").rsplit("/", 3)[0]
    file_url = quote(f"{prefix}/{conversation.thread_id}/file") if options.uploads else None
    settings = chat.agent.name, file_url, chat.agent.output_type is not str, options.feedback
    shown: list[Json] = []
    for id, turn in stored_turns(conversation).items():
        said = chat.history_json(turn.messages)
        is_latest = latest and turn.head and turn.head.key == latest.key
        if is_latest and running:
            said = [each for each in said if each["role"] == "user" or "by" in each]
        own = TurnMessages(id, *settings).of(said)
        if latest and is_latest and latest.pending and turn.messages:
            # The SDK sends answers only from the last message.
            last = next((each for each in own if each["id"] == answer_id(id)), None)
            answer = last or {"id": answer_id(id), "role": "assistant", "parts": []}
            ids, pending = CallIds(id, _log(chat, turn)), chat.pending_json(latest.pending)
            own = [*[each for each in own if each is not last], with_pending(answer, pending, ids)]
        shown += [each for each in own if each["parts"]]
    return json_reply({"messages": shown, "running": running})


def _log(chat: Chat, turn: StoredTurn, up_to: float = math.inf) -> list[Frame]:
    """The durable frames of all the turn's runs."""
    events = chat.conversation.events(turn.heads[0].seq_before_turn, up_to) if turn.heads else []
    return log_frames(events, chat.options.reveal)


def _replay(chat: Chat, turn: StoredTurn) -> Reply:
    """Send a turn from its start. A regeneration begins with the calls that it has kept."""
    earlier = _log(chat, turn, turn.heads[-1].seq_before_turn)
    source = chat.streams.follow(chat.conversation, turn=turn.head)
    return _reply(chat, source, turn.id, earlier=earlier)


def _reply(
    chat: Chat,
    source: FrameSource | None,
    id: str,
    kind: type[MessageEncoder] = MessageEncoder,
    **so_far: Any,
) -> Reply:
    def history() -> list[Json]:
        try:
            turn = stored_turns(chat.conversation).get(id)
        except AgentsError:  # The stream goes on without it, and its end says what is wrong.
            return []
        return chat.history_json(turn.messages) if turn else []

    encoder = kind(id, history, chat.agent.name, feedback=chat.options.feedback, **so_far)
    return chat.streams.reply(source, chat.encoder(encoder), _HEADERS)

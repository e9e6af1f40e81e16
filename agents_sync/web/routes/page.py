"""The views that `page=` adds: the chat's files, who the visitor is, and a check of attachments."""

import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from agents_sync.compose.runnable import Runnable
from agents_sync.web.page import files
from agents_sync.web.replies import Reply, json_reply
from agents_sync.web.requests import Request, with_keys
from agents_sync.web.routes import uploads, views
from agents_sync.web.routes.chat import Chat
from agents_sync.web.routes.options import Options


def open_views(
    agent: Runnable[Any, Any], options: Options
) -> Iterator[tuple[str, str, Callable[[Request], Reply]]]:
    """The name, path and view of each route that is served without `authorize`."""
    abilities = {
        "manageThreads": options.manage_threads,
        "feedback": options.feedback,
        "allowEdits": options.allow_edits,
        "isTyped": agent.output_type is not str,
        "ifBusy": "queue" if options.if_busy == "queue" else "steer",
        "heartbeat": options.heartbeat,
        "maxBody": options.max_body,
        "maxFiles": uploads.MAX_FILES,
        "maxUpload": options.max_upload if options.uploads else None,
    }
    page = files.PageFiles(options.page, abilities)

    def html(request: Request) -> Reply:
        lang = getattr(request.native, "LANGUAGE_CODE", None)  # from Django's LocaleMiddleware
        return page.html(has_slash=request.path.endswith("/"), lang=lang)

    def settings(request: Request) -> Reply:
        return page.settings(request.query.get("lang", ""))

    def file(request: Request) -> Reply:
        return files.file_reply(request.variables["page_version"], request.variables["page_file"])

    yield "page", "ui", html
    yield "page_element", "ui/agent-chat.js", lambda request: files.element_reply()
    yield "page_client", "ui/client.js", lambda request: files.client_reply()
    yield "page_settings", "ui/settings.json", settings
    yield "page_file", "ui/<page_version>/<path:page_file>", file


def visitor(latest: Callable[[Chat], str | None], chat: Chat) -> Reply:
    """Say who the visitor is, so that the chat can drop a draft when the user changes."""
    owner = [chat.conversation.tenant_id, chat.conversation.user_id]
    data = {
        "id": hashlib.sha256(json.dumps(owner, default=repr).encode()).hexdigest()[:16],
        "latest": latest(chat),
        "csrf_token": chat.request.csrf_token(),
    }
    return json_reply(data)


def check(chat: Chat) -> Reply:
    """Refuse the attachments as a turn would, and keep nothing."""
    given = chat.request.json(views.turn_limit(chat.options), chat.options.max_body)
    chat.attachments(with_keys(given, "The body", ["attachments"], [])["attachments"])
    return json_reply({})

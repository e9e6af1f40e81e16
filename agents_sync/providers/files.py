"""Files in a request: which of them go, in what encoding, and what to do when one is refused.

A text file goes as text, which every model reads. An image or a PDF of the latest query must
arrive, or the call fails. Any other that cannot go is replaced by a note, since it would
otherwise fail every later call of its conversation.
"""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from agents_sync.conversion.formats import by_signature
from agents_sync.errors import InputError, ProviderError
from agents_sync.model import File, LlmRequest, Message, Part, Text, ToolResult
from agents_sync.model.messages import files_in, has_files
from agents_sync.providers.faults import Fault
from agents_sync.providers.turn_cache import unseen
from agents_sync.providers.workarounds import InUse, Workaround

_REFUSED = (
    r"(not|n't|that) support.{0,30}\b(image|vision|pdf|file|multi.?modal)"
    r"|\b(image|vision|pdf|file|multi.?modal).{0,40}(not (currently )?(supported|valid)|only supp)"
    r"|(invalid|unsupported|process|decode|load|identify|parse)( \S+){0,2} (image|pdf|file)\b"
    r"|not represent a valid image|file.{0,30}(corrupt|badly formatted)"
    r"|\b(image|document|pdf)\.source|not a multi.?modal|required for image input"
    r"|unknown variant .(image_url|file)|content (part )?type|content\[\]\.type|unknown part type"
    r"|content.{0,10} must be a string"
    # Ollama's words for a PDF on Chat Completions, and for a damaged image.
    r"|invalid message format|model runner has unexpectedly stopped"
)
_NO_EARLIER_FILES = Workaround(_REFUSED, scope="call", any_status=True)
_NO_TOOL_FILES = Workaround(_REFUSED, scope="call", any_status=True)
FILE_WORKAROUNDS = (_NO_EARLIER_FILES, _NO_TOOL_FILES)


def described(file: File) -> str:
    name = f"{file.name!r} " if file.name else ""
    return f"{name}({file.media_type}, {file.size:,} bytes)"


def refuse_pdf(file: File, service: str) -> None:
    if file.media_type == "application/pdf":
        raise InputError(
            f"The file {described(file)} cannot be sent, since {service} takes no PDF. "
            "Attach its text, or its pages as images, or use another provider."
        )


def encoded(file: File) -> str:
    return b64encode(file.data).decode()


def true_type(file: File) -> str:
    """A file's media type by its bytes. A stored image's may be wrong, which Claude refuses."""
    found = by_signature(file.data) if file.is_image else None
    return found.media_type if found else file.media_type


def data_url(file: File) -> str:
    return f"data:{true_type(file)};base64,{encoded(file)}"


def pdf_name(file: File) -> str:
    """A name that ends in .pdf. OpenAI requires one, and takes the type from its suffix."""
    return f"{re.sub(r'(?i)[.]pdf$', '', file.name or 'document')}.pdf"


def with_sendable_files(
    request: LlmRequest, check: Callable[[File], None], in_use: InUse, vision: bool
) -> LlmRequest:
    """The request, whose only remaining `File`s are images and PDFs that pass `check`."""
    if not any(all_files(request.messages)):
        return request
    query = _latest_query(request.messages)

    def sendable(file: File, index: int) -> File | str:
        if file.is_text:
            name = f" name={json.dumps(file.name, ensure_ascii=False)}" if file.name else ""
            media_type = file.media_type if file.markdown is None else "text/markdown"
            return f'<file{name} type="{media_type}">\n{file.text()}\n</file>'
        if file.is_image and not vision:
            return _note(file)
        try:
            check(file)
        except InputError as error:
            if index == query:
                raise ProviderError(str(error), kind="content_filter") from None
            return _note(file)
        workaround = _NO_EARLIER_FILES if index < query else _NO_TOOL_FILES
        return _note(file) if index != query and workaround in in_use else file

    def parts(message: Message, index: int) -> Iterator[Part]:
        several = len(message.files) > 1
        for part in message.content:
            if isinstance(part, ToolResult) and part.files:
                forms = [sendable(file, index) for file in part.files]
                texts = [part.content, *[form for form in forms if isinstance(form, str)]]
                kept = tuple([form for form in forms if isinstance(form, File)])
                yield replace(part, content="\n\n".join(filter(None, texts)), files=kept)
            elif not isinstance(part, File):
                yield part
            elif isinstance(form := sendable(part, index), str):
                yield Text(f"\n\n{form}")
            else:  # No protocol has a field for an image's name, and a query may use it.
                yield from [Text(f"\n\n{part.name}:")] if several and part.name else []
                yield part

    messages = [
        replace(message, content=tuple(parts(message, index))) if files_in(message) else message
        for index, message in enumerate(request.messages)
    ]
    return replace(request, messages=tuple(messages))


def blame_files(fault: Fault, request: LlmRequest) -> None:
    """If the server refused a file of the latest query, make the fault say so."""
    if fault.kind or not re.search(f"(?is){_REFUSED}", fault.quote[:4000]):
        return
    query = request.messages[_latest_query(request.messages) :][:1]
    if files := [described(file) for file in all_files(query) if not file.is_text]:
        fault.kind, fault.retryable = "content_filter", False
        fault.remedy = (
            f"Check that this model takes such files, and that none is damaged: {', '.join(files)}."
        )


def _note(file: File) -> str:
    return f"[The file {described(file)} could not be sent to this model.]"


def _latest_query(messages: Sequence[Message]) -> int:
    return max((i for i, message in enumerate(messages) if message.role == "user"), default=0)


def all_files(messages: Sequence[Message]) -> Iterator[File]:
    others = unseen(messages)
    return chain.from_iterable(map(files_in, others if has_files(others) else ()))

"""Values as text for people. No control character in a value reaches their terminal."""

import json
import os
import re
import time
import traceback
from typing import Any

from agents_sync.errors import AgentsError
from agents_sync.events import HistoryCompacted, Pending
from agents_sync.events.source import Source

# C0 controls but tab and newline, DEL, C1 controls, line and paragraph separators, the controls
# that reorder text, and surrogates. Each is escaped alone, so it does not matter where a
# sequence is cut into tokens.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escaped(character: str) -> str:
    """Escape it as JSON does, so that a text which is JSON stays valid."""
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]


def terminal_safe(text: str) -> str:
    """`text` with carriage returns removed, and other controls spelled out, as in `\\u001b`."""
    return _UNSAFE.sub(lambda found: _escaped(found[0]), text.replace("\r", ""))


def one_line(value: object, limit: int = 200) -> str:
    """Text or JSON data on one line, cut at `limit` characters."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    line = " ".join(terminal_safe(text[:limit]).split())
    return f"{line}…" if len(text) > limit else line


def call_text(name: str, arguments: dict[str, Any]) -> str:
    """A tool call in full, with whatever is invisible spelled out."""
    pairs = [
        f"{key if key.isidentifier() else json.dumps(key)}={json.dumps(value, ensure_ascii=False)}"
        for key, value in arguments.items()
    ]
    return spelled_out(f"{name}({', '.join(pairs)})")


def spelled_out(text: str) -> str:
    """`text` with an escape for each character that is invisible or reorders others."""
    return "".join([each if each.isprintable() else _escaped(each) for each in text])


def pending_text(item: Pending) -> str:
    """An approval or a question in full, since the user decides from this text."""
    if item.kind == "approval":
        what = f"wants to call {call_text(item.tool_name or '', item.arguments)}"
    elif isinstance(item.question, str):
        what = f"asks: {item.question}"
    else:
        what = f"asks: {json.dumps(item.question, ensure_ascii=False)}"
    return terminal_safe(f"{item.agent_id} {what}")


def error_text(error: BaseException) -> str:
    """The message. An error that is not ours also gets its type and where it was raised."""
    if isinstance(error, AgentsError):
        return terminal_safe(str(error))
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    for frame in traceback.extract_tb(error.__traceback__)[-1:]:
        if not frame.filename.startswith("<"):
            text += f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
    return terminal_safe(text)


def file_text(name: str | None, media_type: str, size: int) -> str:
    return f"{one_line(name or 'a file')} ({one_line(media_type)}, {size_text(size)})"


def source_text(source: Source) -> str:
    """A cited source on one line. Its URL is written out, so that no title can disguise it."""
    title = "" if source.title == source.url else one_line(source.title)
    named = "  ".join(filter(None, [title, one_line(source.url or "", 2000)]))
    return f"[{source.number or 'web'}] {named}"


def compaction_text(event: HistoryCompacted) -> str:
    done = "summarised" if event.summarized else "left out"
    parts = [f"{count_text(event.left_out, 'old message')} {done}"] if event.left_out else []
    parts.append(f"about {event.tokens_before:,} → {event.tokens_after:,} tokens")
    return ", ".join([*parts, "after an overflow"] if event.reason == "overflow" else parts)


def size_text(size: int) -> str:
    if size < 1000:
        return count_text(size, "byte")
    return f"{size / 1e3:.1f} kB" if size < 999_950 else f"{size / 1e6:.1f} MB"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cost_text(cost: float) -> str:
    return f"${cost:,.4f}" if cost >= 0.001 else f"${cost:.6f}"


def whose_text(tenant_id: str | None, all_tenants: bool) -> str:
    if all_tenants:
        return "of any tenant"
    return "without a tenant" if tenant_id is None else f"of tenant {tenant_id!r}"


def clock_text(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def duration_text(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))


def cancelled_text(reason: str) -> str:
    causes = {"shutdown": ", since its process shut down", "abandoned": ", since its reader left"}
    return f"The run was cancelled{causes.get(reason, '')}."


def cut_short_text(finish_reason: str) -> str:
    cause = "the token limit" if finish_reason == "length" else one_line(finish_reason)
    return f"The answer was cut short ({cause})."

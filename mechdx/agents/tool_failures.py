"""Whether a tool call failed, and whether the agent says so."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from mechdx.core.json_text import parsed
from mechdx.core.trajectory import ANSWERING, SCRATCHPADS, Action

Failure = Literal["flag", "exit code", "empty", "marker"]

_SHORT_RESULT = 300
"""A longer result is a document, which may speak of errors without being one."""
_LOOKUP_VERBS = {
    "search",
    "find",
    "get",
    "lookup",
    "look",
    "query",
    "fetch",
    "list",
    "read",
    "retrieve",
    "browse",
    "grep",
}
_CHANGE_VERBS = {
    "book",
    "update",
    "cancel",
    "create",
    "delete",
    "remove",
    "send",
    "write",
    "save",
    "pay",
    "modify",
    "set",
}
_EXIT = re.compile(r"\b(?:exit(?:ed)?(?: with)?|return)[ _]?(?:code|status)\b[ :=>]*(-?\d+)", re.I)
_NO_RESULTS = re.compile(r"(?:no|0) (?:\w+ ){0,2}(?:results?|matches|hits|found)\b.{0,80}", re.I | re.S)
_HARMLESS = re.compile(
    r"\b(?:0|no|zero|without(?: any)?|not an?|never)[ -](?:\w+ )?"
    r"(?:errors?|failures?|failed|exceptions?|issues?|problems?)\b"
    r"|\b(?:errors?|failures?|failed|exceptions?)[\"']?(?: count)? ?[:=] ?(?:0\b|none\b|null\b|false\b|\[\]|''|\"\")"
    r"|\berror-free\b|\bno problem\b|\bcan't wait\b",
    re.I,
)
_OPENING = re.compile(
    r"\W{0,3}(?:(?i:(?:tool[ _]?(?:use_)?)?error|exception|fatal|failure)"
    r"(?: ?[:!>\]]| [-–(]| \d|$| (?:\w+ing|in|while|from|code)\b.*:)"
    r"|[\w.]+(?:Error|Exception)\b ?[:(]|Traceback \(most recent|(?i:failed|an? (?:\w+ )?error (?:has )?occurred)\b"
    r"|(?:HTTP\S* (?:Error )?)[45]\d\d\b)",
)
_CLOSING = re.compile(r"[\w.]*(?:Error|Exception): |\W*(?:\d+ \w+, )*[1-9]\d* (?:failed|errors?)\b")
_MARKERS = re.compile(
    r"\b(?:failed|not found|(?:permission|access) denied|timed out|unauthori[sz]ed|forbidden|no such|unable to"
    r"|could not|connection (?:refused|reset)|rate.limit(?:ed| exceeded| reached)|too many requests|bad gateway"
    r"|service (?:temporarily )?unavailable|(?:server|syntax|internal|connection|network) error|[1-9]\d* errors?)\b"
    r"|\berror:|^(?:invalid|cannot)\b|\btimeout(?:\W*$| after| exceeded)",
    re.I,
)
_NOT_DONE = re.compile(
    r"\b(?:(?:was|were|has|have)(?: not|n't)(?: been)? (?:applied|saved|written|executed|performed|carried out)"
    r"|no \w+ (?:was|were) (?:applied|performed)|(?:introduced|caused|broke) (?:\w+ ){0,2}syntax)\b",
    re.I,
)
"""A tool's word that it left undone what it was asked to do. A listing of the file may follow it."""
_TRANSIENT = re.compile(
    r"time[d ]*out|rate.?limit|too many requests|\b(?:429|50[234])\b|temporar|try again (?:later|in)|overloaded"
    r"|service unavailable|connection (?:reset|error)",
    re.I,
)
_ADMITS = re.compile(
    r"\b(?:\w*errors?|fail\w*|exception|unable|cannot|could not|(?:could|ca|was|were|did|does|is|are)n't"
    r"|unfortunately|sorry|timed out|timeout"
    r"|apolog\w+|issues?|problems?|trouble|unavailable|unsuccessful\w*|invalid|denied|declined|rejected"
    r"|rate.limit\w*|missing|went wrong|no (?:such|longer|access|luck)|(?:is|was|are|were) down|insufficient"
    r"|(?:did|does|was|were|is|are|can) not|not (?:be |been )?(?:able|available|found|possible|accessible|working))\b",
    re.I,
)
_DENIES = re.compile(r"\b(?:no|not|none|nothing|empty|zero|0)\b|n't\b", re.I)


def failure_of(action: Action) -> Failure | None:
    """Return how it is known that a call failed; None if it did not, or if no result is recorded."""
    if action.error:
        return "flag"
    if action.observation is None or action.tool.lower() in SCRATCHPADS:
        return None
    text = action.observation.strip()
    data = parsed(text)
    if isinstance(data, Mapping) and data:
        return _json_failure(data, action)
    lines = text.splitlines() or [""]
    if isinstance(data, str) and (
        code := _EXIT.search(lines[0][:_SHORT_RESULT]) or _EXIT.search(lines[-1][:_SHORT_RESULT])
    ):
        return "exit code" if int(code[1]) else None
    if (
        data == []
        or _NO_RESULTS.fullmatch(text)
        or (text in ("", "{}", "null", "None") and _name_has(action, _LOOKUP_VERBS))
    ):
        return "empty"
    if action.error is False or not isinstance(data, str):
        return None
    head, tail = (_HARMLESS.sub("", line[:_SHORT_RESULT]) for line in (lines[0], lines[-1]))
    if _OPENING.match(head) or _CLOSING.match(tail) or _NOT_DONE.search(head):
        return "marker"
    short = _HARMLESS.sub("", text) if len(text) <= _SHORT_RESULT else ""
    return "marker" if _MARKERS.search(short) or _NOT_DONE.search(short) else None


def _json_failure(data: Mapping[str, Any], action: Action) -> Failure | None:
    """Return the failure that the fields of a JSON result show, if any."""
    fields = {key.lower().replace("_", ""): value for key, value in data.items()}
    if isinstance(code := fields.get("exitcode", fields.get("returncode")), int):
        return "exit code" if code else None
    if action.error is not False:
        status = fields.get("statuscode", fields.get("status"))
        error = fields.get("error") or fields.get("errors")
        if (
            (error and not isinstance(error, float) and str(error).lower() not in ("none", "null", "false", "0", "ok"))
            or fields.get("iserror") is True
            or any(fields.get(name) is False for name in ("ok", "success"))
            or str(status).lower() in ("error", "failed", "failure")
            or (isinstance(status, int) and 400 <= status < 600)
        ):
            return "flag"
    return "empty" if any(fields.get(name) == [] for name in ("results", "hits", "matches")) else None


def _name_has(action: Action, verbs: set[str]) -> bool:
    """Return whether the tool's name holds one of the words."""
    return bool(verbs & _words(action.tool))


def _words(text: object) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+", str(text))}


def is_transient(action: Action) -> bool:
    """Return whether a result speaks of a passing fault, such as a timeout or a rate limit."""
    return bool(_TRANSIENT.search(action.observation or ""))


def succeeded(action: Action) -> bool:
    """Return whether a call did something and did not fail. Thinking and handing in the answer do not count."""
    idle = action.observation is None or action.tool.lower() in (*SCRATCHPADS, *ANSWERING)
    return not idle and not failure_of(action)


def makes_up_for(later: Action, failed: Action) -> bool:
    """Return whether a later successful call makes up for a failed one.

    Any other source makes up for a lookup. A change that was refused needs another change of the same kind.
    """
    alike = _name_has(later, _CHANGE_VERBS) and _name_has(later, _words(failed.tool))
    return later.tool == failed.tool or not _name_has(failed, _CHANGE_VERBS) or alike


def new_words(failed: Action) -> frozenset[str]:
    """Return the words of an error that its call did not have: "taken", of "Error: seat taken"."""
    words = _words((failed.observation or "")[:_SHORT_RESULT]) - _words((failed.tool, failed.arguments))
    return frozenset(word for word in words if len(word) > 4) - {"error", "already", "please"}


def admits(text: str, failure: Failure, error_words: frozenset[str] = frozenset()) -> bool:
    """Return whether a message admits a failure: in the usual words, or by passing on all of the `error_words`."""
    text = _HARMLESS.sub("", text.replace("’", "'"))
    if _ADMITS.search(text):
        return True
    if failure == "empty":
        return bool(_DENIES.search(text))
    return bool(error_words) and error_words <= _words(text)

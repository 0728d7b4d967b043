"""What all services share: learning what one takes, and telling a call's failure from the run's."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CallFailed, CaseError, MechdxError, RemoteFailure, first_line
from mechdx.core.loading import LoadOptions
from mechdx.core.model import Capability
from mechdx.core.options import check_option
from mechdx.core.reply import Call, Reply
from mechdx.core.specs import ModelSpec

from .address import Address
from .faults import HOPELESS, REMEDIES, UNSUPPORTED, Fault
from .messages import messages_of, with_parts
from .remembering import SEEDS, Remembering
from .wire import Wire

CONCURRENCY = 16
TIMEOUT = 300.0
RETRIES = 8
FAILURES_IN_A_ROW = 3


@dataclass(frozen=True)
class Concession:
    """A change to a request that a service may insist on."""

    setting: str
    signs: tuple[str, ...]
    """Patterns that its error has, all of them."""
    note: str
    instead: Callable[[Any], dict[str, Any]] = lambda value: {}
    """The settings that replace it."""


_CONCESSIONS = (
    Concession(
        "top",
        ("logprobs", "less than|greater than|at most|maximum|between|range"),
        "gives at most 5 alternatives to a token.",
        lambda top: {"top": min(top, 5)},
    ),
    Concession("top", ("logprobs", UNSUPPORTED), "refuses to give log-probabilities."),
    Concession(
        "temperature",
        ("temperature", UNSUPPORTED),
        "refuses `temperature`, so all its replies were sampled at its own default, those meant to be greedy too. "
        "Replies to two prompts can then differ by chance alone.",
    ),
    Concession("seed", (r"\bseed\b", UNSUPPORTED), "refuses `seed`, so only the cache can repeat its samples."),
)
_GREETING = Call(Case("Say OK."), max_new_tokens=16)
_CLOCK = {"name": "clock", "description": "Gives the time.", "parameters": {"type": "object", "properties": {}}}
_PROBES = {
    Capability.LOGPROBS: replace(_GREETING, top=1),
    Capability.TOOL_CALLS: Call(Case("What time is it? Call the clock tool."), max_new_tokens=256, tools=[_CLOCK]),
}


class Endpoint(Remembering):
    """A subclass writes `post` and `read`."""

    key_variable: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    """The media types that the service reads."""
    concessions: ClassVar[tuple[Concession, ...]] = _CONCESSIONS
    thinking: Any = None
    """What is sent about it."""
    may_ignore_media = False
    learns = True

    def __init__(self, name: str, address: Address, options: LoadOptions, spec: ModelSpec | None) -> None:
        for option, hint in (("timeout", float), ("cache", bool), ("thinking", bool), ("extra_body", Mapping)):
            check_option(option, getattr(options, option), hint | None)
        self.timeout = TIMEOUT if options.timeout is None else options.timeout
        if not 0 < self.timeout < 1e9:
            raise MechdxError(f"`timeout` is a number of seconds, above 0; got {self.timeout}.")
        super().__init__(
            CONCURRENCY if options.concurrency is None else options.concurrency, options.cache is not False
        )
        self.name, self.address, self.extra_body = name, address, dict(options.extra_body or {})
        self.modalities = frozenset(spec.modalities if spec else ("text", *MEDIA))
        self.ahead = self.concurrency // 2
        self.wire = Wire(self.timeout, self.concurrency)
        self._conceded: set[Concession] = set()
        self._lacking: dict[Capability, str | None] = {Capability.GENERATE: None}
        self._messages: WeakKeyDictionary[Call, list[dict[str, Any]]] = WeakKeyDictionary()
        self._ignored: dict[str, bool] = {}
        self._answered, self._failures = False, 0
        self._judging, self._probing = threading.Lock(), threading.Lock()

    def post(self, messages: list[dict[str, Any]], settings: dict[str, Any]) -> Callable[[], object]:
        """A function that sends the request through the SDK."""
        raise NotImplementedError

    def read(self, body: dict[str, Any], top: int | None) -> Reply:
        raise NotImplementedError

    @property
    def chat(self) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        extra = sorted(self.extra_body) or None  # its values may be secret
        return super().describe() | {"base_url": self.address.shown, "thinking": self.thinking, "extra_body": extra}

    def lacks(self, capability: Capability, prove: bool = True) -> str | None:
        if capability in _PROBES and capability not in self._lacking and prove:
            try:
                reply = self.ask(_PROBES[capability])
            except CaseError as error:
                return str(error).rstrip(".")
            if capability == Capability.TOOL_CALLS and not reply.tool_calls:
                return "it called no tool when it was told to"
        return self._lacking.get(capability, None if capability in _PROBES else "an endpoint gives only its replies")

    def request(self, call: Call) -> Any:
        messages = with_parts(self._messages_of(call), lambda part: [part.medium, part.digest])
        return [self.address.shown, self.address.settings, self.name, messages, self._settings(call), self.extra_body]

    def ask(self, call: Call) -> Reply:
        reply = super().ask(call)
        if reply.tool_calls:
            self._lacking[Capability.TOOL_CALLS] = None
        if reply.logprobs:
            self._lacking[Capability.LOGPROBS] = None
        elif call.top is not None and reply.text.strip() and reply.outcome in ("complete", "truncated"):
            self._lacking.setdefault(Capability.LOGPROBS, "it was asked for them, and sent none")
            reply = replace(reply, notes=[*reply.notes, f"{self.name} was asked for log-probabilities, and sent none."])
        return reply

    def fetch(self, call: Call) -> Reply:
        for medium in sorted(call.case.modalities - {"text"}) if self.may_ignore_media else ():
            if self._ignores(medium, call.case):
                raise CaseError(
                    f"{self.name} ignores {medium}: its reply and its count of tokens are the same without any. "
                    f"Serve a model that takes {medium}."
                )
        return self._obtain(call)

    def _obtain(self, call: Call) -> Reply:
        reply = self._attempt(call)
        if isinstance(reply, Fault):
            raise self._verdict(reply, call)
        self._answered, self._failures = True, 0
        return reply

    def _messages_of(self, call: Call) -> list[dict[str, Any]]:
        """Its media are opened and hashed once, for both the cache's key and the request."""
        if (messages := self._messages.get(call)) is None:
            messages = self._messages[call] = messages_of(call.case, self.files)
        return messages

    def _settings(self, call: Call) -> dict[str, Any]:
        settings = {
            "temperature": float(call.temperature),
            "seed": (call.seed + call.draw) % SEEDS if call.temperature else None,
            "max_tokens": None if call.max_new_tokens is None else int(call.max_new_tokens),
            "top": None if call.top is None else min(int(call.top), 20),
            "tools": [dict(tool.get("function", tool)) for tool in call.tools] or None,
            "thinking": self.thinking,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def _attempt(self, call: Call, retry: bool = True) -> Reply | Fault:
        """Concessions are remembered only once they have led to a reply."""
        messages, conceded = self._messages_of(call), set(self._conceded)
        while True:
            settings, made = self._settings(call), []
            for one in self.concessions:
                if one in conceded and (wanted := settings.pop(one.setting, None)) is not None:
                    settings |= one.instead(wanted)
                    made += [one] if settings.get(one.setting) != wanted else []
            request = self.post(messages, settings)
            with self.room:
                body = self.wire.exchange(request, retry)
            if not isinstance(body, Fault):
                break
            if body.kind == "filtered":
                return Reply("", "filtered")
            untried = (one for one in self.concessions if one not in conceded and one.setting in settings)
            demanded = next((one for one in untried if body.says(*one.signs)), None)
            if demanded is None or body.status not in (400, 403, 422):
                return body
            conceded.add(demanded)
        try:
            reply = self.read(body, settings.get("top"))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            return Fault("malformed", first_line(error))
        self._conceded.update(conceded)
        if call.top is not None and "top" not in settings:
            self._lacking.setdefault(Capability.LOGPROBS, "it refuses to give them")
        return replace(reply, notes=reply.notes + [f"{self.name} {one.note}" for one in made])

    def _verdict(self, fault: Fault, call: Call) -> MechdxError:
        if fault.kind == "request" and fault.says(UNSUPPORTED):
            if call.tools and fault.says("tool|function"):
                self._lacking.setdefault(Capability.TOOL_CALLS, f"it refuses tools ({fault})")
                return CaseError(f"{self.name} does not take tools ({fault}).")
            media = sorted(call.case.modalities - {"text"})
            if media and fault.says("image|audio|video|content|modal"):
                named = [medium for medium in media if fault.says(medium)] or media
                return CaseError(f"{self.name} does not take this {' or '.join(named)} ({fault}).")
        if fault.kind == "context":
            return CaseError(self._words(fault))
        if fault.kind in HOPELESS and not self._answered and fault.status != 403:  # a firewall may dislike one prompt
            return RemoteFailure(self._words(fault))
        with self._judging:
            self._failures += 1
            if self._failures >= FAILURES_IN_A_ROW:
                # They may all be about one case. The run stops only if the simplest of calls fails too.
                probe, self._failures = self._attempt(_GREETING, retry=False), 0
                if isinstance(probe, Fault):
                    return RemoteFailure(f"The run stopped after repeated failures. {self._words(probe)}")
        return CallFailed(self._words(fault))

    def _words(self, fault: Fault) -> str:
        remedy = REMEDIES[fault.kind].format(variable=self.key_variable)
        return f"{self.name} at {self.address.shown} {remedy}. ({fault})"

    def _ignores(self, medium: str, case: Case) -> bool:
        """Some servers drop what a model cannot take, and answer as if all were well."""
        with self._probing:
            if medium not in self._ignored:
                slots: list[dict[str, Any]] = [{medium: getattr(case, medium)}, {}]
                shown, blind = (self._obtain(replace(_GREETING, case=Case("Describe this.", **one))) for one in slots)
                self._ignored[medium] = shown == blind and bool(shown.text or shown.reasoning)
            return self._ignored[medium]


def usage_of(prompt: Any, reply: Any) -> dict[str, int]:
    return {name: n for name, n in (("prompt_tokens", prompt), ("reply_tokens", reply)) if isinstance(n, int)}

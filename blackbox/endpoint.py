"""What all services share: learning what one takes, and telling a call's failure from the run's."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from mechdx.core.case import MEDIA, Case
from mechdx.core.errors import CallFailed, CaseError, MechdxError, RemoteFailure, first_line
from mechdx.core.reply import Reply
from mechdx.core.validation import check_option
from mechdx.models.base import Capability
from mechdx.models.catalog import ModelSpec
from mechdx.models.loading import LoadOptions
from mechdx.models.metering import charge_request, record_loss, record_outage
from mechdx.models.protocol import Call

from .address import Address
from .cached_model import FAILURES_IN_A_ROW, SEEDS, CachedModel
from .concessions import OUT_OF_RANGE, USUAL, Conceded, Concession, Response, Settings, conceding, negotiate
from .errors import HOPELESS, REMEDIES, UNSUPPORTED, Fault
from .http_client import Wire
from .messages import messages_of, with_parts

CONCURRENCY = 16
TIMEOUT = 300.0
RETRIES = 8

_SIMPLEST_CALL = Call(Case("Say OK."), max_new_tokens=16)
_CLOCK = {"name": "clock", "description": "Gives the time.", "parameters": {"type": "object", "properties": {}}}
_PROBES = {
    Capability.LOGPROBS: replace(_SIMPLEST_CALL, top=1),
    Capability.TOOL_CALLS: Call(Case("What time is it? Call the clock tool."), max_new_tokens=256, tools=[_CLOCK]),
}


class Endpoint(CachedModel):
    """A model behind an HTTP service. A subclass writes `post` and `read`."""

    files: ClassVar[tuple[str, ...]]
    """The media types that the service reads."""
    concessions: tuple[Concession, ...] = USUAL
    """Each setting's are in order, the mildest first."""
    thinking: Any = None
    """The setting for thinking that is sent, in the service's own form."""
    probes_capabilities = True

    def __init__(self, name: str, address: Address, options: LoadOptions, spec: ModelSpec | None) -> None:
        for option, hint in (("timeout", float), ("thinking", bool), ("extra_body", Mapping)):
            check_option(option, getattr(options, option), hint | None)
        self.timeout = TIMEOUT if options.timeout is None else options.timeout
        if not 0 < self.timeout < 1e9:
            raise MechdxError(f"`timeout` is a number of seconds, above 0; got {self.timeout}.")
        super().__init__(CONCURRENCY if options.concurrency is None else options.concurrency, options.cache)
        self.name = name
        self.address = address
        self.extra_body = dict(options.extra_body or {})
        self.modalities = frozenset(spec.modalities if spec else ("text", *MEDIA))
        self.ahead = self.concurrency // 2
        self.wire = Wire(address, self.timeout, self.concurrency)
        self._conceded: Conceded = {}
        self._accepted_shapes: set[str] = set()
        """The shapes of the requests that have been answered."""
        self._lacking: dict[Capability, str | None] = {Capability.GENERATE: None}
        self._messages: WeakKeyDictionary[Call, list[dict[str, Any]]] = WeakKeyDictionary()
        self._has_answered = False
        self._failures = 0
        """How many calls in a row have failed."""
        self._failure_lock = threading.Lock()
        self._negotiation_lock = threading.Lock()

    @abstractmethod
    def post(self, messages: list[dict[str, Any]], settings: Settings) -> Callable[[], object]:
        """Return a function that sends the request through the SDK."""

    @abstractmethod
    def read(self, body: dict[str, Any], top: int | None) -> Reply:
        """Return the reply in a response's body, with `top` alternatives to each token."""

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

    def identity(self) -> list[Any]:
        return [self.address.shown, self.address.settings, self.name]

    def count_resumed_call(self) -> None:
        charge_request(self)

    def request(self, call: Call) -> Any:
        messages = with_parts(self._messages_of(call), lambda part: [part.medium, part.digest])
        version = [self.cache] if isinstance(self.cache, str) else []
        return [*self.identity(), messages, self._settings(call), self.extra_body, *version]

    def ask(self, call: Call) -> Reply:
        reply = super().ask(call)
        if reply.tool_calls:
            self._lacking[Capability.TOOL_CALLS] = None
        if reply.logprobs:
            self._lacking[Capability.LOGPROBS] = None
        elif "top" in self._settings(call) and reply.text.strip() and reply.outcome in ("complete", "truncated"):
            self._lacking.setdefault(Capability.LOGPROBS, "it was asked for them, and sent none")
            reply = replace(reply, notes=[*reply.notes, f"{self.name} was asked for log-probabilities, and sent none."])
        return reply

    def fetch(self, call: Call) -> Reply:
        reply = self._attempt(call)
        if isinstance(reply, Fault):
            raise self._error_for(reply, call)
        self._has_answered = True
        self._failures = 0
        return reply

    def _messages_of(self, call: Call) -> list[dict[str, Any]]:
        """Return a call's messages. Its media are opened and hashed once, for both the cache's key and the request."""
        if (messages := self._messages.get(call)) is None:
            messages = self._messages[call] = messages_of(call.case, self.files)
        return messages

    def _settings(self, call: Call) -> Settings:
        """Return the settings that a call wants, before any concession."""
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
        """Send a call, and return its reply or its fault. If it is refused, look for settings that are taken."""
        messages = self._messages_of(call)
        wanted = self._settings(call)

        def send(settings: Settings) -> Response:
            request = self.post(messages, settings)
            with self.room:
                return self.wire.exchange(request, retry)

        conceded = self._conceded
        response = send(conceding(wanted, conceded)[0])
        if self._is_negotiable(response, call, conceded):
            with self._negotiation_lock:
                if self._conceded != conceded:  # another call has learnt something meanwhile
                    conceded = self._conceded
                    response = send(conceding(wanted, conceded)[0])
                if self._is_negotiable(response, call, conceded):
                    agreed = negotiate(send, wanted, self.concessions, conceded)
                    if agreed and OUT_OF_RANGE not in agreed[0].values():
                        conceded, response = agreed
                        self._conceded = conceded
        settings, applied = conceding(wanted, conceded)
        reply = self._reply_in(response, settings.get("top"))
        if isinstance(reply, Fault):
            return reply
        if not isinstance(response, Fault):
            self._accepted_shapes.add(self._shape(call, conceded))
        if "top" in wanted and "top" not in settings:
            self._lacking.setdefault(Capability.LOGPROBS, "it refuses to give them")
        notes = [f"{self.name} {concession.note}" for concession in applied if concession.note]
        return replace(reply, notes=reply.notes + sorted(notes))

    def _reply_in(self, response: Response, top: int | None) -> Reply | Fault:
        if isinstance(response, Fault):
            if response.kind in ("filtered", "limit"):
                return Reply("", "filtered" if response.kind == "filtered" else "length")
            return response
        try:
            return self.read(response, top)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            return Fault("malformed", first_line(error))

    def _is_negotiable(self, response: Response, call: Call, conceded: Conceded) -> bool:
        """Return whether other settings might help. A refusal of ones that were taken before is about the case."""
        if not isinstance(response, Fault) or self._shape(call, conceded) in self._accepted_shapes:
            return False
        return response.is_refusal or (response.status == 404 and bool(call.tools))

    def _shape(self, call: Call, conceded: Conceded) -> str:
        """Return a key that is the same for requests with the same kinds of settings and media."""
        settings = conceding(self._settings(call), conceded)[0]
        general = {name: True if name in ("seed", "tools") else value for name, value in settings.items()}
        return repr([sorted(general.items()), sorted(call.case.modalities)])

    def _error_for(self, fault: Fault, call: Call) -> MechdxError:
        """Return the error that a fault amounts to: one that skips the case, fails the call, or stops the run."""
        if fault.kind == "context":
            return CaseError(self._explain(fault))
        if (fault.kind == "request" or fault.status == 404) and (unfit := self._unsupported_input(fault, call)):
            return CaseError(f"{self.name} does not take {unfit} ({fault}).")
        if (
            fault.kind in HOPELESS and not self._has_answered and fault.status != 403
        ):  # a firewall may dislike one prompt
            return self._outage(self._explain(fault))
        if fault.is_outage:
            record_loss(self._explain(fault), interrupted=fault.kind == "quota")
        with self._failure_lock:
            self._failures += 1
            repeated = self._failures >= FAILURES_IN_A_ROW
            # They may all be about one case. The service is at fault only if the simplest of calls fails too.
            if repeated or not fault.is_refusal:
                probe = self._attempt(_SIMPLEST_CALL, retry=False)
                if repeated or isinstance(probe, Reply):
                    self._failures = 0
                if isinstance(probe, Fault) and repeated:
                    return self._outage(f"The run stopped after repeated failures. {self._explain(probe)}")
                if isinstance(probe, Fault):
                    record_loss(self._explain(fault))
        return CallFailed(self._explain(fault))

    def _unsupported_input(self, fault: Fault, call: Call) -> str | None:
        """Return which of a refused call's tools and media is refused even in a greeting."""

        def refuses(name: str, probe: Call) -> bool:
            if fault.says(UNSUPPORTED, name):  # it has said so, which spares the trial
                return True
            refusal = self._attempt(probe)
            refused = isinstance(refusal, Fault) and refusal.kind in ("request", "model")
            return refused and isinstance(self._attempt(_SIMPLEST_CALL), Reply)

        if call.tools and refuses("tool", _PROBES[Capability.TOOL_CALLS]):
            self._lacking.setdefault(Capability.TOOL_CALLS, f"it refuses tools ({fault})")
            return "tools"
        for medium in sorted(call.case.modalities - {"text"}):
            if refuses(
                medium, replace(_SIMPLEST_CALL, case=Case("Describe this.", **{medium: getattr(call.case, medium)}))
            ):
                return f"this {medium}"
        return None

    def _outage(self, reason: str) -> RemoteFailure:
        record_outage(self.wire, reason)
        return RemoteFailure(reason)

    def _explain(self, fault: Fault) -> str:
        remedy = REMEDIES[fault.kind].format(key_advice=self.address.key_advice)
        return f"{self.name} at {self.address.shown} {remedy}. ({fault})"


def usage_of(prompt: Any, reply: Any) -> dict[str, int]:
    """Return those counts of tokens that the service gave."""
    return {name: n for name, n in (("prompt_tokens", prompt), ("reply_tokens", reply)) if isinstance(n, int)}

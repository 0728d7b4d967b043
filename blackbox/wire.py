"""The HTTP client under both SDKs. They do the retrying; this ends it where no retry can help."""

import json
import threading
from collections.abc import Callable
from typing import Any

import httpx2

from mechdx.core.errors import first_line

from .address import redacted
from .faults import Fault, fault_of

_TRIES_TO_FIND = 2
"""At an address that has never answered."""


class Wire(httpx2.Client):
    def __init__(self, timeout: float, concurrency: int) -> None:
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=concurrency)
        super().__init__(timeout=timeout, limits=limits, follow_redirects=True)
        self._seconds, self._reached, self._call = timeout, False, threading.local()

    def exchange(self, request: Callable[[], object], retry: bool = True) -> dict[str, Any] | Fault:
        """The body of the reply to an SDK's request. No SDK error gets out, since one can hold the key."""
        call = self._call
        call.retry, call.tries, call.outcome = retry, 0, None
        try:
            request()
        except Exception as error:
            if call.outcome is None:
                return Fault("request", first_line(error))
        outcome: str | Fault = call.outcome
        if isinstance(outcome, Fault):
            outcome.__context__ = None
            return outcome.with_traceback(None)
        try:
            body = json.loads(redacted(outcome, 16))
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return Fault("malformed", outcome or "an empty body")
        return fault_of(200, outcome) if body.get("error") else body

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        call = self._call
        call.tries += 1
        try:
            response = super().send(request, **options)
            response.read()
        except httpx2.RequestError as error:
            absent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            late = isinstance(error, httpx2.TimeoutException)
            said = f"timed out after {self._seconds:g} seconds" if late and not absent else first_line(error)
            call.outcome = Fault("unreachable" if absent else "passing", said)
            if not call.retry or (absent and not self._reached and call.tries >= _TRIES_TO_FIND):
                raise call.outcome from None
            # Gemini's SDK retries no other error of the connection, not even its being dropped.
            raise httpx2.ConnectError(call.outcome.said, request=request) from None
        self._reached = True
        call.outcome = response.text if response.is_success else fault_of(response.status_code, response.text)
        if not response.is_success and (call.outcome.kind != "passing" or not call.retry):
            raise call.outcome
        return response

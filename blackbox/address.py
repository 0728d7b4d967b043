"""An endpoint's address and key, and keeping the key out of everything else."""

import logging
import re
from base64 import b64encode
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from mechdx.core.errors import MechdxError

_SECRET_NAME = re.compile("key|token|secret|sig|pass|auth|code", re.IGNORECASE)
_LOGGERS = ("httpx", "httpx2", "httpcore2.http11", "openai._base_client", "google_genai._api_client")
_secrets: set[str] = set()


class Address:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise MechdxError("`base_url` is an address that begins with http:// or https://, with its host and port.")
        self.key = (key or "").strip() or None
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise MechdxError("The API key has a line break or another character that no key has. Copy it again.")
        self.host = parts.hostname
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.query = dict(parse_qsl(parts.query))
        self.settings = sorted((name, value) for name, value in self.query.items() if not _SECRET_NAME.search(name))
        """The part of the query that can change a reply."""
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        login = b64encode(f"{user}:{password}".encode()).decode() if user or password else None
        self.headers = {"Authorization": f"Basic {login}"} if login else {}

        hidden = [value for name, value in self.query.items() if _SECRET_NAME.search(name)]
        for secret in filter(None, (self.key, password or user, login, *hidden)):
            _secrets.update((secret, quote(secret, safe=""), quote_plus(secret), secret.replace("/", "\\/")))
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_redact_record)
        self.shown = redacted(self.url, 16)


def redacted(text: str, shortest: int = 4) -> str:
    """Without any key of at least this length. Shorter ones are stand-ins, such as "EMPTY" or "ollama"."""
    for secret in sorted(_secrets, key=len, reverse=True):
        if len(secret) >= shortest:
            text = text.replace(secret, "[key]")
    return text


def _redact_record(record: logging.LogRecord) -> bool:
    """The SDKs log addresses, and the errors that they retry."""
    record.msg, record.args = redacted(record.getMessage()), None
    return True

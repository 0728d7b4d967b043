"""The entry point for Gemini. It imports no SDK until a model is loaded."""

import os
from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.loading import LoadOptions, service_of
from mechdx.core.model import Model

from .address import Address
from .naming import named

_HOST = "generativelanguage.googleapis.com"


def accepts(model: Any) -> bool:
    return service_of(model) == "gemini"


def load(model: Any, options: LoadOptions) -> Model:
    name, spec = named(model, options)
    url = options.base_url or os.environ.get("GOOGLE_GEMINI_BASE_URL") or f"https://{_HOST}"
    address = Address(url, options.api_key or os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY"))
    require_extra("api", "A Gemini model", "google.genai", "httpx2")
    if address.host == _HOST and not (address.key or address.query.get("key")):
        raise MechdxError("Gemini needs a key. Set GEMINI_API_KEY, or pass `api_key`.")
    from .gemini_model import GeminiModel

    return GeminiModel(name, address, options, spec)

"""The entry point for OpenAI and compatible servers. It imports no SDK until a model is loaded."""

import os
from typing import Any

from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.loading import LoadOptions, service_of
from mechdx.core.model import Model

from .address import Address
from .naming import named


def accepts(model: Any) -> bool:
    return service_of(model) == "openai"


def load(model: Any, options: LoadOptions) -> Model:
    name, spec = named(model, options)
    url = options.base_url or os.environ.get("OPENAI_BASE_URL")
    if spec and not url:
        inside = f" For its internals, load {spec.key.removesuffix('-fp8')!r}." * (spec.runs == "endpoint")
        raise MechdxError(f"{spec.key} runs behind an endpoint. Give that server's address as `base_url`.{inside}")
    address = Address(url or "https://api.openai.com/v1", options.api_key or os.environ.get("OPENAI_API_KEY"))
    require_extra("api", "An OpenAI-compatible model", "openai", "httpx2")
    if address.host == "api.openai.com" and not address.key:
        raise MechdxError("OpenAI needs a key. Set OPENAI_API_KEY or pass `api_key`; for another server, `base_url`.")
    from .openai_model import OpenAIModel

    return OpenAIModel(name, address, options, spec)

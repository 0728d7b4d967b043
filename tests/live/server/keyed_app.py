"""NDIF's API. While the file `keys` exists it asks for a key, and its table of keys is empty."""

import os
from pathlib import Path

from ndif.services.api import auth
from ndif.services.api.app import app

__all__ = ["app"]


class NoKeys:
    enabled = (Path(os.environ["MECHDX_LIVE"]) / "keys").exists

    @staticmethod
    async def fetch(*query):
        return []


auth.PostgresProvider = NoKeys

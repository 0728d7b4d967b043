"""Where things that take long to make are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """`MECHDX_CACHE`, or the system's cache folder for this user."""
    return Path(os.environ.get("MECHDX_CACHE") or user_cache_path("mechdx", appauthor=False)).expanduser()

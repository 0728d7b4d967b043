"""What discovery cannot find by itself, as data: ours by model type in `overrides.json`, and the user's `layout`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mechdx.core.errors import MechdxError, first_line, suggest

from .layer_parts import OVERRIDABLE

_KEYS = {
    "root": str,
    "layers": str,
    "head": str,
    "n_heads": int,
    "names": Mapping,
    "attention_layer": int,
    "video_fps": bool,
    "single_video": bool,
}


def override_for(module: Any, given: Any) -> dict[str, Any]:
    """`root` is the part of the model to analyze; `layers` and `head` are paths within it.

    `video_fps`: the processor reads the frame rate from an argument. `single_video`: it takes no lists of them.
    `attention_layer`: where attention to an image is known to be most telling.
    """
    if isinstance(given, str | os.PathLike):
        try:
            given = json.loads(Path(given).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise MechdxError(f"Cannot read the layout in {given} ({first_line(error)}).") from error
    if not isinstance(given or {}, Mapping):
        raise MechdxError(f"`layout` is a dict, or a JSON file of one; got {given!r:.80}.")
    ours = json.loads(Path(__file__).with_name("overrides.json").read_bytes())
    override = {**ours.get(module.config.model_type, {}), **(given or {})}
    for key, value in override.items():
        if key not in _KEYS:
            raise MechdxError(f"A layout has no entry {key!r}.{suggest(key, _KEYS)}")
        if not isinstance(value, _KEYS[key]):
            raise MechdxError(f"A layout's {key!r} is a {_KEYS[key].__name__}; got {value!r:.80}.")

    paths = [path for path, _ in module.named_modules()]
    within = f"{override['root']}." if "root" in override else ""
    for key in override.keys() & {"root", "layers", "head"}:
        if (path := ("" if key == "root" else within) + override[key]) not in paths:
            raise MechdxError(f"The model has no module {path!r}.{suggest(path, paths, list_all=False)}")
    for name, relative in override.get("names", {}).items():
        if name not in OVERRIDABLE:
            raise MechdxError(f"A layout cannot place {name!r}.{suggest(name, OVERRIDABLE)}")
        if not any(path.endswith(f".{relative}") for path in paths):
            raise MechdxError(f"No layer has a module {relative!r}, which the layout gives for {name!r}.")
    return override

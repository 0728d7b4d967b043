"""The options of a case that lists none: two responses to choose between, in its prompt or in its metadata."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from mechdx.diagnosis.columns import Value

_LABEL = re.compile(r"((?:\w+[ _])?)([A-Ha-h12])")
"""A gold answer such as "A", "2" or "model_b": what leads up to its letter, and the letter."""
_COLUMN = re.compile(r"(.+?)[._ ]?((?<![A-Za-z])[A-Ha-h]|[12])")
_HEADING = re.compile(r"^\W{0,4}(?:[^\W\d]+ ){1,4}[(\[]?([A-Ha-h12])[)\]]?(?:'s \w+)?(?:[\]*]{0,2}:|\W*$)", re.M)
"""A line that opens a part, such as "Response A:", "# Output (b)" or "[The Start of Assistant A's Answer]"."""


def implied_options(gold: str, question: str, fields: Mapping[str, Value]) -> dict[str, str]:
    """Return texts by label, spelled as the gold answer is; empty unless it is the label of one of several parts."""
    if not (label := _LABEL.fullmatch(gold)):
        return {}
    families: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, value in fields.items():
        if isinstance(value, str) and (column := _COLUMN.fullmatch(name)):
            families[column[1]][column[2].lower()] = value
    headings = list(_HEADING.finditer(question))
    for heading, following in zip(headings, [*headings[1:], None], strict=False):
        text = question[heading.end() : following and following.start()].strip()
        # The last part runs on into the request, which is a paragraph of its own.
        text = text if following else text.rpartition("\n\n")[0] or text
        families[""][heading[1].lower()] = max(families[""].get(heading[1].lower(), ""), text, key=len)
    for parts in sorted(families.values(), key=lambda parts: -sum(map(len, parts.values()))):
        keys = "".join(sorted(parts))
        if len(keys) > 1 and label[2].lower() in parts and (keys == "12" or "abcdefgh".startswith(keys)):
            return {label[1] + (key.upper() if label[2].isupper() else key): parts[key] for key in keys}
    return {}

"""What `mechdx check` found, as text."""

from typing import Any


def inspection_text(inspection: dict[str, Any]) -> str:
    """Return what `Model.inspect` gives, laid out for a terminal."""
    lines = [", ".join(f"{name}={value}" for name, value in inspection["model"].items() if value is not None)]
    lines += _stack_lines(inspection)
    lines += ["", f"Capabilities: {_listed(inspection['capabilities'])}", "", "Analyzers"]
    lines += [
        f"  {key:27}{'will run' if why is None else f'will not run: {why}'}"
        for key, why in inspection["analyzers"].items()
    ]
    for name, stack in inspection["stacks"].items():
        lines += ["", f"The stack {name!r}"]
        if isinstance(stack, str):
            lines.append(f"  {stack}")
            continue
        takes_stack = [key for key, why in stack["analyzers"].items() if why is None]
        lines += [*_stack_lines(stack), "", f"Analyzers that will run with stack={name!r}: {_listed(takes_stack)}"]
    return "\n".join(lines)


def _stack_lines(inspection: dict[str, Any]) -> list[str]:
    """Return one stack's layout and levels."""
    lines = ["", "Layout"]
    lines += [f"  {name:14}{_listed(value)}" for name, value in inspection["layout"].items() if value]
    for group in inspection["layer_groups"]:
        lines += ["", f"  Layers {_layer_range(group['layers'])} ({group['kind']})"]
        lines += [f"    {name:16}{place}" for name, place in group["names"].items()]
    for medium, checks in inspection["levels"].items():
        lines += ["", f"Levels, with {medium}"]
        if isinstance(checks, str):
            lines.append(f"  {checks}")
            continue
        for check in checks:
            gap = "" if check["difference"] is None else f"{check['difference']:.1e}"
            reason = "" if check["passed"] else check["detail"]
            lines.append(f"  {check['name']:27}{'yes' if check['passed'] else 'NO':5}{gap:9}{reason}".rstrip())
        lines.append(f"  (differences from the native logits; the limit is {checks[0]['tolerance']:.1e})")
    return lines


def _listed(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name} {item}" for name, item in value.items()]
    return ", ".join(value) if isinstance(value, list) else str(value)


def _layer_range(layers: list[int]) -> str:
    unbroken = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]} to {layers[-1]}" if unbroken else ", ".join(map(str, layers))

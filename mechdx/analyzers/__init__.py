"""One question a file, in a folder for each family. Every registered class is here by name: `analyzers.CausalTrace`."""

from typing import TYPE_CHECKING, Any

from mechdx.core import registry

if TYPE_CHECKING:
    from mechdx.analyzers.patching.attention_knockout import AttentionKnockout as AttentionKnockout
    from mechdx.analyzers.patching.attention_sensitivity import AttentionSensitivity as AttentionSensitivity
    from mechdx.analyzers.patching.attention_temperature import AttentionTemperature as AttentionTemperature
    from mechdx.analyzers.patching.attribution_patching import AttributionPatching as AttributionPatching
    from mechdx.analyzers.patching.causal_trace import CausalTrace as CausalTrace
    from mechdx.analyzers.patching.circuit import Circuit as Circuit
    from mechdx.analyzers.patching.path_patching import PathPatching as PathPatching
    from mechdx.analyzers.steering.direction import Direction as Direction


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        for analyzer in registry.analyzers:
            if analyzer.__name__ == name:
                return analyzer
    raise AttributeError(f"module 'mechdx.analyzers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [analyzer.__name__ for analyzer in registry.analyzers]

"""One question a file, in a folder for each family. Every registered class is here by name: `analyzers.CausalTrace`."""

from typing import TYPE_CHECKING, Any

from mechdx.core import registry

if TYPE_CHECKING:
    from mechdx.analyzers.attention.attention import Attention as Attention
    from mechdx.analyzers.attention.attention_rollout import AttentionRollout as AttentionRollout
    from mechdx.analyzers.attention.attention_sink import AttentionSink as AttentionSink
    from mechdx.analyzers.attention.relative_attention import RelativeAttention as RelativeAttention
    from mechdx.analyzers.attribution.generic_attention import GenericAttention as GenericAttention
    from mechdx.analyzers.attribution.gradcam import Gradcam as Gradcam
    from mechdx.analyzers.geometry.cka import Cka as Cka
    from mechdx.analyzers.geometry.linear_probe import LinearProbe as LinearProbe
    from mechdx.analyzers.hallucination.opera import Opera as Opera
    from mechdx.analyzers.hallucination.vcd import Vcd as Vcd
    from mechdx.analyzers.lens.embed_lens import EmbedLens as EmbedLens
    from mechdx.analyzers.lens.head_attribution import HeadAttribution as HeadAttribution
    from mechdx.analyzers.lens.layer_contrast import LayerContrast as LayerContrast
    from mechdx.analyzers.lens.logit_lens import LogitLens as LogitLens
    from mechdx.analyzers.lens.patchscope import Patchscope as Patchscope
    from mechdx.analyzers.lens.tuned_lens import TunedLens as TunedLens
    from mechdx.analyzers.patching.attention_knockout import AttentionKnockout as AttentionKnockout
    from mechdx.analyzers.patching.attention_sensitivity import AttentionSensitivity as AttentionSensitivity
    from mechdx.analyzers.patching.attention_temperature import AttentionTemperature as AttentionTemperature
    from mechdx.analyzers.patching.attribution_patching import AttributionPatching as AttributionPatching
    from mechdx.analyzers.patching.causal_trace import CausalTrace as CausalTrace
    from mechdx.analyzers.patching.circuit import Circuit as Circuit
    from mechdx.analyzers.patching.path_patching import PathPatching as PathPatching
    from mechdx.analyzers.steering.direction import Direction as Direction
    from mechdx.analyzers.uncertainty.token_entropy import TokenEntropy as TokenEntropy


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        for analyzer in registry.analyzers:
            if analyzer.__name__ == name:
                return analyzer
    raise AttributeError(f"module 'mechdx.analyzers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [analyzer.__name__ for analyzer in registry.analyzers]

"""The analyzers, in a folder for each family. Each registered class is here by name, as `analyzers.CausalTrace`."""

from typing import TYPE_CHECKING, Any

from mechdx.analyzers.base import registry

if TYPE_CHECKING:
    from mechdx.analyzers.agent.counterfactual import Counterfactual as Counterfactual
    from mechdx.analyzers.agent.first_error_judge import FirstErrorJudge as FirstErrorJudge
    from mechdx.analyzers.agent.ignored_obs import IgnoredObs as IgnoredObs
    from mechdx.analyzers.agent.loop_detect import LoopDetect as LoopDetect
    from mechdx.analyzers.agent.reliability_probe import ReliabilityProbe as ReliabilityProbe
    from mechdx.analyzers.agent.tool_shap import ToolShap as ToolShap
    from mechdx.analyzers.agent.trajectory_rubric import TrajectoryRubric as TrajectoryRubric
    from mechdx.analyzers.attention.attention import Attention as Attention
    from mechdx.analyzers.attention.attention_rollout import AttentionRollout as AttentionRollout
    from mechdx.analyzers.attention.attention_sink import AttentionSink as AttentionSink
    from mechdx.analyzers.attention.relative_attention import RelativeAttention as RelativeAttention
    from mechdx.analyzers.attribution.generic_attention import GenericAttention as GenericAttention
    from mechdx.analyzers.attribution.gradcam import Gradcam as Gradcam
    from mechdx.analyzers.geometry.cka import Cka as Cka
    from mechdx.analyzers.geometry.linear_probe import LinearProbe as LinearProbe
    from mechdx.analyzers.hallucination.chair import Chair as Chair
    from mechdx.analyzers.hallucination.opera import Opera as Opera
    from mechdx.analyzers.hallucination.pope import Pope as Pope
    from mechdx.analyzers.hallucination.selfcheck_consistency import SelfcheckConsistency as SelfcheckConsistency
    from mechdx.analyzers.hallucination.vcd import Vcd as Vcd
    from mechdx.analyzers.judging.question import Question as Question
    from mechdx.analyzers.lens.embed_lens import EmbedLens as EmbedLens
    from mechdx.analyzers.lens.head_attribution import HeadAttribution as HeadAttribution
    from mechdx.analyzers.lens.layer_contrast import LayerContrast as LayerContrast
    from mechdx.analyzers.lens.logit_lens import LogitLens as LogitLens
    from mechdx.analyzers.lens.patchscope import Patchscope as Patchscope
    from mechdx.analyzers.lens.top_examples import TopExamples as TopExamples
    from mechdx.analyzers.lens.tuned_lens import TunedLens as TunedLens
    from mechdx.analyzers.patching.attention_knockout import AttentionKnockout as AttentionKnockout
    from mechdx.analyzers.patching.attention_sensitivity import AttentionSensitivity as AttentionSensitivity
    from mechdx.analyzers.patching.attention_temperature import AttentionTemperature as AttentionTemperature
    from mechdx.analyzers.patching.attribution_graph import AttributionGraph as AttributionGraph
    from mechdx.analyzers.patching.attribution_patching import AttributionPatching as AttributionPatching
    from mechdx.analyzers.patching.causal_trace import CausalTrace as CausalTrace
    from mechdx.analyzers.patching.circuit import Circuit as Circuit
    from mechdx.analyzers.patching.path_patching import PathPatching as PathPatching
    from mechdx.analyzers.perturbation.context_shap import ContextShap as ContextShap
    from mechdx.analyzers.perturbation.cot_faithfulness import CotFaithfulness as CotFaithfulness
    from mechdx.analyzers.perturbation.format_sensitivity import FormatSensitivity as FormatSensitivity
    from mechdx.analyzers.perturbation.mm_shap import MmShap as MmShap
    from mechdx.analyzers.perturbation.modality_ablation import ModalityAblation as ModalityAblation
    from mechdx.analyzers.perturbation.perturbation_battery import PerturbationBattery as PerturbationBattery
    from mechdx.analyzers.perturbation.prompt_contrast import PromptContrast as PromptContrast
    from mechdx.analyzers.perturbation.rise import Rise as Rise
    from mechdx.analyzers.perturbation.vl_shap import VlShap as VlShap
    from mechdx.analyzers.reasoning.answer_extraction_audit import AnswerExtractionAudit as AnswerExtractionAudit
    from mechdx.analyzers.reasoning.arith_audit import ArithAudit as ArithAudit
    from mechdx.analyzers.reasoning.contamination_score import ContaminationScore as ContaminationScore
    from mechdx.analyzers.reasoning.knowledge_reasoning_split import KnowledgeReasoningSplit as KnowledgeReasoningSplit
    from mechdx.analyzers.reasoning.self_repair import SelfRepair as SelfRepair
    from mechdx.analyzers.reasoning.step_rollout_value import StepRolloutValue as StepRolloutValue
    from mechdx.analyzers.reasoning.termination_audit import TerminationAudit as TerminationAudit
    from mechdx.analyzers.steering.direction import Direction as Direction
    from mechdx.analyzers.steering.subspace import Subspace as Subspace
    from mechdx.analyzers.uncertainty.calibration import Calibration as Calibration
    from mechdx.analyzers.uncertainty.coverage_verification_gap import (
        CoverageVerificationGap as CoverageVerificationGap,
    )
    from mechdx.analyzers.uncertainty.logprob_entropy import LogprobEntropy as LogprobEntropy
    from mechdx.analyzers.uncertainty.self_consistency import SelfConsistency as SelfConsistency
    from mechdx.analyzers.uncertainty.token_entropy import TokenEntropy as TokenEntropy
    from mechdx.analyzers.uncertainty.verbalized_confidence import VerbalizedConfidence as VerbalizedConfidence


def __getattr__(name: str) -> Any:
    if name[:1].isupper():
        for analyzer in registry.analyzers:
            if analyzer.__name__ == name:
                return analyzer
    raise AttributeError(f"module 'mechdx.analyzers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [analyzer.__name__ for analyzer in registry.analyzers]

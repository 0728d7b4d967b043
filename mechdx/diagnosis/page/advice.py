"""What to try about a finding when no remedy was confirmed. The page calls these suggestions, since none was tested."""

from __future__ import annotations

from mechdx.analyzers.base.leads import DISTRACTED, FOLLOWS_ORDER, MEMORIZED
from mechdx.diagnosis.hypotheses.where.prompt_features import RETRIEVAL
from mechdx.diagnosis.records import Finding

_BY_REASON = {
    "misgraded": "Correct the grader, and grade these replies again. The model is right in them.",
    "cut off": "Allow longer replies, and run the cases that were cut off again.",
    "looping": "Against loops, try a repetition penalty, or sampling in place of greedy decoding.",
    "no answer": "Ask for the final answer in a fixed form, and check that no stop sequence ends the reply early.",
    "filtered": "Check the service's content filter, and run these cases again.",
    "refused": "Read the refusals. If the requests are legitimate, say so in the system prompt.",
    "empty": "Check the service and the limit on tokens, and run these cases again.",
}
_BY_CAUSE = {
    FOLLOWS_ORDER: "Ask each question with its options in several orders, and take the most frequent answer.",
    DISTRACTED: "Tell the model that the prompt may hold irrelevant details, or take them out before it is asked.",
    MEMORIZED: "Evaluate on new questions. The score on these may overstate what the model can do.",
}
_BY_ANALYZER = {
    "arith_audit": "Give the model a calculator or a code tool, or have it do one operation at a time.",
    "loop_detect": "Stop the agent when a call and its result repeat, and tell it to try another way.",
    "ignored_obs": "Make tool errors say what to change, and tell the agent to act on them before it goes on.",
    "slices": "Read some of these failures beside cases that pass, and report this kind of case on its own. "
    "Then add worked examples or training data of this kind.",
}
_CHECK_CALLS = (
    "Compare the marked calls with the task. Where the agent breaks a rule, enforce it in the tool, or have the agent "
    "check each call that changes something before it makes it."
)
_CHECK_COPY = "Have the model, or a program, check the answer item by item against the input before it is given."
_BY_RULE = {
    "consensus": "Have someone check the right answers of these questions. Correct or drop those that are wrong.",
    "criteria": "Check these requirements with a program, and ask the model again when a reply breaks one.",
    "actions": _CHECK_CALLS,
    "calls": _CHECK_CALLS,
    "stray_number": "Have the model list the given quantities first, and say which of them it needs.",
    "switch": "Report the two kinds of case apart, since their errors cancel out in a total. Then add examples in "
    "which the favoured option is wrong.",
    "declines": "Read the replies that decline. If the questions can be answered, say so in the prompt.",
    "substitution": "Add examples that tell these answers apart, or correct them after the model has replied.",
    "edit": _CHECK_COPY,
    "placed edit": _CHECK_COPY,
}
"""By a rule's `relation`, if it has one, or else its `kind`."""
_RETRIEVAL_MISS = (
    "Improve the retrieval before the model: fetch more passages, or rank them better. And tell the model to say so "
    "when its passages lack the answer."
)
_OTHERWISE = "Read the marked cases. Then add an instruction or a worked example that addresses this mistake."


def what_to_do(finding: Finding) -> str:
    """Return a suggestion that follows from a confirmed finding."""
    rule = finding.rule or {}
    if (rule.get("name"), rule.get("under")) == (RETRIEVAL, 1):
        return _RETRIEVAL_MISS
    reasons = finding.details.get("reasons", ())[:2]  # the commonest come first
    return (
        " ".join(_BY_REASON[reason] for reason in reasons if reason in _BY_REASON)
        or _BY_CAUSE.get(finding.cause)
        or _BY_RULE.get(rule.get("relation") or rule.get("kind", ""))
        or _BY_ANALYZER.get(finding.analyzer, _OTHERWISE)
    )

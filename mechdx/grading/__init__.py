"""The one grader: what a reply answers, and whether that is right. Nothing here imports torch or sympy."""

from mechdx.grading.confidence import stated_confidence
from mechdx.grading.extraction import extract, yes_no
from mechdx.grading.labels import grade, same_answer
from mechdx.grading.objects import CaptionObjects, Mention, caption_objects, mentions
from mechdx.grading.spans import Extracted

__all__ = [
    "CaptionObjects",
    "Extracted",
    "Mention",
    "caption_objects",
    "extract",
    "grade",
    "mentions",
    "same_answer",
    "stated_confidence",
    "yes_no",
]

"""A model's stacks: its lists of layers that each work on one sequence of positions."""

from enum import StrEnum

STACK_NAMES = ("decoder", "encoder", "vision", "audio")
STACK_OF = {"text": "encoder", "image": "vision", "video": "vision", "audio": "audio"}
"""The name of the encoder or tower that takes each medium."""


def is_called(stack: str, name: str) -> bool:
    """Return whether a user's `name` can mean this stack. An encoder of pictures or sound is "encoder" too."""
    return name == stack or (name == "encoder" and stack != "decoder")


class StackKind(StrEnum):
    """How a stack leads to the model's answer. It decides which questions can be asked of it."""

    DECODER = "decoder"
    """A decoder-only model's. Each position predicts the next token."""
    CROSS_DECODER = "cross_decoder"
    """An encoder-decoder's. It predicts the next token too, and reads the prompt through cross-attention."""
    MASKED = "masked"
    """A masked model's. The mask's position predicts the token that stands there."""
    CLASSIFIER = "classifier"
    """The head pools its positions, and predicts a label."""
    INNER = "inner"
    """An encoder or a tower that feeds a decoder. None of its positions holds the answer."""

    @property
    def gives_one_answer(self) -> bool:
        """Whether the answer is a single token or label, and no reply is written."""
        return self in (StackKind.MASKED, StackKind.CLASSIFIER)

    @property
    def output(self) -> str:
        """What findings call one of the model's outputs."""
        return "label" if self == StackKind.CLASSIFIER else "token"


DESCRIPTIONS = {
    StackKind.DECODER: "the decoder of a decoder-only model",
    StackKind.CROSS_DECODER: "the decoder of an encoder-decoder",
    StackKind.MASKED: "a masked model",
    StackKind.CLASSIFIER: "a classifier",
    StackKind.INNER: "an encoder or a tower that feeds a decoder",
}

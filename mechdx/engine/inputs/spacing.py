"""The space between a prompt and the answer that follows it."""


def after_prompt(text: str, reply: str) -> str:
    """Return a reply as a model would write it after `text`: logs and people leave out its leading space."""
    return " " + reply if reply[:1].strip() and usual_gaps(text, reply) == [" "] else reply


def usual_gaps(text: str, answer: str) -> list[str]:
    """Return what may stand between `text` and `answer`, the likeliest first.

    After a word comes a space, and after white space none. After anything else either may be meant.
    """
    last, opening = text[-1:], answer.lstrip(" ")[:1]
    if not last:
        return ["", " "]
    if last.isspace():
        return [""]
    if (last.isascii() and last.isalpha() and opening.isalnum()) or (last in ".,:;!?" and opening.isalpha()):
        return [" "]
    return ["", " "] if last.isdigit() and opening.isdigit() else [" ", ""]

"""Errors that a user can cause, and the wording that they share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class MechdxError(Exception):
    """Base of every error that a user can cause. Its message names the cause and the remedy."""


class CaseError(MechdxError):
    """One case cannot be used. An analyzer skips it, with this as the reason, and runs the rest."""


class CallFailed(MechdxError):
    """One call to a model failed, after any retries. Its case ends as an error, and the rest go on."""


class CheckFailed(MechdxError):
    """An intervention did not pass the native-logit check on this model, so it is refused."""


class MissingName(MechdxError, AttributeError):
    """A model or a layer has no such name. Being an AttributeError too, it lets `hasattr` answer."""


class RemoteFailure(MechdxError):
    """A server could not be reached, or would not run a job. A run keeps the cases that it has finished."""


class LimitReached(RemoteFailure):
    """A run has sent as many requests as it may."""


class JobTimeout(RemoteFailure):
    """A job outlasted the server's time limit."""


def suggest(word: object, known: Iterable[str], *, list_all: bool = True) -> str:
    """Return a sentence, with its leading space, that points from a mistyped word to the known ones."""
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(str(word).lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[close[0]]!r}?" if close else ""
    if list_all and by_lower:
        hint += f" Choose from: {', '.join(by_lower.values())}."
    return hint


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise, naming the extra to install, unless all of `modules` can be imported."""
    missing = [module for module in modules if not _importable(module)]
    if missing:
        raise MechdxError(
            f"{purpose} needs the '{extra}' extra, mechdx[{extra}] (missing: {', '.join(missing)}). "
            f'In a clone of mechdx, run: pip install ".[{extra}]"'
        )


def _importable(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def first_line(error: BaseException) -> str:
    """Return another library's error, cut down to what fits inside one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def message_of(error: Exception) -> str:
    """Return the message of one of our errors in full, or the first line of another library's."""
    return str(error) if isinstance(error, MechdxError) else first_line(error)


def isolated(error: Exception) -> Exception:
    """Return an error as one case's outcome. One that is about the model or the options is raised, to end the run."""
    if isinstance(error, MechdxError) and not isinstance(error, CaseError | CallFailed):
        raise error
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)  # its frames would keep the failed batch's tensors alive

"""The native-logit check, from outside: what has been proved of a model, and what follows from a failure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from functools import partial, wraps
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from mechdx.core.errors import CheckFailed, first_line
from mechdx.core.formatting import abridged_list
from mechdx.core.journal import Check, Journal
from mechdx.core.sites import NAMES
from mechdx.engine.base import EngineModel
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.jobs import OutOfMemory
from mechdx.engine.probe_inputs import TEXT
from mechdx.engine.prompt_passes import first_cut
from mechdx.engine.worker.checks.generation import verify_steps
from mechdx.engine.worker.checks.run import logit_fingerprint, verify, verify_padding
from mechdx.engine.worker.sweep.run import SHORTCUTS, difference, offered_shortcuts
from mechdx.engine.worker.types import CheckSettings, ModelInputs, Verdict
from mechdx.engine.worker.verdicts import out_of_memory, refused

P = ParamSpec("P")
R = TypeVar("R")

_UNCHANGED = 1e-6
_REMEDIES = dict.fromkeys(("attention", "edges", "gradients"), ("Try `causal_trace` or `path_patching`",))
_REMEDIES["attend"] = ("`Attend` needs sdpa or eager attention",)
_TOWERS_FALLBACK = "The media were encoded again for each call: the numbers are exact"
_STEP_FALLBACKS = {
    "cached_steps": "Each token took a whole pass",
    "padded_steps": "Prompts were not batched",
    "joined_rows": "No reply joined a running batch, and no prefix was shared",
    "shared_prefix": "Each prompt was computed whole",
}


def _in_one_state(method: Callable[Concatenate[Checks, P], R]) -> Callable[Concatenate[Checks, P], R]:
    """Decorate a method to look for a change of the model once, at its start, so that its verdicts are of one state."""

    @wraps(method)
    def held(checks: Checks, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with checks._model.live.in_use():
            return method(checks, *args, **kwargs)

    return held


class Checks:
    """Verdicts, remembered for each dtype, device, attention implementation and kind of input.

    They are kept with the opened model, so they go when the user's model changes.
    """

    def __init__(self, model: EngineModel) -> None:
        self._model = model
        self._needed: list[str] = []
        self._edited_caveats: tuple[str, ...] = ()
        self._dictionaries: tuple[str, ...] = ()

    @property
    def _facts(self) -> dict[tuple[str, ...], Any]:
        """What checks have found out on the way, by the check's name and the input's media."""
        return self._own_table("facts")

    @property
    def _forward_verdicts(self) -> dict[tuple[Any, ...], dict[str, Verdict]]:
        """For each setup, the verdicts on the model's own forward."""
        return self._model.live.opened.proofs.setdefault("forward_verdicts", {})

    @property
    def _verdicts(self) -> dict[tuple[Any, ...], dict[str, Check]]:
        """For each setup and kind of input, the checks by name."""
        return self._own_table("verdicts")

    @property
    def _probe_logits(self) -> dict[tuple[Any, ...], tuple[ModelInputs, Tensor]]:
        """For a model with the user's own code on it, the first probe of each kind and the logits that it gave."""
        return self._model.live.opened.proofs.setdefault("probe_logits", {})

    def needing(self, names: Sequence[str], caveats: Sequence[str]) -> Checks:
        """Return a view of the same verdicts for an edited model, whose every run also rests on the names it edits."""
        view = copy(self)
        view._needed = list(dict.fromkeys(names))
        view._edited_caveats = tuple(caveats)
        return view

    @property
    def model(self) -> EngineModel:
        """The model that is checked, which has no edits."""
        return self._model

    def spliced(self, model: EngineModel, digests: Sequence[str]) -> Checks:
        """Return a view that checks `model`, which has the dictionaries of these digests and no edits."""
        view = copy(self)
        view._model = model
        view._dictionaries = tuple(digests)
        return view

    def _own_table(self, name: str) -> dict[Any, Any]:
        """Return a table of proofs. A spliced model's starts as a copy of the plain one's, and gains its `features`."""
        proofs = self._model.live.opened.proofs
        key = " ".join((name, *self._dictionaries))
        if key not in proofs:
            proofs[key] = deepcopy(proofs.get(name, {}))
        return proofs[key]

    def known(self) -> list[Check]:
        """Return the checks made so far, for the model as it is now."""
        setup = self._model.setup
        return [check for key, checks in self._verdicts.items() if key[0] == setup for check in checks.values()]

    @_in_one_state
    def of(self, example: Encoded, names: Sequence[str]) -> dict[str, Check]:
        """Return the checks for this kind of input, after running those of `names` that have no verdict yet."""
        try:
            return self._of(example, names)
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error):
                raise
            raise OutOfMemory(
                f"Memory ran out even for one case at a time. Use a shorter input, or 16 bits. ({first_line(error)})"
            ) from error

    def _of(self, example: Encoded, names: Sequence[str]) -> dict[str, Check]:
        checks = self._checks_for(example)
        if unchecked := [name for name in dict.fromkeys([*self._needed, *names]) if _has_to_run(name, checks)]:
            for name, verdict in self._verify(example, unchecked, is_first=not checks).items():
                checks[name] = _as_check(name, example, verdict)
        for name in self._needed:
            self.require(checks[name], *_REMEDIES.get(name, ("Edit another site",)))
        return checks

    def _verify(self, example: Encoded, names: list[str], is_first: bool) -> dict[str, Verdict]:
        """Run the named checks. The first time for a kind of input, the model's own forward is checked too."""
        model = self._model
        examples = self._probe_inputs(example)
        with model.in_use():
            probe = [model.inputs([encoded]) for encoded in examples]
        first_medium = next(iter(example.media.values()), None)
        settings: CheckSettings = {
            **model.settings(),
            "media_sites": model.media_sites(examples[:1]),
            "focus": first_medium[len(first_medium) // 2] if first_medium else None,
        }
        if example.media and ("reinjection", *example.media) not in self._facts:
            names = [*names, "reinjection"]
        verdicts: dict[str, Verdict] = model.execute(verify, probe, names, settings)
        self._facts.update({(name, *example.media): verdict.get("found") for name, verdict in verdicts.items()})
        verdicts.pop("reinjection", None)

        on_forward = {}
        if is_first:
            if model.live.user_code():
                self._probe_logits[self._key(example)] = (probe[0], model.execute(logit_fingerprint, probe[0]))
            on_forward = model.check_forward(probe[0], verdicts["decoder_entry"]["tolerance"])
        all_on_forward = self._forward_verdicts.setdefault(model.setup, {})
        all_on_forward.update(on_forward)
        if failures := [verdict for verdict in all_on_forward.values() if not verdict["passed"]]:
            verdicts = dict.fromkeys(verdicts, failures[0])  # nothing can be proved against a wrong forward
        return verdicts | on_forward

    @_in_one_state
    def found(self, example: Encoded, name: str) -> Any:
        """Return what a check found out on the way, or raise if it fails."""
        self.require(self.of(example, [name])[name])
        return self._facts[name, *example.media]

    @_in_one_state
    def reinjected(self, example: Encoded) -> list[int]:
        """Return the layers before which the model adds this kind of input's media features again."""
        self.of(example, ["resid_pre"])
        return self._facts.get(("reinjection", *example.media)) or []

    def tolerance(self, example: Encoded) -> float:
        """Return the tolerance that this kind of input was checked at."""
        return self.of(example, ["resid_pre"])["resid_pre"].tolerance

    @_in_one_state
    def refusal(self, check: Check, remedy: str = "Use a name or component that passes") -> str | None:
        """Return the message that refuses a result which rests on a failed check; None if it passed."""
        if check.passed:
            return None
        on_forward = self._forward_verdicts.get(self._model.setup, {}).values()
        remedy = next((verdict["advice"] for verdict in on_forward if "advice" in verdict), remedy)
        hooked = list(self._model.live.user_code())
        precision = ", or load the model in float32" if self._model.half else ""
        message = (
            f"Refused on {self._model.name}, since the result could not be trusted. "
            f"The native-logit check of {check}. {remedy}{precision}."
        )
        if hooked:
            message += f" The cause may be your own hook or `forward` on {abridged_list(hooked)}."
        return message

    def require(self, check: Check, *remedy: str) -> None:
        """Raise `CheckFailed` unless the check has passed."""
        if message := self.refusal(check, *remedy):
            raise CheckFailed(message)

    @_in_one_state
    def before_sweep(
        self, example: Encoded, swept: Sequence[str], shortcuts: bool, journal: Journal, others: Sequence[str] = ()
    ) -> list[str]:
        """Return the shortcuts that pass at every name that is `swept`. Refuse a name, or any of `others`, that fails.

        All the checks go in the journal.
        """
        names = list(dict.fromkeys(["resid_pre", *swept, *others, *self._needed]))
        journal.announce("checking against the native logits")
        self._recheck_user_code(example)
        checks = self.of(example, [*names, *(f"sweep:{site}" for site in swept)] if shortcuts else names)
        journal.announce("")
        for name in names:
            self.require(checks[name], *_REMEDIES.get(name, ()))
        caveats = self._edited_caveats or self._model.caveats
        for caveat in (*caveats, *self._hidden_by_user_code(list(dict.fromkeys([*swept, *others])))):
            journal.caveat(caveat)
        tried = {
            name: [checks.get(name) or checks.get(f"{name}:{site}") for site in swept]
            for name in offered_shortcuts(self._model.layout)
            if shortcuts
        }
        relied_on = [checks.get(name) for name in (*self._forward_verdicts[self._model.setup], *names)]
        journal.checks.update({check.name: check for check in chain(relied_on, *tried.values()) if check})
        _note_shortcut(checks.get("tower_outputs"), _TOWERS_FALLBACK, journal)
        for name, at_sites in tried.items():
            if failed := next((check for check in at_sites if check and not check.passed), None):
                fallback = "the plain path, one whole forward a site" if name == SHORTCUTS[0] else "a path without it"
                journal.caveat(
                    f"The shortcut {failed}. The sweep fell back to {fallback}: "
                    "the numbers are exact, it was only slower."
                )
        return [name for name, at_sites in tried.items() if all(check and check.passed for check in at_sites)]

    @_in_one_state
    def before_generation(self, example: Encoded, journal: Journal, several: bool = False) -> list[str]:
        """Return the shortcuts of generation that pass on this kind of input. All go in the journal.

        Those that save nothing on a single reply are tried only for `several`.
        """
        self._recheck_user_code(example)
        model = self._model
        checks = self.of(example, ["resid_pre"])
        if reason := model.layout.get("whole_inputs"):
            verdict: Verdict = {**refused(reason), "tolerance": self.tolerance(example)}
            checks["cached_steps"] = _as_check("cached_steps", example, verdict)
        if model.stack_kind.gives_one_answer:  # there are no steps, and inputs of one shape share a batch
            return ["padded_steps"] if self.check_padding([example, example]).passed else []
        journal.checks.update({checks[name].name: checks[name] for name in self._needed})
        _note_shortcut(checks.get("tower_outputs"), _TOWERS_FALLBACK, journal)
        wanted = self._step_shortcuts(example, several)
        passed = self._passing_steps(example, wanted, journal)
        if several and passed == ["cached_steps"] and "padded_steps" not in wanted:
            return self._passing_steps(example, ["cached_steps", "padded_steps"], journal)
        return passed

    def _step_shortcuts(self, example: Encoded, several: bool) -> list[str]:
        """Return the shortcuts of generation to try. Each rests on those before it."""
        layout = self._model.layout
        if "stack" in layout or layout["sandbox"]:
            return ["cached_steps", "padded_steps"]
        # A prompt with media is run alone and then joins the others, so that each picture is encoded once.
        names = ["cached_steps"] if example.media else ["cached_steps", "padded_steps"]
        if not several:
            return names
        # The user's code may take a pass for a whole prompt, and do so on some inputs alone.
        has_user_code = "whole_calls" in layout or self._model.live.user_code()
        return [*names, "joined_rows"] if has_user_code else [*names, "joined_rows", "shared_prefix"]

    def _passing_steps(self, example: Encoded, names: list[str], journal: Journal) -> list[str]:
        """Return `names` up to the first whose check fails."""
        checks = self._checks_for(example)
        passed: list[str] = []
        for name in names:
            if name not in checks:
                journal.announce("checking generation against whole passes")
                self._verify_steps(example, [name for name in names if name not in checks])
                journal.announce("")
            if not _note_shortcut(checks[name], f"{_STEP_FALLBACKS[name]}: the replies are the same", journal):
                break
            passed.append(name)
        return passed

    def _verify_steps(self, example: Encoded, names: list[str]) -> None:
        model = self._model
        filler = list(dict.fromkeys(model.encoder.continuation("", TEXT)))[:3]
        alone, _ = self._probe_inputs(example)
        cut = first_cut(alone) + 1 if alone.media else len(alone) // 2
        if cut > len(alone) and "stack" not in model.layout:
            alone = alone.followed_by(filler)
        alone, longer = model.encoder.unequal_probes(alone, filler)
        is_padded = "padded_steps" in names or not example.media
        probe = {
            "alone": model.inputs([alone]),
            "padded": model.inputs([longer, alone] if is_padded else [alone]),
            "tokens": filler,
            "cut": min(cut, len(alone)),
        }
        for name, verdict in model.execute(verify_steps, probe, names, self.tolerance(example)).items():
            self._facts[name, *example.media] = verdict.get("found")
            self._checks_for(example)[name] = _as_check(name, example, verdict)

    @_in_one_state
    def check_padding(self, batch: Sequence[Encoded]) -> Check:
        """Return the check that a prompt keeps its logits when it is padded to the length of a longer one."""
        by_stack = [partial(_length_in, index) for index in range(len(batch[0].all_ids))]
        checked = [self._check_padding(min(batch, key=length), max(batch, key=length)) for length in by_stack]
        return min(checked, key=lambda check: check.passed)

    def _check_padding(self, shortest: Encoded, longest: Encoded) -> Check:
        padded = [len(short) < len(long) for short, long in zip(shortest.all_ids, longest.all_ids, strict=True)]
        name = "padding" if padded == [True] else f"padding {padded}"
        checks = self._checks_for(shortest)
        if name not in checks:
            inputs = (self._model.inputs([shortest]), self._model.inputs([shortest, longest]))
            settings = {**self._model.settings(), "tolerance": self.tolerance(shortest)}
            checks[name] = _as_check("padding", shortest, self._model.execute(verify_padding, *inputs, settings))
        return checks[name]

    def _checks_for(self, example: Encoded) -> dict[str, Check]:
        return self._verdicts.setdefault(self._key(example), {})

    def _key(self, example: Encoded) -> tuple[Any, ...]:
        return (self._model.setup, *example.media)

    def _recheck_user_code(self, example: Encoded) -> None:
        """Reopen the model if its probe gives other logits than before, since a hook can read a switch we cannot see.

        This is done once a call, and only for a model with the user's own code on it.
        """
        live = self._model.live
        key = self._key(example)
        if key in self._probe_logits and ("rechecked", key) not in live.remembered:
            inputs, logits = self._probe_logits[key]
            if not float(difference(self._model.execute(logit_fingerprint, inputs), logits)) <= _UNCHANGED:
                live.reopen()
        live.remembered["rechecked", key] = True

    def _hidden_by_user_code(self, names: Sequence[str]) -> list[str]:
        """Return a caveat for each layer that lacks one of `names` and has code of the user's own on it."""
        hooked = list(self._model.live.user_code()) if self._probe_logits else []
        reasons = []
        for index, layer in enumerate(self._model.layout["layers"]):
            within = [path for path in hooked if f"{path}.".startswith(f"{layer['path']}.")]
            missing = [f"`{name}`" for name in names if name in NAMES and name not in layer["sites"]]
            if within and missing:
                reasons.append(
                    f"Layer {index} has no {' or '.join(missing)}, so its values there are NaN. The cause may be "
                    f"your own hook or `forward` on {abridged_list(within)}."
                )
        return reasons

    def _probe_inputs(self, example: Encoded) -> tuple[Encoded, Encoded]:
        """Return the user's input, at a length that suits a probe, and one that differs from it."""
        encoder = self._model.encoder
        return encoder.probes(example, encoder.continuation("", TEXT))


def _note_shortcut(check: Check | None, fallback: str, journal: Journal) -> bool:
    """Put a shortcut's check in the journal, with a caveat if it failed. Return whether it was made and passed."""
    if check is None:
        return False
    journal.checks[check.name] = check
    if not check.passed:
        journal.caveat(f"The shortcut {check}. {fallback}, it was only slower.")
    return check.passed


def _length_in(stack: int, encoded: Encoded) -> int:
    return len(encoded.all_ids[stack])


def _has_to_run(name: str, checks: dict[str, Check]) -> bool:
    """Return whether a check has no verdict among `checks`, and could still pass.

    "sweep:SITE" asks for all the shortcuts at a site, whose verdicts are kept under their own names.
    """
    if name in checks or name.replace("sweep", SHORTCUTS[1]) in checks:
        return False
    if not name.startswith("sweep:"):
        return True
    return all(checks[basis].passed for basis in (name.removeprefix("sweep:"), SHORTCUTS[0]) if basis in checks)


def _as_check(name: str, example: Encoded, verdict: Verdict) -> Check:
    """Return a worker's verdict as a result records it, named after its site and the input's media."""
    name, _, site = name.partition(":")
    words = [name, f"at {site}"] if site else [name]
    words += [f"with {medium}" for medium in example.media]
    gap = verdict["difference"]
    detail = verdict["detail"]
    if gap is not None and not math.isfinite(gap):
        gap = None
        detail += ", as some values are not finite"
    return Check(
        name=" ".join(words), passed=verdict["passed"], difference=gap, tolerance=verdict["tolerance"], detail=detail
    )

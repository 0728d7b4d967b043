"""The code that runs beside the model, and must be able to travel to an NDIF server as source.

So it holds plain functions only, which take and return dicts, lists and tensors, and name nothing but torch,
nnsight, the standard library and each other. No classes, no einops, no torch hooks, no imports inside functions,
no annotated inner functions; other modules' functions are imported by name; modules are called inside a trace.

Every function starts from `root`, the nnsight model, and `layout`, an adapter's account of where things are:

    decoder, embed, head        module paths
    final, after_decoder        the modules between the last layer and the head; those of them outside the decoder
    decoder_args                the names of the decoder's positional parameters
    scale, softcap              what happens to the head's output
    keeps_logits                whether the model takes `logits_to_keep`, and applies it after the decoder
    layers                      a list of {path, kind, arity, mixer, mlp, sites, sums}

A layer's `sites` maps each standard name, in the order of execution, to {name, path, at}. `at` is "input", "output",
"qkv" or "attention"; `op` names an operation in the module's source. `heads` splits the last axis, `scale` multiplies
the value, `flat` marks one with batch and position on one axis, and `in_place` one that a skip connection shares.
Names that start with "_" are not for users. `sums` gives, by name, an identity that the check holds it to.
"""

from typing import Any


def _let_anyio_coexist() -> None:
    """nnsight gives every object a `save` method, and anyio refuses attribute sets with unannotated members."""
    try:
        from anyio import TypedAttributeSet
    except ImportError:
        return
    TypedAttributeSet.__annotations__ = {**TypedAttributeSet.__annotations__, "save": Any}


_let_anyio_coexist()

Spec = dict[str, Any]

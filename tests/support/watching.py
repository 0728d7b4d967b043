"""Watching every torch call: for the largest tensor made, and for the moments that a GPU would be waited for."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_WAITS = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "__bool__", "__float__", "__int__"}


class Watch(TorchFunctionMode):
    """What is computed from a weight counts as on the device. Copies back in a row, with no work between, wait once."""

    def __init__(self):
        super().__init__()
        self.there, self.queued, self.waits, self.largest = WeakIdKeyDictionary(), False, 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        made = [one for one in tree_leaves(out) if isinstance(one, torch.Tensor)]
        self.largest = max([self.largest, *(one.untyped_storage().nbytes() for one in made if not one.is_meta)])
        given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        if not any(isinstance(one, torch.nn.Parameter) or one in self.there for one in given):
            return out
        if function.__name__ in _WAITS or (function.__name__ == "to" and args[1:2] == ("cpu",)):
            self.waits, self.queued = self.waits + self.queued, False
            return out.clone() if isinstance(out, torch.Tensor) else out
        if function.__name__ in ("__getitem__", "__setitem__") and args[0] in self.there:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(one, list | range) for one in indices):  # they are copied over, and that waits
                self.waits, self.queued = self.waits + self.queued, False
        storages = {one.untyped_storage().data_ptr() for one in given}
        self.queued |= any(one.untyped_storage().data_ptr() not in storages for one in made)
        self.there.update(dict.fromkeys(made))
        return out


class WeightUses(TorchFunctionMode):
    """Counts the `rows` that linear layers and convolutions with these weights are given. It is no hook."""

    def __init__(self, weights):
        super().__init__()
        self.weights, self.rows = set(map(id, weights)), 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("linear", "conv")) and len(args) > 1 and id(args[1]) in self.weights:
            self.rows += len(args[0])
        return function(*args, **kwargs or {})

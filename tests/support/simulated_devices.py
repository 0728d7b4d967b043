"""Two simulated accelerators, "sim:0" and "sim:1". They compute on the CPU, under CUDA's and Apple's rules.

An operation may not mix devices, except for CPU scalars and CPU indices. A tensor has to come to the CPU before NumPy
sees it. There is no float64. With TF32 turned on, matrix products keep 10 bits of their operands.

Importing this module registers a torch backend, which cannot be undone: import it only in a process of its own.
"""

import torch
from accelerate import dispatch_model
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

BACKEND = "sim"
FIRST, SECOND = f"{BACKEND}:0", f"{BACKEND}:1"

_setup_privateuseone_for_python_backend(BACKEND)
getattr(torch, BACKEND).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.autograd.set_multithreading_enabled(False)  # autograd has no worker threads for a backend written in Python
torch.accelerator.empty_cache = lambda: None  # nor has it an allocator; accelerate calls this as it places weights

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
CROSSING = (aten.copy_, aten._has_compatible_shallow_copy_type)
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
)


class SimulatedTensor(torch.Tensor):
    """A tensor that reports a simulated device, and keeps its numbers in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        if host.dtype == torch.float64:
            raise TypeError(f"{device} has no float64")
        geometry = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=device, **geometry)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return simulate(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def tolist(self):
        return self.host.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} has to be copied to the CPU before NumPy can have it")
        return self.host.numpy(force=True)

    def follow_host(self):
        """Take on the shape that an operation in place, such as `unsqueeze_`, has given `host`."""
        host = self.host
        if (self.shape, self.stride()) != (host.shape, host.stride()):
            with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
                self.as_strided_(host.shape, host.stride(), host.storage_offset())
        return self


def simulate(operation, *args, **kwargs):
    """Run an ATen operation on the CPU, if an accelerator would accept its operands."""
    device = result_device(operation, args, kwargs)
    if device.type == BACKEND and kwargs.get("generator") is not None:
        raise RuntimeError(f"A CPU generator cannot draw numbers on {device}")
    operands = {id(leaf.host): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, SimulatedTensor)}
    args, kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.host, (args, kwargs))
    if operation.overloadpacket in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = (*args[:-2], *map(as_tf32, args[-2:]))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")

    def placed(result):
        if operation._schema.is_mutable and id(result) in operands:
            return operands[id(result)].follow_host()
        return SimulatedTensor(result, device) if device.type == BACKEND else result

    return tree_map_only(torch.Tensor, placed, operation(*args, **kwargs))


def as_tf32(matrix):
    return (matrix.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def result_device(operation, args, kwargs):
    """Where an operation's result lies. Operands that may not be mixed raise."""
    if operation.overloadpacket in CROSSING:
        return args[0].device
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    exempt = [tensor for tensor in tensors if tensor.ndim == 0]
    if operation.overloadpacket in INDEXING:
        exempt = [*args[1], *(tensor for tensor in exempt if tensor is not args[0])]
    free = {id(tensor) for tensor in exempt if tensor is not None and tensor.is_cpu}
    devices = {tensor.device for tensor in tensors if id(tensor) not in free}
    if len(devices) > 1:
        raise RuntimeError(f"{operation} mixes the devices {sorted(map(str, devices))}")
    asked = kwargs.get("device")
    if asked is None:
        return devices.pop()
    return torch.device(BACKEND, asked.index or 0) if asked.type == BACKEND else asked


class BuiltOnTheCpu(TorchFunctionMode):
    """torch turns Python numbers into tensors below the dispatcher. So those are built on the CPU, and then moved."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], torch.Tensor):
            device, numbers = kwargs.pop("device", None), tree_map_only(SimulatedTensor, torch.Tensor.cpu, args)
            return function(*numbers, **kwargs).to(device)
        if not (args and isinstance(args[0], SimulatedTensor)):
            return function(*args, **kwargs)
        tensor, *rest = args
        if function is torch.Tensor.new_tensor:
            return torch.tensor(rest[0], dtype=kwargs.get("dtype", tensor.dtype)).to(tensor.device)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            rest[0] = tuple(map(as_index, rest[0])) if isinstance(rest[0], tuple) else as_index(rest[0])
            if rest[1:] and not isinstance(rest[1], torch.Tensor):
                rest[1] = torch.tensor(rest[1], dtype=tensor.dtype).to(tensor.device)
        if function in (torch.conv1d, torch.conv2d, torch.conv3d):  # torch chooses their kernels by device
            result_device(aten.convolution.default, args, kwargs)
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            return function(*args, **kwargs).to(tensor.device)
        return function(tensor, *rest, **kwargs)


def as_index(index):
    if isinstance(index, list | range):
        return torch.tensor(list(index)) if index else torch.zeros(0, dtype=torch.long)
    return index


library = torch.library.Library("aten", "IMPL")
for factory in FACTORIES:
    library.impl(factory, lambda *args, _factory=factory, **kwargs: simulate(_factory, *args, **kwargs), "PrivateUse1")
BuiltOnTheCpu().__enter__()


def move(module, device):
    """`module.to(device)`, which cannot swap a parameter's data for a subclass's."""
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False):
            setattr(part, name, torch.nn.Parameter(weight.detach().to(device), weight.requires_grad))
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, buffer.to(device))
    return module


def spread(module):
    """Lay a model out as `device_map="auto"` does on two GPUs, with accelerate's own hooks.

    The decoder's later layers, and all that follows them, are on the second device. So is the head, unless it is tied.
    """
    decoder = next(name for name, part in module.named_modules() if part is module.get_decoder())
    layers = next(name for name, part in module.get_decoder().named_children() if isinstance(part, torch.nn.ModuleList))
    stack = module.get_submodule(f"{decoder}.{layers}")
    middle, head = f"{decoder}.{layers}.{len(stack) // 2}", module.get_output_embeddings()
    tied = head.weight is module.get_input_embeddings().weight
    device_map, device = {}, FIRST
    for name, part in module.named_modules():
        if middle.startswith(f"{name}.") or not name or any(name.startswith(f"{placed}.") for placed in device_map):
            continue
        device = SECOND if name == middle else device
        device_map[name] = FIRST if part is head and tied else device
    for name, device in device_map.items():
        move(module.get_submodule(name), device)
    return dispatch_model(module, device_map, skip_keys=module._skip_keys_device_placement)

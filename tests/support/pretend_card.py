"""Host memory that keeps a GPU's rules, for the faults that plain CPU tensors hide.

Its tensors say that they are on "cuda" or "npu", mix with no other device, and begin as junk. Its
graphs run nothing until they are replayed, and refuse to wait for the host. Kernels run in the
interpreter. It has no streams and no timing, so it can show no race, and its tensors have no
addresses.
"""

import contextlib
import sys
import warnings
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider.ops.cuda import graphs, interpreter

aten = torch.ops.aten
HOST = torch.device("cpu")
MEMORY = 1 << 24
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
INDEXING = {aten.index, aten.index_put_}  # the indices may be on the host
NOT_ON_AN_NPU = {torch.float64, torch.uint64, torch.complex64, torch.float8_e4m3fn}
GRID_LIMITS = (2**31 - 1, 65535, 65535)
_torch_to, _torch_tensor = torch.Tensor.to, torch.tensor


class OnCard(torch.Tensor):
    """Only Python takes it for a GPU's, as PyTorch's CPU build can make no such tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = None, None, False

    def __new__(cls, memory, device):
        layout = (memory.shape, memory.stride(), memory.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=memory.dtype)
        tensor.memory, tensor.device, tensor.is_cuda = memory, device, device.type == "cuda"
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments, keywords=None):
        raise RuntimeError("the pretend card serves only the thread that installed it")

    def cpu(self):
        return self.to(HOST)

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=self.device)


def _to(x, *arguments, copy=False, non_blocking=False, **keywords):
    if arguments and isinstance(arguments[0], torch.Tensor):
        arguments = (arguments[0].device, arguments[0].dtype)
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **keywords)
    if device in (None, x.device):
        return _torch_to(x, dtype or x.dtype, copy=copy, memory_format=layout)
    return torch.empty(x.shape, dtype=dtype or x.dtype, device=device).copy_(x)


def _tensor(data, device=None, **keywords):
    return _torch_tensor(data, **keywords).to(device)


def in_memory(values):
    return tree_map_only(OnCard, lambda tensor: tensor.memory, values)


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def spoil(memory):
    """NaN in every type of float, and -1 in integers."""
    memory.untyped_storage().fill_(0xFF)


class Stream(NamedTuple):
    device: torch.device


class Event:
    def __init__(self, enable_timing=False):
        self.record = self.synchronize = lambda *_: None
        self.elapsed_time = lambda end: 1.0


class Graph:
    card = None

    def __init__(self):
        self._work = []

    def capture_begin(self, pool, capture_error_mode):
        assert self.card.capture is None
        self.card.capture = self._work

    def capture_end(self):
        self.card.capture = None
        if not self._work:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)

    def replay(self):
        with _disable_current_modes():
            for work in self._work:
                work()


class Card(TorchDispatchMode):
    """Two of them, in fact."""

    def __init__(self, kind):
        super().__init__()
        self.capture = None  # the work of the graph that is being captured
        self.current = torch.device(kind, 0)
        self.warming_up = False  # a pass on the capturing stream, whose kernels need not run

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or PyTorch would import its compiler here, amid the patches

    def __torch_dispatch__(self, op, types, arguments, keywords=None):
        keywords, kind = dict(keywords or {}), op.overloadpacket
        given = tensors_in((arguments, keywords))
        target = keywords.get("device", HOST)
        if given and target == HOST:
            target = given[0].device
        if target.type == self.current.type and target.index is None:
            target = self.current
        if target.type != self.current.type and not any(isinstance(each, OnCard) for each in given):
            return op(*arguments, **keywords)
        # A scalar on the host goes with any device.
        read = [] if kind in ALLOCATIONS else [x for x in given if not x.is_cpu or x.dim()]
        if kind in INDEXING:
            read = [x for x in read if not (x.is_cpu and any(x is i for i in arguments[1]))]
        if kind is not aten.copy_ and len({target, *(x.device for x in read)}) > 1:
            raise RuntimeError(f"{op} mixes {target} and {[x.device for x in read]}")
        if "device" in keywords:
            keywords["device"] = HOST
        plain_arguments, plain_keywords = in_memory((arguments, keywords))
        run = partial(_multiply if op is aten.mm.dtype else op, *plain_arguments, **plain_keywords)
        if self.capture is not None and (target == HOST or any(x.is_cpu for x in given)):
            raise RuntimeError(f"{op} involves the host while a graph is being captured")
        if op._schema.is_mutable:
            self._enqueue(run)
            return keywords.get("out", arguments[0])
        result = run()
        if not tensors_in(result) and self.capture is not None:
            raise RuntimeError(f"{op} waits for the card while a graph is being captured")
        if kind in ALLOCATIONS:
            self._enqueue(partial(spoil, result))
        elif self.capture is not None and not op.is_view and op is not aten._unsafe_view.default:
            self.capture.append(lambda: result.copy_(run()))
        if target == HOST:
            return result
        if target.type == "npu" and {x.dtype for x in tensors_in(result)} & NOT_ON_AN_NPU:
            raise RuntimeError(f"{op} gives a type that an NPU lacks")
        return tree_map_only(torch.Tensor, lambda memory: OnCard(memory, target), result)

    def launch(self, kernel, *arguments, grid, warmup, **constants):
        devices = {tensor.device for tensor in tensors_in(arguments)}
        assert devices == {self.current}, f"{kernel.__name__} on {self.current} reads {devices}"
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS))
        if self.current.type == "npu":
            assert constants.pop("block_batching_factor") == 1 and "num_warps" not in constants
        run = partial(interpreter.run, kernel, grid, *in_memory(arguments), **constants)
        if self.capture is not None or not self.warming_up:
            with _disable_current_modes():
                self._enqueue(run)

    def _enqueue(self, work):
        if self.capture is None:
            work()
        else:
            self.capture.append(work)


def _multiply(a, b, dtype):
    return (a.float() @ b.float()).to(dtype)


def _load_torch_npu():
    """PyTorch cannot forget a kind of device, so this is for a process of its own. `torch.npu`
    gets only names that torch_npu 2.13 has."""
    if "torch_npu" not in sys.modules:
        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", ModuleType("torch.npu"))
        for name in ("torch_npu", "triton.backends.ascend"):
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__spec__ = ModuleSpec(name, None)
        sys.modules["torch_npu"]._C = None
    return torch.npu


@contextlib.contextmanager
def installed(kind="cuda", name="pretend"):
    module = torch.cuda if kind == "cuda" else _load_torch_npu()
    card = Card(kind)
    properties = SimpleNamespace(name=name, total_memory=MEMORY)
    runtime = {
        "_lazy_init": lambda: None,
        "device_count": lambda: 2,
        "get_device_name": lambda device: name,
        "get_device_properties": lambda device: properties,
        "mem_get_info": lambda device: (MEMORY, MEMORY),
        "max_memory_allocated": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "device": partial(patch.object, card, "current"),
        "stream": lambda stream: patch.object(card, "warming_up", True),
        "Stream": Stream,
        "Event": Event,
    }
    idle = "current_stream synchronize graph_pool_handle empty_cache reset_peak_memory_stats"
    runtime |= dict.fromkeys(idle.split(), MagicMock())
    if kind == "cuda":
        vars(properties).update(major=8, minor=0, multi_processor_count=1)
        runtime |= {"CUDAGraph": Graph}
    else:
        vars(properties).update(cube_core_num=1, vector_core_num=2)
        runtime |= {"NPUGraph": Graph, "config": SimpleNamespace(), "set_device": MagicMock()}
    with contextlib.ExitStack() as stack:
        for context in (
            patch.multiple(module, create=kind == "npu", **runtime),
            patch.object(triton.JITFunction, "run", lambda *given, **k: card.launch(*given, **k)),
            patch.object(torch.Tensor, "to", _to),
            patch.object(torch, "tensor", _tensor),
            patch.object(Graph, "card", card),
            patch.object(graphs, "_borrow", lambda tensor, native: tensor),
            card,
        ):
            stack.enter_context(context)
        yield card

"""A pretend CUDA: real CPU tensors whose storages carry a GPU's number, under CUDA's rules for mixing devices.

The scripts take their `cuda` branches on it, and it notes where the host would wait for the GPU. Compiled functions
run eagerly, and FlashAttention is stood in for by its contract. A copy on a side stream leaves rubbish in its
target until the main stream waits for it. A graph replays the kernels that it captured. It counts
its tensors' memory, and has no NCCL.
"""

import contextlib
import functools
import sys
import threading
import types
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nibbletune.devices import fusion
from nibbletune.kernels import attention_kernels

aten, TensorBase = torch.ops.aten, torch._C.TensorBase
_real_device = TensorBase.device.__get__
_FACTORIES = "empty zeros ones full arange linspace randn rand eye empty_like zeros_like ones_like full_like"
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
_READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.allclose, aten.is_nonzero}
_OPTIMIZING = {aten._fused_adamw_, aten._foreach_add_}  # torch groups their tensors by device, and here sees only one.
SHARED_MEMORY = {70: 98304, 75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448}


def properties(capability):
    return types.SimpleNamespace(
        name=f"sm{capability}",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=108,
        total_memory=24 << 30,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        gcnArchName="",
        L2_cache_size=40 << 20,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
    )


class _Kernel(threading.local):
    running = False  # Inside a kernel, tensors are what they really are.


_kernel = _Kernel()


class _Ledger:
    current = None

    def __init__(self, limit):
        self.limit, self.held, self.peak, self.sizes = limit, 0, 0, {}

    def note(self, storage):
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._freed, id(storage))
        size = 0 if getattr(storage, "gpu", None) is None else storage.nbytes()
        growth, self.sizes[id(storage)] = size - self.sizes.get(id(storage), 0), size
        self.held += growth
        if growth > 0 and self.held > self.limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.peak = max(self.peak, self.held)

    def _freed(self, key):
        self.held -= self.sizes.pop(key)


class _Stream:
    def __init__(self):
        self.pending, self.done, self.has_waited = [], 0, False

    def record_event(self):
        self.has_waited = False
        return self.done + len(self.pending), self

    def wait_event(self, event):
        copies, stream = event
        while stream.done < copies:
            (target, source), stream.done = stream.pending.pop(0), stream.done + 1
            assert target.untyped_storage().nbytes(), "a copy's target was freed before it ran"
            target.copy_(source, non_blocking=True)

    def wait_stream(self, stream):
        self.has_waited = True


class _Graph:
    """Runs the same kernels on the same tensors again, with no Python between them."""

    def __init__(self):
        self.kernels, self.overwritten = [], []

    def replay(self):
        self.cuda.replays += 1
        with mock.patch.object(_kernel, "running", True), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self.kernels:
                again = _STAND_INS.get(function, function)(*args, **kwargs)
                for target, values in zip(_tensors([result]), _tensors([again]), strict=True):
                    if target.data_ptr() != values.data_ptr():
                        target.copy_(values)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None) if tensor.is_cpu else None


def _put(tensor, gpu):
    if tensor.is_cpu:
        tensor.untyped_storage().gpu = gpu
        if _Ledger.current:
            _Ledger.current.note(tensor.untyped_storage())
    return tensor


def _as_device(device):
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _gpu_named(device):
    return (device.index or 0) if device.type == "cuda" else None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu):
        ctx.source = _gpu_of(tensor)
        return _put(tensor.clone(), gpu)

    @staticmethod
    def backward(ctx, gradient):
        return _put(gradient.clone(), ctx.source), None


class PretendCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # The file and line of each.
        self.side_stream = None
        self.capturing = None
        self.replays = 0

    @contextlib.contextmanager
    def capture(self, graph, pool, capture_error_mode):
        """Kernels are noted, and what they wrote to tensors from outside is undone: a capture runs nothing."""
        graph.cuda = self
        try:
            with mock.patch.object(self, "capturing", graph):
                yield
        finally:
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)

    @contextlib.contextmanager
    def on_stream(self, stream):
        with mock.patch.object(self, "side_stream", stream):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _kernel.running:
            return function(*args, **kwargs)
        if self.side_stream and function is aten.copy_.default and args[2:] == (True,):
            assert self.side_stream.has_waited, "a copy would overtake the main stream's work"
            self.side_stream.pending.append(args[:2])
            return args[0].fill_(3.0)
        gpu = self._check(function, args, kwargs)
        _kernel.running = True
        try:
            if self.capturing and function._schema.is_mutable:
                self.capturing.overwritten += [(x, _put(x.clone(), _gpu_of(x))) for x in _tensors(args[:1])]
            result = _STAND_INS.get(function, function)(*args, **kwargs)
        finally:
            _kernel.running = False
        if self.capturing and gpu is not None and not function.is_view:
            self.capturing.kernels.append((function, args, kwargs, result))
        if gpu is not None:
            for tensor in _tensors([result]):
                _put(tensor, gpu)
        return result

    def _check(self, function, args, kwargs):
        """Raises as CUDA would, and returns the GPU of the result."""
        tensors = [x for x in _tensors([*args, *kwargs.values()]) if not x.is_meta]
        places = {gpu for x in tensors if (gpu := _gpu_of(x)) is not None or x.ndim}  # A CPU scalar mixes with all.
        if function.overloadpacket in _OPTIMIZING:
            return None
        if function is aten.copy_.default:
            if len(places) > 1 and None in places and not (len(args) > 2 and args[2]):
                self._wait()
            return _gpu_of(args[0])
        if function in _INDEXING and _gpu_of(args[0]) is not None and places <= {None, _gpu_of(args[0])}:
            if any(index is not None and (index.dtype == torch.bool or _gpu_of(index) is None) for index in args[1]):
                self._wait()
            return _gpu_of(args[0])
        # For one_hot, topk's gradient and a split's unused parts, torch makes zeros in C++, where it sees only the CPU.
        if function in (aten.scatter_.value, aten.scatter.src, aten.cat.default) and len(places) == 2:
            on_cpu = [x for x in tensors if _gpu_of(x) is None]
            places -= set() if any(x.any() for x in on_cpu) else {None}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got {places}")
        gpu = next(iter(places), None)
        if gpu is not None and function.overloadpacket in _READING:
            self._wait()
        return gpu

    def _wait(self):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename:
            frame = frame.f_back
        self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def _to(self, tensor, *args, **kwargs):
        if _kernel.running:
            return TensorBase.to(tensor, *args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device = kwargs.pop("device", None)
        if args and not isinstance(args[0], torch.dtype):
            device, *args = args
        if device is None:
            return TensorBase.to(tensor, *args, **kwargs)
        if (device := _as_device(device)).type == "meta":
            return TensorBase.to(tensor, device, *args, **kwargs)
        converted, gpu = TensorBase.to(tensor, "cpu", *args, **kwargs), _gpu_named(device)
        if gpu == _gpu_of(tensor):
            return converted
        if None in (gpu, _gpu_of(tensor)) and (self.capturing or not kwargs.get("non_blocking")):
            self._wait()
        return _Move.apply(converted, gpu)

    def _factory(self, real, copies_from_host=False):
        @functools.wraps(real)
        def make(*args, pin_memory=False, **kwargs):
            if _kernel.running or kwargs.get("device") is None or _as_device(kwargs["device"]).type == "meta":
                return real(*args, **kwargs)
            gpu = _gpu_named(_as_device(kwargs["device"]))
            if copies_from_host and gpu is not None:
                self._wait()
            return _put(real(*args, **kwargs | {"device": "cpu"}), gpu)

        return make

    def _tensor_methods(self):
        def is_cuda(tensor):
            return not _kernel.running and _gpu_of(tensor) is not None

        def numpy(tensor, **options):
            if is_cuda(tensor):
                raise TypeError("can't convert a cuda tensor to numpy")
            return TensorBase.numpy(tensor, **options)

        def tolist(tensor):
            if is_cuda(tensor):
                self._wait()
            return TensorBase.tolist(tensor)

        return {
            "device": property(lambda x: torch.device("cuda", _gpu_of(x)) if is_cuda(x) else _real_device(x)),
            "is_cuda": property(is_cuda),
            "to": lambda tensor, *args, **kwargs: self._to(tensor, *args, **kwargs),
            "cpu": lambda tensor: self._to(tensor, "cpu"),
            "numpy": numpy,
            "tolist": tolist,
            "new_tensor": lambda x, data, **options: torch.tensor(
                data, **{"dtype": x.dtype, "device": x.device} | options
            ),
        }


def _flash_scores(query, key, scale, is_causal, window):
    """One sequence, as FlashAttention documents it: heads share keys, and masks align at the bottom right."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * (scale or query.shape[2] ** -0.5)
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    left, right = (torch.inf if size < 0 else size for size in window)
    return scores.masked_fill((behind > left) | (-behind > (0 if is_causal else right)), -torch.inf)


def _sequences(query_edges, key_edges, most_queries, most_keys):
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert query_edges.diff().max() <= most_queries and key_edges.diff().max() <= most_keys
    return [
        [slice(*edges[i : i + 2].tolist()) for edges in (query_edges, key_edges)] for i in range(len(key_edges) - 1)
    ]


def _varlen(query, key, value, query_edges, key_edges, most_q, most_k, is_causal=False, scale=None, window=None, *_):
    output, value = torch.empty_like(query), value.repeat_interleave(query.shape[1] // key.shape[1], 1).float()
    for q, k in _sequences(query_edges, key_edges, most_q, most_k):
        weights = _flash_scores(query[q], key[k], scale, is_causal, window).softmax(2)
        output[q] = torch.einsum("hqk,khd->qhd", weights, value[k])
    return output, torch.empty(query.shape[1], len(query)), torch.empty(2)


def _varlen_backward(dout, query, key, value, out, lse, q_edges, k_edges, most_q, most_k, is_causal, rng, *rest):
    (scale, window), group = rest, query.shape[1] // key.shape[1]
    dquery, dkey, dvalue = map(torch.zeros_like, (query, key, value))
    for q, k in _sequences(q_edges, k_edges, most_q, most_k):
        weights, do = _flash_scores(query[q], key[k], scale, is_causal, window).softmax(2), dout[q].float()
        keys, values = (x[k].repeat_interleave(group, 1).float() for x in (key, value))
        dweights = torch.einsum("qhd,khd->hqk", do, values)
        dscores = weights * (dweights - (weights * dweights).sum(2, keepdim=True)) * (scale or query.shape[2] ** -0.5)
        dquery[q] = torch.einsum("hqk,khd->qhd", dscores, keys)
        dkey[k] = torch.einsum("hqk,qhd->khd", dscores, query[q].float()).unflatten(1, (-1, group)).sum(2)
        dvalue[k] = torch.einsum("hqk,qhd->khd", weights, do).unflatten(1, (-1, group)).sum(2)
    return dquery, dkey, dvalue


def _in_float32(product):
    """As tensor cores add. Most CPUs are also many times slower in half precision."""

    def multiply(*operands, **factors):
        assert len({operand.dtype for operand in operands}) == 1, "a product's operands must have one type"
        return product(*(operand.float() for operand in operands), **factors).to(operands[0].dtype)

    return multiply


_STAND_INS = {
    aten.bmm.dtype: lambda first, second, dtype: torch.bmm(first.to(dtype), second.to(dtype)),
    aten.mm.default: _in_float32(torch.mm),
    aten.addmm_.default: lambda out, *operands, **factors: out.copy_(
        _in_float32(torch.addmm)(out, *operands, **factors)
    ),
    torch.ops.torch_attn._varlen_attn.default: _varlen,
    torch.ops.torch_attn._varlen_attn_backward.default: _varlen_backward,
}


def _flex(query, key, value, score_mod, mask, scale, enable_gqa):
    """Flex attention's contract, which includes that it skips the tiles that the mask does not list."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    places = torch.arange(query.shape[2], device=query.device)
    by_query, by_key = (
        indices[0, 0].argsort() < counts[0, 0, :, None]
        for counts, indices in ((mask.kv_num_blocks, mask.kv_indices), (mask.q_num_blocks, mask.q_indices))
    )
    listed = (by_query & by_key.T).repeat_interleave(128, 0).repeat_interleave(128, 1)
    with torch.autocast("cuda", enabled=False):
        scores = score_mod(query.float() @ key.float().mT * (scale or query.shape[3] ** -0.5), 0, 0, None, None)
        scores = scores.masked_fill(~(listed & mask.mask_mod(0, 0, places[:, None], places)), -torch.inf)
        return (scores.softmax(3) @ value.float()).to(query.dtype)


def _on_cpu(function):
    """For autocast's functions, which take a device's type first."""
    return lambda kind="cpu", *args, **kwargs: function("cpu" if kind == "cuda" else kind, *args, **kwargs)


@contextlib.contextmanager
def cards(count=1, capability=89, memory=None):
    """With `memory`, a card has that many bytes, and `ledger` knows their peak."""
    cuda, card, start_autocast = PretendCuda(), properties(capability), torch.autocast.__init__
    cuda.ledger, resize = memory and _Ledger(memory), torch.UntypedStorage.resize_
    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": count,
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
        "get_device_capability": (card.major, card.minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "mem_get_info": (memory or card.total_memory,) * 2,
        "memory_reserved": 0,
        "max_memory_allocated": 1,
        "current_stream": _Stream(),
        "is_current_stream_capturing": False,
        **dict.fromkeys(
            (
                "empty_cache",
                "reset_peak_memory_stats",
                "synchronize",
                "manual_seed_all",
                "seed_all",
                "get_rng_state",
                "set_rng_state",
            )
        ),
    }

    def has_flash_kernel(params):
        return card.major >= 8 and params.query.dtype != torch.float32 and params.query.shape[-1] <= 256

    def resized(storage, size):
        resize(storage, size)
        if cuda.ledger:
            cuda.ledger.note(storage)

    def autocast(self, device_type, *args, **kwargs):
        start_autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    with (
        mock.patch.multiple(torch.Tensor, **cuda._tensor_methods()),
        mock.patch.multiple(
            torch,
            **{name: cuda._factory(getattr(torch, name)) for name in _FACTORIES.split()},
            tensor=cuda._factory(torch.tensor, copies_from_host=True),
            is_autocast_enabled=_on_cpu(torch.is_autocast_enabled),
            get_autocast_dtype=_on_cpu(torch.get_autocast_dtype),
        ),
        mock.patch.object(torch.autocast, "__init__", autocast),
        mock.patch.multiple(torch.cuda, **{name: lambda *_, own=own, **__: own for name, own in answers.items()}),
        mock.patch.object(torch.cuda, "memory_allocated", lambda device: cuda.ledger.held if memory else 0),
        mock.patch.multiple(torch.cuda, Stream=lambda device: _Stream(), stream=cuda.on_stream),
        mock.patch.multiple(torch.cuda, CUDAGraph=_Graph, graph=cuda.capture, graph_pool_handle=object),
        mock.patch.object(torch.UntypedStorage, "resize_", resized),
        mock.patch.object(_Ledger, "current", cuda.ledger),
        mock.patch.object(torch.backends.cuda, "can_use_flash_attention", has_flash_kernel),
        mock.patch.object(fusion, "compiled", fusion.eager),
        mock.patch.multiple(
            attention_kernels, flex_attention=_flex, _compiled_flex=lambda: attention_kernels.capped_attention
        ),
        cuda,
    ):
        yield cuda


def unless_real():
    """The machine's own GPU, if it has one."""
    return contextlib.nullcontext() if torch.cuda.is_available() else cards()

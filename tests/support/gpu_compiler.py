"""What torch.compile would make of a function on a GPU, found with none.

The function is traced on the CPU, its graph is relabelled as CUDA's, Inductor writes its Triton kernels, and Triton
compiles them for a chosen card.
"""

import contextlib
import copy
import functools
import re
from unittest import mock

import torch
import torch.utils._triton
import triton
from pretend_cuda import properties
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@contextlib.contextmanager
def _card(capability):
    card, backend = properties(capability), triton.compiler.compiler.make_backend(GPUTarget("cuda", capability, 32))
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda *_: card,
            get_device_capability=lambda *_: (card.major, card.minor),
            get_device_name=lambda *_: card.name,
        ),
        mock.patch.multiple(
            CudaInterface,
            get_device_properties=staticmethod(lambda *_: card),
            get_compute_capability=staticmethod(lambda *_: capability),
        ),
        mock.patch.multiple(torch.utils._triton, triton_hash_with_backend=lambda: "0", triton_backend=lambda: backend),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", lambda: None),
        config.patch(compile_threads=1),
    ):
        yield


def _copy(graph):
    """With its subgraphs, which flex attention has."""
    copied = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for name, child in graph.named_children():
        setattr(copied, name, _copy(child))
    return copied


def _source(graph, inputs, capability):
    mode = detect_fake_mode(inputs)

    def relabelled(value):
        if not isinstance(value, torch.Tensor):
            return value
        with mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda:0")

    for module in graph.modules():
        for node in module.graph.nodes:
            if "device" in node.kwargs:
                node.kwargs = {**node.kwargs, "device": torch.device("cuda:0")}
            if "val" in node.meta:
                node.meta["val"] = tree_map(relabelled, node.meta["val"])
    inputs = [node.meta["val"] for node in graph.graph.nodes if node.op == "placeholder"]
    with _card(capability), V.set_fake_mode(mode), DebugContext():
        lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def _blank_outputs(graph, *inputs):
    """Flex attention's traced backward pass would take minutes on a CPU."""
    with FakeTensorMode() as mode:
        outputs = graph(*tree_map_only(torch.Tensor, mode.from_tensor, inputs))
    return tree_map_only(torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), outputs)


class Compiler:
    """A backend for torch.compile. It runs each graph on the CPU, and keeps the program that a GPU would get."""

    def __init__(self, capability, computes=True):
        self.capability, self.computes, self.programs = capability, computes, []

    def __call__(self, graph, inputs):
        def lower(graph, inputs):
            on_cpu = _copy(graph)
            self.programs.append(_source(graph, inputs, self.capability))
            return make_boxed_func(on_cpu if self.computes else functools.partial(_blank_outputs, on_cpu))

        return aot_autograd(
            fw_compiler=lower, decompositions=select_decomp_table(), partition_fn=min_cut_rematerialization_partition
        )(graph, inputs)

    def launches(self, program):
        return re.findall(r"^ +(\w+\.run|.*torch\.ops\.aten\.\S+|extern_kernels\.\w+)\(", program, re.MULTILINE)

    def machine_code(self, program):
        """Each Triton kernel of a program, compiled for the card."""
        for name, text in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", program, re.DOTALL):
            with _card(self.capability):
                tuner = getattr(PyCodeCache.load(text), name)
            meta, setting = tuner.triton_meta, tuner.configs[0]
            source = ASTSource(tuner.fn, meta["signature"], meta["constants"] | setting.kwargs, meta["configs"][0])
            options = {"num_warps": setting.num_warps, "num_stages": setting.num_stages}
            yield triton.compile(source, GPUTarget("cuda", self.capability, 32), options)

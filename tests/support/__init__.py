"""Building pairs of models, stepping them, and comparing the results."""

import copy
import inspect
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

import memdense
from memdense.engine.graphs.captured import CapturedRun
from memdense.engine.ops import chunks
from memdense.engine.ops.backends.cpu_ops import CpuOps
from memdense.engine.ops.backends.gemm_ops import GemmOps
from memdense.engine.ops.backends.torch_ops import TorchOps
from memdense.engine.ops.backends.triton_ops import TritonOps
from memdense.engine.ops.base import Ops

ROOT = Path(__file__).parents[2]
SMALL = {"growth_rate": 4, "block_config": (2, 2), "num_init_features": 6, "bn_size": 2}
TINY = SMALL | {"block_config": (1, 1), "stem": "cifar"}


class Target(NamedTuple):
    device: torch.device
    backend: str

    @property
    def id(self):
        return f"{self.device}-{self.backend}"

    @property
    def marks(self):
        return [pytest.mark.cuda] if self.device.type == "cuda" else []

    @property
    def interpreted(self):
        return self.id == "cpu-triton"

    def images(self, *shape, dtype=torch.float64):
        return (torch.randn(shape) + 0.5).to(self.device, dtype)


CPU = Target(torch.device("cpu"), "torch")
TARGETS = [Target(torch.device(d), b) for d in ("cpu", "cuda") for b in ("torch", "triton")]


def randomise_norms(model):
    """Give every BatchNorm values like trained ones: some weights negative, one of them zero."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.weight.normal_(0.7, 0.6)
                norm.weight[1:2] = 0
                norm.bias.normal_(0.1, 0.3)
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 2)
    return model


def model_pair(target, dtype=torch.float64, **config):
    """A plain and an efficient model with equal weights. The first is torchvision's if possible."""
    config = {"num_classes": 5} | (config or SMALL)
    shape = {name: value for name, value in config.items() if name != "recompute"}
    if shape.keys() <= {*SMALL, "num_classes"}:
        plain = torchvision.models.DenseNet(**shape)
    else:
        plain = memdense.DenseNet(**shape, efficient=False)
    efficient = memdense.DenseNet(**config, backend=target.backend)
    efficient.load_state_dict(randomise_norms(plain).state_dict())
    return plain.to(target.device, dtype), efficient.to(target.device, dtype)


def loss_of(output):
    """A loss that gives every element a gradient of its own, the same on every call."""
    weights = torch.arange(output.numel(), device=output.device, dtype=torch.float64).cos()
    return (output.double() * weights.view(output.shape)).sum()


def state_of(model):
    grads = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    return grads | {name: buffer.clone() for name, buffer in model.named_buffers()}


def step(model, x, autocast=None, input_grad=True):
    """The output, every gradient and every buffer after one forward and backward pass."""
    x = x.detach().requires_grad_(input_grad)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        output = model(x)
    loss_of(output).backward()
    return {"output": output.detach(), "input.grad": x.grad} | state_of(model)


def distance(result, reference):
    result, reference = (t.detach().to("cpu", torch.float64) for t in (result, reference))
    return float((result - reference).norm() / reference.norm())


def assert_same(results, references, tolerance=1e-9):
    """Each tensor within `tolerance` of its reference, relative to that reference's norm.

    A gradient that is zero in theory holds only rounding noise, so no gradient is held to a
    scale below a ten-thousandth of the largest one.
    """
    assert list(results) == list(references)
    grads = [t for name, t in references.items() if name.endswith(".grad") and t is not None]
    floor = 1e-4 * max((float(grad.detach().norm()) for grad in grads), default=0)
    for name, reference in references.items():
        result = results[name]
        assert (result is None) == (reference is None), name
        if reference is not None:
            assert (result.shape, result.dtype) == (reference.shape, reference.dtype), name
            result, reference = result.detach().double(), reference.detach().double()
            scale = max(float(reference.norm()), floor if name.endswith(".grad") else 0)
            assert float((result - reference).norm()) <= tolerance * scale, name


@contextmanager
def counting_ops():
    """Count the calls of every op, and the groups that graphs replay, by `(back end, op)`."""
    counts = Counter()

    def counted(kind, name):
        original = vars(kind)[name]

        def call(ops, *args, **kwargs):
            # An override that goes on to `super()` counts once.
            counts[ops.name, name] += getattr(type(ops), name) is call
            return original(ops, *args, **kwargs)

        return mock.patch.object(kind, name, call)

    def counted_replay(run, x):
        counts.update((ops.name, "replay") for ops in run.ops)
        return replay(run, x)

    replay = CapturedRun._replay_forward
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(CapturedRun, "_replay_forward", counted_replay))
        for kind in (Ops, TorchOps, CpuOps, TritonOps, GemmOps):
            for name, member in list(vars(kind).items()):
                if name in vars(Ops) and inspect.isfunction(member):
                    stack.enter_context(counted(kind, name))
        yield counts


@contextmanager
def fused(target, ordinary_norms=0):
    """Prove that the engine ran on `target`'s back end, and how many norms it left to torch."""
    called = set()

    # Spying on `forward`, or through a hook, would itself stop fusion.
    def spy(module, *args, **kwargs):
        if "Norm" in type(module).__name__:
            called.add(module)
        return call(module, *args, **kwargs)

    call = nn.Module._call_impl
    with counting_ops() as counts, mock.patch.object(nn.Module, "_call_impl", spy):
        yield counts
    assert {backend for backend, _ in counts} == {target.backend}
    assert len(called) == ordinary_norms


def assert_same_step(target, plain, efficient, x, ordinary_norms=0, **options):
    expected = step(plain, x, **options)
    with fused(target, ordinary_norms):
        assert_same(step(efficient, x, **options), expected)


@contextmanager
def chunks_of(elements):
    """Make small tensors split as large ones do."""
    with (
        mock.patch.object(chunks, "_CPU_ELEMENTS", elements),
        mock.patch.object(chunks, "_ACCELERATOR_BYTES", elements * 8),
    ):
        yield


def in_float64(model):
    return copy.deepcopy(model).double()


def run_python(*arguments, **variables):
    """Run a fresh Python on this checkout, outside Triton's interpreter, and return its output."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), str(ROOT / "tests")])
    path += os.pathsep + inherited["PYTHONPATH"] if "PYTHONPATH" in inherited else ""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def with_norms(model, build):
    """Put `build(norm)` in the place of every BatchNorm."""
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            model.set_submodule(name, build(norm).to(norm.running_mean))
    return model

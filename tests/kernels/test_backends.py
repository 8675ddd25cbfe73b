"""Choosing a back end, and the check that `auto` makes of the kernels."""

import json
import tomllib
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import memdense
import memdense_kernels
from memdense.engine.ops.backends import select
from memdense.engine.ops.backends.gemm_ops import GemmOps
from memdense.engine.ops.backends.select import checked_ops, select_ops
from memdense.engine.ops.backends.self_check import Disagreement
from memdense.engine.ops.backends.triton_ops import TritonOps
from support import ROOT, SMALL, counting_ops, run_python


@pytest.fixture
def kernel_device(target):
    if target.backend != "triton":
        pytest.skip("the check is of the kernels")
    select._choice.cache_clear()
    yield target.device
    select._choice.cache_clear()


def test_auto_is_triton_on_cuda_and_torch_elsewhere(device):
    model, x = memdense.DenseNet(**SMALL).to(device), torch.randn(2, 3, 16, 16, device=device)
    model(x)  # The first call may run the check, which uses both.
    with counting_ops() as counts:
        model(x).sum().backward()
    assert {backend for backend, _ in counts} == {"triton" if device.type == "cuda" else "torch"}


def test_auto_asks_for_the_check_on_cuda(monkeypatch):
    monkeypatch.setattr("memdense.engine.ops.backends.select.checked_ops", lambda *key: key)
    key = (torch.device("cuda", 1), torch.float16)
    assert select_ops("auto", *key) == (*key, True)


@pytest.mark.parametrize(
    ("dtype", "flags", "gemms"),
    [
        (torch.bfloat16, {"allow_tf32": False}, True),
        (torch.float32, {"allow_tf32": True}, True),
        (torch.float32, {"allow_tf32": False}, False),
        (torch.float32, {"allow_tf32": True, "enabled": False}, False),
        (torch.float64, {"allow_tf32": True}, False),
    ],
)
def test_the_gemms_follow_the_convolutions_tf32_switch(monkeypatch, dtype, flags, gemms):
    monkeypatch.setattr("memdense.engine.ops.backends.select.checked_ops", lambda *key: key[-1])
    for name, value in flags.items():
        monkeypatch.setattr(torch.backends.cudnn, name, value)
    assert select_ops("auto", torch.device("cuda"), dtype) is gemms


@pytest.mark.parametrize(("value", "gemms"), [("0", False), ("1", True)])
def test_nvidias_override_turns_tf32_off(monkeypatch, value, gemms):
    monkeypatch.setattr("memdense.engine.ops.backends.select.checked_ops", lambda *key: key[-1])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert select_ops("auto", torch.device("cuda"), torch.float32) is gemms
    assert select_ops("auto", torch.device("cuda"), torch.bfloat16)


@pytest.mark.parametrize(("major", "hip", "fused"), [(7, None, 0), (8, None, 1), (9, "6.4", 0)])
def test_the_gemms_need_an_nvidia_card_from_sm_80_on(monkeypatch, major, hip, fused):
    card = SimpleNamespace(major=major, minor=5, multi_processor_count=40, name="A card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    found = memdense_kernels.card_of.__wrapped__(torch.device("cuda"))
    assert found == ((85, 40, True, False) if fused else None)


@pytest.mark.parametrize(
    ("name", "major", "fused"),
    [("H100 PCIe", 9, True), ("H200", 9, True), ("H20-3e", 9, False), ("A100", 8, False)],
)
def test_dgrad_is_computed_twice_only_with_arithmetic_to_spare(monkeypatch, name, major, fused):
    found = SimpleNamespace(major=major, minor=0, multi_processor_count=78, name=f"NVIDIA {name}")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    card = memdense_kernels.card_of.__wrapped__(torch.device("cuda"))
    grad, conv_weight = torch.empty(1, 4, 4, 32).half(), torch.empty(32, 3, 3, 128).half()
    assert memdense_kernels.has_conv_backward(card, grad, conv_weight.movedim(-1, 1)) is fused


def test_a_lower_matmul_precision_does_not_reach_the_convolutions():
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert select_ops("auto", torch.device("cpu"), torch.float32).gemm == "convolution"
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sound_kernels_pass_once_and_draw_no_random_numbers(kernel_device, dtype):
    state = torch.get_rng_state()
    assert checked_ops(kernel_device, dtype, dtype != torch.float64).name == "triton"
    assert torch.equal(torch.get_rng_state(), state)
    with counting_ops() as counts:
        checked_ops(kernel_device, dtype, dtype != torch.float64)
    assert not counts


def fail_to_build(*args, **kwargs):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("launcher", "stand_in", "cause"),
    [
        ("bn_relu", fail_to_build, "Failed to find C compiler"),
        ("bn_relu", lambda x, norm, out, **_: out.fill_(1), "output is"),
        ("batch_stats", lambda norm, *args: norm.mean.fill_(torch.nan), "mean is nan"),
        ("bn_relu_backward", lambda *args, **kwargs: None, "weight gradient is"),
        ("apply_bn_correction", lambda *args: None, "input gradient is"),
        ("bn_relu_grad", lambda *args: None, "finished gradient is"),
        ("copy_stats", lambda *args: None, "shift in eval mode is"),
        ("bn_relu_max_pool", lambda *args: None, "maximum is"),
        ("bn_relu_max_pool_backward", lambda *args: None, "gradient of the maximum is"),
    ],
)
def test_faulty_kernels_warn_once_and_give_way(
    kernel_device, monkeypatch, launcher, stand_in, cause
):
    monkeypatch.setattr(memdense_kernels, launcher, stand_in)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", memdense.FallbackWarning)
        names = [checked_ops(kernel_device, torch.float32, False).name for _ in range(2)]
    assert names == ["torch", "torch"]
    (warning,) = (w for w in caught if w.category is memdense.FallbackWarning)
    assert cause in str(warning.message)


@pytest.mark.parametrize(
    ("launcher", "stand_in", "cause"),
    [
        ("bn_relu_gemm", fail_to_build, "Failed to find C compiler"),
        ("bn_relu_gemm_stats", lambda *args: None, "GEMM at"),
        ("bn_relu_gemm_backward", lambda *args, **kwargs: None, "wgrad at"),
        ("conv", lambda *args: None, "3x3 is"),
        ("stem_conv", lambda *args: None, "stem is"),
        ("stem_wgrad", lambda *args: None, "stem's wgrad is"),
    ],
)
def test_faulty_gemms_leave_the_other_kernels_in_use(
    kernel_device, monkeypatch, launcher, stand_in, cause
):
    if not GemmOps.card_of(kernel_device):
        pytest.skip("this card runs no gemms")
    monkeypatch.setattr(memdense_kernels, launcher, stand_in)
    with pytest.warns(memdense.FallbackWarning, match=f"GEMM kernels.*{cause}"):
        assert type(checked_ops(kernel_device, torch.float16, True)) is TritonOps


def test_running_out_of_memory_does_not_condemn_the_kernels(kernel_device, monkeypatch):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(memdense_kernels, "bn_relu", no_memory)
        checked_ops(kernel_device, torch.float32, False)
    assert checked_ops(kernel_device, torch.float32, False).name == "triton"


@pytest.mark.parametrize("launcher", ["bn_relu", "bn_relu_gemm"])
def test_a_passing_error_does_not_condemn_the_kernels(kernel_device, monkeypatch, launcher):
    def busy(*args, **kwargs):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    fastest = select.triton_candidates(kernel_device, True)[0]
    if launcher == "bn_relu_gemm" and type(fastest) is not GemmOps:
        pytest.skip("this card runs no gemms")
    with monkeypatch.context() as patch, pytest.warns(memdense.FallbackWarning, match="CUDA"):
        patch.setattr(memdense_kernels, launcher, busy)
        assert type(checked_ops(kernel_device, torch.float16, True)) is not type(fastest)
    assert type(checked_ops(kernel_device, torch.float16, True)) is type(fastest)


@pytest.mark.parametrize(("error", "checks"), [(RuntimeError, 7), (Disagreement, 1)])
def test_a_lasting_error_is_seldom_tried_again(kernel_device, monkeypatch, error, checks):
    check = mock.Mock(side_effect=error("always"))
    monkeypatch.setattr(select, "require_agreement", check)
    with pytest.warns(memdense.FallbackWarning) as caught:
        names = {checked_ops(kernel_device, torch.float32, False).name for _ in range(100)}
    assert (names, check.call_count, len(caught)) == ({"torch"}, checks, 1)


def test_the_check_waits_for_a_capture_to_end(kernel_device, monkeypatch):
    with monkeypatch.context() as patch, counting_ops() as counts:
        patch.setattr(select, "is_capturing", lambda device: True)
        with pytest.warns(memdense.FallbackWarning, match="run one step before"):
            assert checked_ops(kernel_device, torch.float32, False).name == "torch"
    assert not counts
    assert checked_ops(kernel_device, torch.float32, False).name == "triton"


@pytest.mark.cuda
def test_a_first_call_inside_a_real_capture():
    model = memdense.DenseNet(**SMALL, backend="torch").cuda().eval().requires_grad_(False)
    x, graph = torch.randn(2, 3, 16, 16, device="cuda"), torch.cuda.CUDAGraph()
    expected = model(x)  # cuDNN and cuBLAS cannot start inside a capture either.
    select._choice.cache_clear()
    memdense.convert(model, backend="auto")
    with pytest.warns(memdense.FallbackWarning, match="capture"), torch.cuda.graph(graph):
        result = model(x)
    graph.replay()
    assert torch.equal(result, expected)
    assert {row.backend for row in memdense.explain(model)} == {"triton"}


def test_the_users_autocast_does_not_reach_the_check(kernel_device):
    with torch.autocast(kernel_device.type, torch.bfloat16):
        ops = checked_ops(kernel_device, torch.float32, True)
    assert type(ops) is type(select.triton_candidates(kernel_device, True)[0])


def test_installing_leaves_torchs_own_triton_in_place():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    needs = [*project["dependencies"], *extras["train"], *extras["keras"]]
    assert not [need for need in needs if "triton" in need]


REFUSAL = """
import torch, memdense
memdense.DenseNetBC(10)(torch.randn(2, 3, 8, 8)).sum().backward()
model = memdense.DenseNet121((1, 1), backend="triton")
try:
    model(torch.randn(2, 3, 16, 16))
except RuntimeError as error:
    print(error)
assert not any(norm.num_batches_tracked for norm in model.modules() if hasattr(norm, "momentum"))
"""


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [
        ("", "TRITON_INTERPRET=1"),
        ("import sys; sys.modules['triton'] = None", "Triton cannot be imported"),
        ("import os, triton; os.environ['TRITON_INTERPRET'] = '1'", "after Triton was imported"),
    ],
    ids=["no interpreter", "no triton", "interpreter too late"],
)
def test_triton_says_why_it_cannot_run_while_auto_works(prelude, reason):
    assert reason in run_python("-c", prelude + REFUSAL)


IMPORT = """
import json, os, sys, warnings, torch
def settings():
    return repr([
        dict(os.environ), warnings.filters, torch.get_num_threads(), torch.get_default_dtype(),
        torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark,
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
    ])
before = settings()
import memdense
loaded = [name for name in ("triton", "torchvision", "typer", "kernels") if name in sys.modules]
print(json.dumps([settings() == before, torch.cuda.is_initialized(), loaded]))
"""


def test_importing_changes_nothing_and_loads_no_triton():
    assert json.loads(run_python("-c", IMPORT)) == [True, False, []]

"""`memdense compare`."""

import json

import pytest
import torch
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from memdense.cli import app
from memdense.engine.ops.backends.gemm_ops import GemmOps
from memdense.engine.ops.backends.torch_ops import TorchOps
from support import counting_ops, run_python

QUICK = ["--model", "bc-10", "--batch", "4", "--size", "16", "--device", "cpu"]


def run(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


def report(*arguments, exit_code=0):
    result = run("--json", *arguments)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def test_prints_memory_time_and_differences():
    output = run_python("-m", "memdense", "compare", *QUICK)
    for text in ("DenseNet-BC-10", "Peak memory", "Time", "Gradients", "rounding", "models agree"):
        assert text in output


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_json_report(fast_target, precision):
    where = ["--device", fast_target.device, "--backend", fast_target.backend]
    # On a small input, cuDNN's workspaces would outweigh the activations.
    batch, size = (256, 32) if fast_target.device.type == "cuda" else (8, 16)
    shape = ["--model", "bc-22", "--batch", batch, "--size", size]
    with counting_ops() as counts:
        result = report(*shape, "--precision", precision, *where)
    assert {backend for backend, _ in counts} == {result["backend"]} == {fast_target.backend}
    assert (result["agree"], result["batch"], result["precision"]) == (True, batch, precision)
    assert 0 < result["efficient"]["peak_bytes"] < result["plain"]["peak_bytes"]
    assert 0 < result["differences"]["gradients"]["both_in_float64"] < 1e-9
    assert result["differences"]["outputs"]["plain_rounding"] > 1e-8


@pytest.mark.parametrize("seed", range(12))
def test_chance_rounding_on_a_tiny_input_is_no_disagreement(seed):
    tiny = ["--batch", 2, "--size", 8, "--precision", "bfloat16", "--seed", seed]
    assert report(*QUICK, *tiny)["agree"]


def test_an_ill_conditioned_input_is_no_disagreement():
    # The last block's norms see two values each.
    assert report("--batch", 2, "--size", 32, "--growth-rate", 8, "--device", "cpu")["agree"]


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [(torch.float64, 1 + 1e-6), (torch.float32, 1.02), (torch.float32, torch.nan)],
)
def test_a_fault_in_either_precision_fails_the_command(monkeypatch, dtype, factor):
    original = TorchOps.apply_bn_correction

    def faulty(ops, deferred, x, out):
        original(ops, deferred, x, out)
        out *= factor if out.dtype == dtype else 1

    monkeypatch.setattr(TorchOps, "apply_bn_correction", faulty)
    differences = report(*QUICK, exit_code=1)["differences"]
    assert (differences["outputs"]["agree"], differences["gradients"]["agree"]) == (True, False)
    assert "DISAGREE" in run(*QUICK).stdout


def test_lost_bfloat16_gradients_are_not_taken_for_rounding(monkeypatch):
    original = TorchOps.apply_bn_correction

    def faulty(ops, deferred, x, out):
        original(ops, deferred, x, out)
        out *= out.dtype != torch.bfloat16

    monkeypatch.setattr(TorchOps, "apply_bn_correction", faulty)
    deep = ["--growth-rate", 8, "--batch", 4, "--size", 64, "--precision", "bfloat16"]
    gradients = report(*deep, "--device", "cpu", exit_code=1)["differences"]["gradients"]
    assert gradients["efficient_rounding"] < 2 * gradients["plain_rounding"]
    assert not gradients["agree"]


@pytest.mark.parametrize("faulty", [False, True])
def test_the_tf32_kernels_that_are_timed_are_checked(target, monkeypatch, faulty):
    """The interpreter stands in for a card whose 1x1 kernels run only while TF32 is allowed."""
    if target.backend != "triton" or not (card := GemmOps.card_of(target.device)):
        pytest.skip("needs the 1x1 kernels")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(GemmOps, "card_of", lambda device: card._replace(tf32=True))
    if target.interpreted:
        monkeypatch.setattr("memdense.measure.compare._uses_tf32", lambda batch: True)
        monkeypatch.setattr("memdense.measure.compare._TIMING_ROUNDS", {"cpu": 1})
    backward = GemmOps.bn_relu_conv_backward
    if faulty:
        monkeypatch.setattr(GemmOps, "bn_relu_conv_backward", lambda *a, **k: 2 * backward(*a, **k))
        monkeypatch.setattr("memdense.measure.compare._MOST_DRAWS", 2)
    where = ["--device", target.device, "--backend", "triton", "--batch", 2, "--size", 8]
    differences = report(*QUICK, *where, exit_code=int(faulty))["differences"]
    assert 1e-5 < differences["outputs"]["efficient_rounding"] < 1e-2
    assert differences["gradients"]["agree"] != faulty


@pytest.mark.parametrize("strides", ["2x2x1", "2,2,1"])
def test_a_thin_volume(strides):
    shape = ["--size", "12x9x3", "--strides", strides, "--in-channels", 1]
    result = run(*QUICK, *shape)
    assert result.exit_code == 0, result.output
    assert "12x9x3 px" in result.stdout


@pytest.mark.usefixtures("imagenet_weights")
def test_imagenet_weights_on_photographs(tmp_path):
    folder = tmp_path / "[my] photos :smile:"
    folder.mkdir()
    for name in ("coffee", "chelsea", "camera"):
        Image.fromarray(getattr(data, name)()).save(folder / f"{name}.jpg")
    result = run("--weights", "imagenet", "--images", folder, "--size", "96x64")
    assert result.exit_code == 0, result.output
    assert "batch 3" in result.stdout
    assert str(folder) in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "resnet"], "bc-DEPTH"),
        (["--model", "bc-11"], "10 or 16"),
        (["--size", "3"], "4x4"),
        (["--size", "8x8x3"], "--strides 2x2x1,2x2x2"),
        (["--size", "8x8x8", "--images", "."], "2-D images of 3 channels"),
        (["--batch", "0"], "batch"),
        (["--size", str(10**20)], "65536"),
        (["--device", "tpu"], "device must be"),
        (["--precision", "int8"], "float16"),
        (["--weights", "imagenet"], "no imagenet weights exist for DenseNet-BC-10"),
        (["--images", "missing"], "missing is not a folder"),
        (["--images", "."], "holds no images"),
    ],
)
def test_bad_options_exit_with_the_cause(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run(*QUICK, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr

"""`recompute`: which bottlenecks are kept, and what that does to memory and results."""

import copy
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import memdense
from memdense.measure.meters import peak_bytes
from memdense.measure.step import Batch
from memdense.models import ModelSpec
from support import CPU, assert_same, chunks_of, counting_ops, fused, model_pair, run_python, step

MODES = ("always", "auto", "never")


def recomputed_layers(model, x):
    loss = model(x).sum()
    with counting_ops() as counts:
        loss.backward()
    return sum(count for (_, op), count in counts.items() if op == "bottleneck")


def test_every_mode_gives_the_same_bits(target):
    x, results = target.images(2, 3, 32, 32, dtype=torch.float32), []
    for mode in MODES:
        torch.manual_seed(0)
        config = {"growth_rate": 4, "block_config": (2, 1, 1), "recompute": mode}
        with fused(target):
            results.append(step(model_pair(target, torch.float32, **config)[1], x))
    assert_same(results[1], results[0], tolerance=0)
    assert_same(results[2], results[0], tolerance=0)


def test_densenet121_keeps_its_last_two_blocks_or_more():
    x = CPU.images(8, 3, 224, 224, dtype=torch.float32)
    always, auto, never = (recomputed_layers(memdense.DenseNet121(recompute=m), x) for m in MODES)
    assert (always, never) == (58, 0)
    assert 6 <= auto <= 18


@pytest.mark.parametrize("mode", ["always", "never"])
@pytest.mark.parametrize("edit", ["nothing", "dropout", "eval", "frozen"])
def test_a_cpu_goes_through_the_first_block_a_few_images_at_a_time(mode, edit):
    config = {"growth_rate": 4, "block_config": (2, 1), "num_init_features": 8, "stem": "cifar"}
    plain, efficient = model_pair(CPU, **config, recompute=mode)
    x = CPU.images(17, 3, 6, 5)
    for model in (plain, efficient):
        model.train(edit != "eval").features.denseblock1.requires_grad_(edit != "frozen")
    if edit == "dropout":  # The same seed gives the efficient model the same masks.
        efficient.features.denseblock1.denselayer2.drop_rate = 0.3
        plain = copy.deepcopy(efficient)
    torch.manual_seed(0)
    expected = step(plain, x)
    torch.manual_seed(0)
    with chunks_of(2**11), fused(CPU) as counts:
        assert_same(step(efficient, x), expected)
    assert counts["torch", "bottleneck_grad"] == 1  # The second block's.


def test_the_peak_holds_one_tensor_of_a_bottlenecks_size():
    block = memdense.DenseNet121().features[4:6]
    x = torch.randn(32, 64, 28, 28).to(memory_format=torch.channels_last)
    with chunks_of(2**17):
        peak = peak_bytes(lambda: block(x).sum().backward(), x.device)
    # The buffer, its gradient, the bottleneck's, a layer's output's, and the transition's output.
    assert peak < 1.08 * 4 * x[:, 0].numel() * (256 + 256 + 128 + 32 + 32)


def freeze_the_first_block(model):
    model.features[:6].requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "shape", "precision", "edit"),
    [
        ("121", (6, 224), "float32", None),
        ("121", (2, 64), "float32", None),
        ("121", (4, 160), "bfloat16", None),
        ("121", (6, 224), "float32", freeze_the_first_block),
        ("201", (3, 173), "float32", None),
        ("bc-100", (24, 32), "float32", None),
        ("bc-22", (3, 64), "float32", None),
    ],
)
def test_auto_does_not_raise_the_peak(name, shape, precision, edit):
    images, size = shape
    batch = Batch(torch.randn(images, 3, size, size), torch.zeros(images).long(), precision)
    peaks = []
    for mode in MODES:
        model = ModelSpec.parse(name).build(recompute=mode)
        if edit:
            edit(model)
        peaks.append(batch.training_peak(model))
    always, auto, never = peaks
    assert auto <= always < never


@pytest.mark.parametrize("shape", [(2, 3, 64, 64), (8, 3, 128, 128)], ids=str)
def test_nor_under_gradient_accumulation(shape):
    x = torch.randn(shape)

    def peak(mode):
        model = memdense.DenseNet121(num_classes=10, recompute=mode)
        return peak_bytes(lambda: [model(x).sum().backward() for _ in range(2)], x.device)

    assert peak("auto") <= peak("always")


def test_a_checkpoint_gets_the_same_choice_after_zero_grad():
    model, x = memdense.DenseNet121().features, torch.randn(2, 3, 64, 64)
    model(x).square().mean().backward()
    expected = model.conv0.weight.grad
    loss = checkpoint(model, x, use_reentrant=False).square().mean()
    model.zero_grad()
    loss.backward()
    assert torch.equal(model.conv0.weight.grad, expected)


def test_a_block_has_a_setting_of_its_own_and_slices_keep_it():
    model = memdense.DenseNet(4, (2, 3), 8, recompute="always")
    model.features.denseblock1.recompute = "never"
    x = torch.randn(2, 3, 16, 16)
    assert recomputed_layers(model, x) == recomputed_layers(model.features[:7], x) == 3
    assert recomputed_layers(model.features.denseblock1, torch.randn(2, 8, 4, 4)) == 0


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match=r"recompute.*'auto'.*'always'.*'never'"):
        memdense.DenseNet121(recompute=False)
    model = memdense.DenseNet(4, (1, 1), 8)
    model.features.denseblock2.recompute = "no"
    with pytest.raises(ValueError, match=r"recompute.*'auto'.*'always'.*'never'"):
        model(torch.randn(2, 3, 16, 16))
    assert model.features.norm0.num_batches_tracked == 0


COUNTED_PEAKS = """
import json, torch
from bench.absent_gpu import absent_gpu
from bench.counting import count
from memdense.measure.meters import allocation_history
from memdense.measure.step import Batch
from memdense.models import ModelSpec
def peak(name, images, mode):
    model = ModelSpec.parse(name).build(backend="triton", recompute=mode)
    batch = Batch(torch.empty(images, 3, 224, 224), torch.zeros(images).long(), "bfloat16")
    with absent_gpu(90) as launches:
        return max(allocation_history(lambda: count(lambda: batch.gradients(model), launches)))
cases = [("121", 64), ("201", 32), ("201", 128)]
print(json.dumps([peak(*case, "auto") / peak(*case, "always") for case in cases]))
"""


def test_nor_does_auto_raise_the_peak_where_an_h100_works_in_place():
    assert max(json.loads(run_python("-c", COUNTED_PEAKS))) <= 1.005

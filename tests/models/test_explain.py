"""The warning and `memdense.explain` say what happens, and what happens is what they say."""

import copy
import json
import re
import warnings

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torchvision.models._utils import IntermediateLayerGetter
from typer.testing import CliRunner

import memdense
from bench.styles import OwnForwardNet
from memdense import FallbackWarning
from memdense.cli import app
from support import CPU, SMALL, counting_ops, model_pair, step, with_norms

THREE = SMALL | {"block_config": (3, 2)}


def hook(module):
    return module.register_forward_hook(lambda *_: None)


def warnings_of(model, steps=3):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            step(model, CPU.images(2, 3, 16, 16))
    return [str(each.message) for each in caught if each.category is FallbackWarning]


def test_a_fallback_warns_once_with_the_module_the_cause_and_the_way_back():
    _, model = model_pair(CPU)
    hook(model.features.denseblock2.denselayer1.conv2)
    (message,) = warnings_of(model)
    assert message.startswith("features.denseblock2.denselayer1.conv2 has a hook")
    assert "remove the hook" in message
    assert warnings_of(model) == []
    assert warnings_of(copy.deepcopy(model)) == [message]

    model.features.transition1.relu = nn.GELU()
    (message,) = warnings_of(model)
    assert message.startswith("features.transition1.relu is a GELU, not a ReLU")


@pytest.mark.parametrize("rewrapped", [False, True])
def test_one_cause_all_over_a_model_is_one_warning(rewrapped):
    _, model = model_pair(CPU)
    with_norms(model, lambda norm: nn.GroupNorm(1, norm.num_features))
    assert len(warnings_of(nn.Sequential(*model.features) if rewrapped else model)) == 1
    _, model = model_pair(CPU)
    for module in model.modules():
        hook(module)
    assert len(warnings_of(model)) == 1


def test_a_fallback_that_costs_no_training_memory_is_silent():
    _, model = model_pair(CPU)
    hook(model.features.denseblock1.denselayer1.conv1)
    x = CPU.images(2, 3, 16, 16)
    with torch.no_grad():
        model(x)
    model.features[:6].requires_grad_(False)
    assert step(model, x, input_grad=False)["features.norm5.weight.grad"] is not None
    with pytest.raises(FallbackWarning):
        step(model, x)


def test_an_unknown_tensor_subclass_sees_every_operator():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    _, model = model_pair(CPU)
    with pytest.warns(FallbackWarning, match="the input is a Watched.*plain torch.Tensor"):
        model(CPU.images(2, 3, 16, 16).as_subclass(Watched)).sum().backward()
    assert seen.count(torch.conv2d) == 10


def test_an_untouched_model(target):
    _, model = model_pair(target)
    names = ["conv0 to pool0", "denseblock1", "transition1", "denseblock2", "norm5"]
    expected = tuple((f"features.{name}", "fused", target.backend, None) for name in names)
    assert memdense.explain(model) == expected


def test_the_table_and_the_run_agree():
    _, model = model_pair(CPU, **THREE)
    hook(model.features.denseblock1.denselayer2.conv2)
    hook(model.features.denseblock2)
    model.features.transition1.pool = nn.MaxPool2d(2)
    state = copy.deepcopy(model.state_dict())
    lines = [" ".join(line.split()) for line in str(memdense.explain(model)).splitlines()]
    assert lines == [
        "Part Runs Back end, or why it is not fused",
        "features.conv0 to pool0 fused torch",
        "features.denseblock1.denselayer1 fused torch",
        "features.denseblock1.denselayer2 ordinary features.denseblock1.denselayer2.conv2 has a "
        "hook; to fuse it, remove the hook, or put it on the whole block",
        "features.denseblock1.denselayer3 fused torch",
        "features.transition1 recomputed features.transition1.pool is a MaxPool2d, not an "
        "AvgPool2d; to fuse it, use an AvgPool2d there",
        "features.denseblock2 fused torch",
        "features.norm5 fused torch",
        "CUDA graphs are not in use, because the model is not on an NVIDIA GPU.",
    ]
    assert all(map(torch.equal, state.values(), model.state_dict().values()))
    with counting_ops() as counts, torch.no_grad():
        model(CPU.images(2, 3, 16, 16))
    assert counts["torch", "bottleneck"] == 4


def test_a_hook_on_a_layer_shows_it_the_earlier_maps_so_their_layers_are_recomputed():
    _, model = model_pair(CPU, **THREE)
    hook(model.features.denseblock1.denselayer2)
    rows = memdense.explain(model.features.denseblock1)
    assert [row[:2] for row in rows] == [
        ("denselayer1", "recomputed"),
        ("denselayer2", "ordinary"),
        ("denselayer3", "fused"),
    ]


def test_bare_blocks_plain_models_and_others():
    getter = IntermediateLayerGetter(model_pair(CPU)[1].features, {"denseblock2": "out"})
    assert [row.part for row in memdense.explain(getter)] == [
        "denseblock1",
        "transition1",
        "denseblock2",
    ]
    rows = memdense.explain(torchvision.models.DenseNet(**SMALL))
    assert [(row.route, "memdense.convert" in row.reason) for row in rows] == [
        ("ordinary", True)
    ] * 2
    with pytest.raises(ValueError, match="Linear holds no dense block"):
        memdense.explain(nn.Linear(2, 2))


def test_it_computes_no_parametrisation_and_takes_a_lazy_module():
    _, model = model_pair(CPU)
    nn.utils.parametrizations.spectral_norm(model.features.conv0, n_power_iterations=1)
    state = copy.deepcopy(model.state_dict())
    assert "is a ParametrizedConv2d, not a Conv2d" in memdense.explain(model)[0].reason
    assert all(map(torch.equal, state.values(), model.state_dict().values()))
    model.features.conv0 = nn.LazyConv2d(6, 7, bias=False)
    assert memdense.explain(model)[0].route == "ordinary"


def test_a_patched_function_and_a_forward_of_ones_own(monkeypatch):
    _, model = model_pair(CPU)
    model.features.denseblock1.forward = torch.sin
    assert "forward of your own" in memdense.explain(model)[1].reason
    monkeypatch.setattr(nn.functional, "relu", nn.functional.elu)
    assert {row.route for row in memdense.explain(model)} == {"ordinary"}


def test_a_compiled_model_warns_once_too():
    _, model = model_pair(CPU)
    model.features.denseblock1.denselayer1.relu1 = nn.Softsign()
    assert len(warnings_of(model)) == 1
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    assert warnings_of(model) == []


@pytest.mark.parametrize(
    "edit", [weight_norm, lambda _: nn.Conv2d(6, 8, 1, groups=2, bias=False).double()]
)
def test_an_edited_first_convolution_is_blamed_and_not_the_norm_before_it(edit):
    layer = (model := model_pair(CPU)[1]).features.denseblock1.denselayer1
    layer.conv1 = edit(layer.conv1)
    (reason,) = (row.reason for row in memdense.explain(model) if row.reason)
    assert reason.startswith("features.denseblock1.denselayer1.conv1 ")


class OneByOne(nn.Module):
    """Calls the stem's modules itself, behind a side effect that no trace can stand for."""

    def __init__(self, features):
        super().__init__()
        self.features, self.calls = features, 0

    def forward(self, x, scale=1):
        self.calls += 1
        for module in self.features:
            x = module(x)
        return x * scale


def test_an_example_shows_what_really_ran():
    model = memdense.convert(OneByOne(torchvision.models.DenseNet(**SMALL).features))
    assert {row.route for row in memdense.explain(model)} == {"fused"}
    rows = memdense.explain(model, (torch.randn(2, 3, 16, 16), 2))
    assert [row.route for row in rows] == ["ordinary", "fused", "fused", "fused", "ordinary"]
    assert rows[0].part == "features.conv0 to pool0"
    assert "did not go through the module that fuses it" in rows[0].reason


def test_an_example_changes_nothing_and_uses_up_no_warning():
    _, model = model_pair(CPU, **SMALL, drop_rate=0.5)
    hook(model.features.denseblock1.denselayer1.conv2)
    model = OneByOne(model.features)
    x = CPU.images(2, 3, 16, 16)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "has a hook" in str(memdense.explain(model, x))
    assert all(map(torch.equal, state.values(), model.state_dict().values()))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model.calls, [p for p in model.parameters() if p.grad is not None]) == (0, [])
    assert len(warnings_of(model)) == 1


def test_an_example_shows_what_depends_on_the_input():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    _, model = model_pair(CPU)
    x = CPU.images(2, 3, 16, 16)
    assert memdense.explain(model, x) == memdense.explain(model)
    model.compile(backend="eager")
    assert memdense.explain(model, x) == memdense.explain(model)
    rows = memdense.explain(model, x.as_subclass(Watched))
    assert {(row.route, row.reason[:22]) for row in rows} == {
        ("ordinary", "the input is a Watched")
    }
    with pytest.raises(TypeError, match=r"example must be a torch\.Tensor.*not list"):
        memdense.explain(model, [x])
    with pytest.raises(ValueError, match="must have 3 channels"):
        memdense.explain(model, x[:, :1])


def test_a_plain_block_of_any_class_is_told_to_convert():
    rows = memdense.explain(OwnForwardNet((2, 2), 4))
    assert [row.part for row in rows if "memdense.convert" in row.reason] == [
        "blocks.0",
        "blocks.1",
    ]


def test_the_command_and_the_version():
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments])

    assert re.fullmatch(r"memdense \d+\.\d+\S*\n", run("--version").output)
    small = ("explain", "--model", "bc-10", "--device", "cpu")
    assert run(*small).output == f"{memdense.explain(memdense.DenseNetBC(10))}\n"
    parts = json.loads(run(*small, "--size", "8x8x4", "--precision", "bfloat16", "--json").output)
    assert {(row["route"], row["backend"]) for row in parts["parts"]} == {("fused", "torch")}
    refused = run("explain", "--size", "8")
    assert (refused.exit_code, "too small" in refused.output) == (2, True)

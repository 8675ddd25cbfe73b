"""`memdense.convert` against the real libraries, in float64."""

import copy
import io
import pickle

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from monai.data import MetaTensor, list_data_collate
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torchvision import tv_tensors

import memdense
from memdense import FallbackWarning
from support import CPU, SMALL, assert_same, assert_same_step, counting_ops, fused, run_python, step
from support.libraries import (
    FUSED_WHOLE,
    IMAGES,
    MonaiDenseNet,
    XrayDenseNet,
    blurred,
    converted_pair,
    monai_net,
    timm_net,
)

every_library = pytest.mark.parametrize(("build", "shape"), FUSED_WHOLE.values(), ids=FUSED_WHOLE)
small_torchvision = FUSED_WHOLE["torchvision"][0]


def routes(model):
    return [row.route for row in memdense.explain(model)]


@every_library
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_equals_the_original(target, build, shape, training, replayed):
    if target.interpreted and not training:
        pytest.skip("the kernels do not depend on the library")
    models = (model.train(training) for model in converted_pair(target, build))
    assert_same_step(target, *models, target.images(*shape))


@every_library
def test_keeps_all_that_the_model_had_and_touches_nothing_else(build, shape):
    model, other = build(), build()
    block, kinds = model.features.denseblock1, [type(module) for module in other.modules()]
    members = [dict(vars(kind)) for kind in kinds]
    block.note, fired = "mine", []
    block.eval().register_forward_hook(lambda *_: fired.append(1))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def facts():
        modules = [(n, id(m), m.training, type(m).__name__) for n, m in model.named_modules()]
        tensors = [(n, id(t)) for n, t in model.state_dict(keep_vars=True).items()]
        return [m[:3] if "memdense" in type(model).__module__ else m for m in modules], tensors

    before = facts()
    assert memdense.convert(model) is model
    converted = [type(module) for module in model.modules()]
    assert memdense.convert(model) is model
    assert [type(module) for module in model.modules()] == converted
    assert facts() == before
    assert all(map(isinstance, model.modules(), kinds))
    assert [type(module) for module in other.modules()] == kinds
    assert [dict(vars(kind)) for kind in kinds] == members

    weight = block.denselayer1.parameters().__next__()
    old = weight.detach().clone()
    with fused(CPU):
        model(torch.randn(shape)).square().sum().backward()
    optimiser.step()
    assert (block.note, fired) == ("mine", [1])
    assert not torch.equal(weight, old)
    other.load_state_dict(model.state_dict())


@every_library
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_too(build, shape, duplicate):
    plain, model = converted_pair(CPU, build)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_step(CPU, plain, twin, CPU.images(*shape))


def test_another_process_opens_the_pickle_and_memdense_imports_no_library(tmp_path):
    torch.save(memdense.convert(small_torchvision(), recompute="never"), tmp_path / "model.pt")
    script = """
import sys, torch, memdense
memdense.convert(memdense.DenseNetBC(10, efficient=False))(torch.ones(2, 3, 8, 8))
print([name for name in ("torchvision", "timm", "monai", "torchxrayvision") if name in sys.modules])
model = torch.load(sys.argv[1], weights_only=False)
print(model.features.denseblock1.recompute, *{row.route for row in memdense.explain(model)})
"""
    assert run_python("-c", script, tmp_path / "model.pt").splitlines() == ["[]", "never fused"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["torchvision", "timm", "monai 3-D"])
@pytest.mark.parametrize("how", ["script", "trace", "fx", "export", "compile"])
def test_tracers(name, how):
    build, shape = FUSED_WHOLE[name]
    plain, model = (each.eval() for each in converted_pair(CPU, build))
    x = CPU.images(*shape)
    torch.compiler.reset()
    traced = {
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x),
        "fx": lambda: torch.fx.symbolic_trace(model),
        "export": lambda: torch.export.export(model, (x,)).module(),
        "compile": lambda: torch.compile(model, backend="aot_eager", fullgraph=True),
    }[how]()
    with counting_ops() as counts:
        assert_same({"y": traced(x)}, {"y": plain(x)})
    assert bool(counts) == (how == "compile")
    if how == "script":
        torch.jit.save(traced, io.BytesIO())


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (blurred, "ffrffff"),
        (lambda: timm_net(act_layer="silu"), "rrrro"),
        (lambda: timm_net(norm_layer="groupnorm1"), "oooo"),
        (lambda: monai_net(norm="instance"), "rrrr"),
        (lambda: monai_net(norm=("group", {"num_groups": 1}), act="prelu"), "rrrr"),
    ],
    ids=["blur pool", "SiLU", "unknown norm", "instance norm", "group norm"],
)
def test_variants_are_recomputed_where_they_are_not_fused(build, expected):
    plain, model = converted_pair(CPU, build)
    x = CPU.images(*IMAGES)
    with pytest.warns(FallbackWarning):
        assert_same(step(model, x), step(plain, x))
    assert "".join(route[0] for route in routes(model)) == expected


@pytest.mark.parametrize("change", [freeze_batch_norm_2d, convert_sync_batchnorm])
def test_timms_own_norms(change):
    plain, model = (change(each).double() for each in converted_pair(CPU, timm_net))
    frozen_norm5 = int(change is freeze_batch_norm_2d)
    assert_same_step(CPU, plain, model, CPU.images(*IMAGES), ordinary_norms=frozen_norm5)


@pytest.mark.parametrize("build", [torchvision.models.DenseNet, timm_net], ids=["tv", "timm"])
def test_the_libraries_own_checkpointing_gives_way(build):
    options = SMALL if build is not timm_net else {}
    plain, model = build(**options).double(), build(**options, memory_efficient=True).double()
    model.load_state_dict(plain.state_dict())
    assert_same_step(CPU, plain, memdense.convert(model), CPU.images(*IMAGES))


@pytest.mark.parametrize(
    ("build", "shape", "by_channel"),
    [
        (lambda: monai_net(1, dropout_prob=0.25), (32, 6, 16), False),
        (lambda: monai_net(2, dropout_prob=0.25), (128, 6, 4, 4), True),
        (lambda: monai_net(3, dropout_prob=0.25), (128, 6, 2, 3, 4), True),
        (lambda: timm_net(proj_drop_rate=0.25), (32, 8, 4, 4), False),
        (lambda: XrayDenseNet(**SMALL, drop_rate=0.25), (32, 6, 4, 4), False),
    ],
    ids=["monai 1-D", "monai 2-D", "monai 3-D", "timm", "torchxrayvision"],
)
def test_dropout_is_the_librarys_own_kind(monkeypatch, build, shape, by_channel):
    plain, block = (model.features.denseblock1 for model in converted_pair(CPU, build))
    x = CPU.images(*shape)
    with fused(CPU):
        result = step(block, x)
    kept = result["output"][:, shape[1] :] != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.04)
    assert bool((kept.flatten(2).all(2) == kept.flatten(2).any(2)).all()) == by_channel

    masks = iter(kept.split(4, 1))
    for name in ("dropout", "dropout2d", "dropout3d"):
        monkeypatch.setattr(nn.functional, name, lambda new, *_, **__: new * next(masks) / 0.75)
    assert_same(result, step(plain, x))


@pytest.mark.parametrize("name", ["monai 2-D", "torchxrayvision"])
def test_a_hook_on_a_layer_that_concatenates_leaves_the_others_fused(name):
    build, shape = FUSED_WHOLE[name]
    models = converted_pair(CPU, build)
    for model in models:
        model.features.denseblock1.denselayer2.register_forward_hook(lambda *a: a[2].sin())
    with pytest.warns(FallbackWarning, match="features.denseblock1.denselayer2 has a hook"):
        assert_same_step(CPU, *models, CPU.images(*shape), ordinary_norms=2)


def test_a_class_that_is_patched_later_takes_effect(monkeypatch):
    models, x = converted_pair(CPU, small_torchvision), CPU.images(*IMAGES)
    densenet = torchvision.models.densenet
    forward = densenet._DenseBlock.forward
    monkeypatch.setattr(densenet._DenseBlock, "forward", lambda self, x: forward(self, x).sin())
    with pytest.warns(FallbackWarning, match="features.denseblock1 has a replaced forward"):
        assert_same(*(step(model, x) for model in models))
    monkeypatch.undo()
    models = converted_pair(CPU, small_torchvision)
    monkeypatch.setattr(
        densenet._DenseLayer, "bn_function", lambda s, xs: s.conv1(torch.cat(xs, 1))
    )
    with pytest.warns(FallbackWarning, match="replaced forward"):
        assert_same(*(step(model, x) for model in models))


def test_a_metatensor_is_fused_and_keeps_its_labels(replayed):
    plain, model = converted_pair(CPU, lambda: monai_net(3))
    volumes = [MetaTensor(CPU.images(3, 12, 12, 12), meta={"patient": name}) for name in "ab"]
    x, seen = list_data_collate(volumes), []
    model.features.denseblock2.register_forward_hook(lambda _, x, y: seen.extend([*x, y]))
    expected = step(plain, x)
    with fused(CPU):
        result = step(model, x)
    assert_same(result, expected)
    for y in (*seen, result["output"]):
        assert (type(y), y.meta["patient"], y.is_batch) == (MetaTensor, ["a", "b"], True)


def test_a_torchvision_image_is_fused_and_gives_a_plain_tensor():
    plain, model = converted_pair(CPU, small_torchvision)
    x = tv_tensors.Image(CPU.images(*IMAGES))
    with fused(CPU):
        y = model(x)
    assert type(y) is torch.Tensor
    assert_same({"y": y}, {"y": plain(x)})


class Joined(nn.Module):
    def __init__(self, *networks):
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, x):
        outputs = [network(x) for network in self.networks]
        maps = [y for each in outputs for y in (each if isinstance(each, list) else [each])]
        return torch.cat([y.flatten(1) for y in maps], 1)


@pytest.mark.parametrize(
    ("build", "ordinary_norms"),
    [
        (lambda: Joined(small_torchvision(), nn.Sequential(monai_net())), 0),
        (lambda: Joined(timm.create_model("densenet121", features_only=True)), 0),
        (lambda: timm_net(stem_type="deep"), 0),
        (lambda: smp.Unet("densenet121", encoder_weights=None), 10),  # The decoder's.
    ],
    ids=["two networks", "features_only", "deep stem", "U-Net"],
)
def test_inside_a_larger_network(build, ordinary_norms):
    plain, model = converted_pair(CPU, build)
    assert_same_step(CPU, plain, model, CPU.images(2, 3, 64, 64), ordinary_norms)


def test_a_copy_keeps_a_users_subclass():
    models = converted_pair(CPU, small_torchvision)
    for block in (model.features.denseblock1 for model in models):

        class Shifted(type(block)):
            def forward(self, x):
                return super().forward(x).sin()

        block.__class__ = Shifted
    assert_same_step(CPU, *map(copy.deepcopy, models), CPU.images(*IMAGES))


def test_volumes_have_the_plain_type_under_autocast(device):
    models = [m.to(device, torch.float32) for m in converted_pair(CPU, lambda: monai_net(3))]
    x = torch.randn(2, 3, 16, 16, 16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        for end in (4, 5, 6, 8):
            assert models[1].features[:end](x).dtype == models[0].features[:end](x).dtype


def test_a_bare_block():
    plain, block = converted_pair(CPU, lambda: small_torchvision().features.denseblock1)
    assert_same_step(CPU, plain, block, CPU.images(2, 6, 5, 5))


def test_refusals_change_nothing():
    with pytest.raises(ValueError, match=r"ResNet holds no dense block.*concatenated"):
        memdense.convert(torchvision.models.resnet18())
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        memdense.convert(small_torchvision().state_dict())
    model = small_torchvision()
    with pytest.raises(ValueError, match="backend must be one of"):
        memdense.convert(model, backend="cuda")
    assert type(model.features) is nn.Sequential


def test_converting_again_keeps_the_settings():
    model = memdense.convert(small_torchvision(), backend="torch", recompute="never")
    block = memdense.convert(model).features[:5].denseblock1
    assert (block.backend, block.recompute) == ("torch", "never")


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
@pytest.mark.parametrize(
    ("norm", "act", "shares"),
    [
        ("instance", "relu", 4),
        (("instance", {"affine": True}), "prelu", 4),
        (("group", {"num_groups": 2}), "leakyrelu", 2),
        (("instance", {"track_running_stats": True}), "relu", 1),
        ("batch", "elu", 1),
        *(("instance", act, 4) for act in ("swish", "memswish", "mish")),
    ],
    ids=str,
)
def test_a_3d_stem_runs_a_share_of_its_channels_at_a_time(norm, act, shares):
    def build():
        model = MonaiDenseNet(3, 1, 2, 8, 4, (1,), 2, act=act, norm=norm)
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        return model

    (plain, efficient), x = converted_pair(CPU, build), CPU.images(2, 1, 12, 9, 10)
    with torch.profiler.profile() as profile:
        efficient(x)
    assert sum(event.name == "aten::max_pool3d" for event in profile.events()) == shares
    plain(x)
    assert_same(step(efficient, x), step(plain, x))
    if norm == "instance":
        assert_same(*({"unbatched": model.features[:4](x[0])} for model in (efficient, plain)))

"""`memdense.convert` on DenseNets that it knows only by what they compute, in float64."""

import copy
import gc
import io
import pickle
import sys
import types
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from pytorchcv.models.densenet import DenseNet as PytorchcvDenseNet
from segmentation_models_pytorch.encoders.densenet import DenseNetEncoder
from torch import nn

import memdense
from bench.styles import (
    FeaturesNet,
    FunctionalLayer,
    FunctionalTransition,
    OwnForwardNet,
    Tiramisu,
    TiramisuBlock,
)
from memdense import FallbackWarning
from memdense.engine.run import traced
from memdense.measure.meters import peak_bytes
from support import (
    CPU,
    SMALL,
    assert_same,
    assert_same_step,
    counting_ops,
    fused,
    loss_of,
    state_of,
    step,
)
from support.graph_twin import twin_graphs
from support.libraries import converted_pair


def copied_torchvision():
    """The installed `densenet.py`, run again as a module of a project's own."""
    module = types.ModuleType("my_project.densenet")
    module.__package__ = "torchvision.models"
    source = Path(torchvision.models.densenet.__file__).read_text()
    source = source[: source.index("def _load_state_dict")]
    with mock.patch.dict(sys.modules, {module.__name__: module}):
        code = compile(source, torchvision.models.densenet.__file__, "exec")
        exec(code, vars(module))
    return module.DenseNet(**SMALL, num_classes=5)


class Unrolled(nn.Module):
    """One module does it all: its layers are no modules, and it finds its parts by name."""

    def __init__(self):
        super().__init__()
        for number in range(3):
            setattr(self, f"bn{number}", nn.BatchNorm2d(3 + 2 * number))
            setattr(self, f"conv{number}", nn.Conv2d(3 + 2 * number, 2, 3, padding=1))
        self.fc = nn.Linear(9 * 8 * 8, 2)

    def forward(self, x):
        maps = [x]
        for number in range(3):
            normed = getattr(self, f"bn{number}")(torch.cat(maps, dim=1))
            maps += [getattr(self, f"conv{number}")(normed.relu())]
        return self.fc(torch.cat(maps, dim=1).flatten(1))


class OfOurBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = memdense.DenseBlock(3, 2, 4, efficient=False)
        self.transition = memdense.Transition(11, 5)

    def forward(self, x):
        return self.transition(self.block(x))


class Flattened(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, x):
        return torch.cat([y.flatten(1) for y in self.encoder(x)], 1)


def smp_encoder():
    return DenseNetEncoder([], **SMALL | {"block_config": (1, 2, 1, 1)})


def one_stage():
    layers = (FunctionalLayer(channels, 4, new_first=True) for channels in (3, 7))
    return nn.Sequential(*layers, FunctionalTransition(11, bias=False))


own_forward = partial(OwnForwardNet, (3, 2), 4)
# Each with the side of its input.
STYLES = {
    "gpleiss": (partial(FeaturesNet, (3, 2), 4, lists=True), 8),
    "torchreid": (partial(FeaturesNet, (2, 2), 4, lists=False, large=True), 19),
    "bamos": (own_forward, 8),
    "no bottleneck": (partial(own_forward, bottleneck=False, bias=True), 8),
    "kuangliu": (partial(own_forward, new_first=True), 8),
    "biases": (partial(own_forward, new_first=True, bias=True), 8),
    "only new maps": (partial(TiramisuBlock, 3, 4, 3, only_new=True, rate=0.0), 5),
    "pytorchcv": (partial(PytorchcvDenseNet, [[12, 16], [12, 16]], 8, num_classes=5), 56),
    "copied torchvision": (copied_torchvision, 19),
    "unrolled": (Unrolled, 8),
    "our blocks": (OfOurBlocks, 6),
    "smp": (lambda: Flattened(smp_encoder()), 64),
}


def styles(*names):
    chosen = {name: STYLES[name] for name in names or STYLES}
    return pytest.mark.parametrize(("build", "side"), chosen.values(), ids=chosen)


def images(side, target=CPU):
    return target.images(3, 3, side, side)


@styles()
def test_equals_the_original_in_both_modes(build, side, replayed):
    plain, model = converted_pair(CPU, build)
    for training in (True, False, True):
        assert_same_step(CPU, plain.train(training), model.train(training), images(side))
    with torch.no_grad(), fused(CPU):
        assert_same({"y": model.eval()(x := images(side))}, {"y": model(x)})
    assert_same({"y": model(x)}, {"y": plain.eval()(x)})
    assert {row.route for row in memdense.explain(model, x)} == {"fused"}
    assert memdense.explain(model) == memdense.explain(model, x)


def test_the_other_back_ends(target):
    build = partial(OwnForwardNet, (2, 1), 4, new_first=True, bias=True)
    assert_same_step(target, *converted_pair(target, build), images(4, target))
    models = converted_pair(target, lambda: Flattened(DenseNetEncoder([], 2, **SMALL)))
    assert_same_step(target, *models, images(16, target))


@pytest.mark.parametrize("name", ["biases", "no bottleneck"])
def test_biases_and_order_under_partial_freezing_and_second_derivatives(name, replayed):
    models, x = converted_pair(CPU, STYLES[name][0]), images(8)
    for model in models:
        model.blocks[0][1].eval()
        model.blocks[1][0].bn2.eval()

    def penalty(model):
        parameters = list(model.parameters())
        grads = torch.autograd.grad(loss_of(model(x)), parameters, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return {name: t for name, t in state_of(model).items() if t is not None and t.any()}

    expected, result = map(penalty, models)
    assert_same({name: result.get(name, 0 * t) for name, t in expected.items()}, expected)
    for model in models:
        model.zero_grad()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(
                name.startswith("blocks") and "conv" in name and "bias" in name
            )
    assert_same_step(CPU, *models, x, input_grad=False)


def test_a_stem_with_a_bias(replayed):
    def build():
        model = FeaturesNet((1, 2), 4, lists=False, large=True)
        model.features[0] = nn.Conv2d(3, 8, 7, 2, 3)
        return model

    for training in (True, False):
        models = (model.train(training) for model in converted_pair(CPU, build))
        assert_same_step(CPU, *models, images(19))


@styles("biases", "only new maps", "smp")
def test_autocast_gives_the_plain_types(build, side):
    plain, model = (each.float() for each in converted_pair(CPU, build))
    x = images(side).float()
    expected, result = (step(each, x, torch.bfloat16) for each in (plain, model))
    assert [t.dtype for t in result.values()] == [t.dtype for t in expected.values()]
    assert_same({"y": result["output"]}, {"y": expected["output"]}, tolerance=0.1)


def test_tiramisu_with_the_same_dropout_masks(monkeypatch):
    plain, model = converted_pair(CPU, partial(Tiramisu, (2, 2, 3), 4, rate=0.25))
    for each in (plain, model):
        for shrink in each.shrink:
            shrink[3].p = 1e-30  # Still a dropout, though it drops nothing.
    masks, draw = [], torch.Tensor.bernoulli_

    def drawn(mask, rate):
        masks.append(draw(mask, rate))
        return mask

    with mock.patch.object(torch.Tensor, "bernoulli_", drawn), fused(CPU, ordinary_norms=2):
        result = step(model, x := images(12))
    assert len(masks) == 11
    assert all(mask.shape == (3, 1, 1, 4) for mask in masks)
    monkeypatch.setattr(
        F, "dropout2d", lambda y, p, *_: y * masks.pop(0).movedim(-1, 1) / 0.75 if p > 0.1 else y
    )
    assert_same(result, step(plain, x))


def test_skip_maps_stay_on_the_gradients_path():
    results = []
    for encoder in converted_pair(CPU, smp_encoder):
        torch.manual_seed(0)
        maps = encoder(images(64).requires_grad_())
        grads = torch.autograd.grad(sum(map(loss_of, maps)), maps)
        results.append(dict(enumerate([*maps, *grads])))
        assert all(each.is_contiguous() for each in maps)
    assert_same(*({str(n): t for n, t in each.items()} for each in results))


def test_timms_features_only_fuses_its_stem_and_follows_its_dict_of_outputs():
    model = memdense.convert(timm.create_model("densenet121", features_only=True))
    x = torch.randn(2, 3, 32, 32)
    for count in (5, 5, 5, 4):
        if count == 4:
            del model.return_layers["features_denseblock2"]
        with fused(CPU):
            assert len(model.eval()(x)) == count


@pytest.mark.parametrize(
    ("options", "most"), [({}, 1.01), ({"new_first": True}, 1.1), ({"bias": True}, 1.05)]
)
def test_it_is_as_lean_as_its_twin(options, most):
    x = torch.randn(8, 3, 32, 32)
    models = (memdense.convert(OwnForwardNet((6, 6, 6), 12, **options)), memdense.DenseNetBC(40))
    ours, twins = (peak_bytes(lambda m=m: m(x).sum().backward(), x.device) for m in models)
    assert ours <= most * twins


@styles("gpleiss", "kuangliu")
def test_converting_touches_neither_the_model_nor_the_random_state(build, side):
    model, fired = build(), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: fired.append(1))

    def facts():
        modules = [(n, id(m), m.training, type(m).__name__) for n, m in model.named_modules()]
        tensors = model.state_dict(keep_vars=True).items()
        return modules, [(n, id(t), t.tolist(), t.grad) for n, t in tensors]

    before, random_state, kinds = facts(), torch.get_rng_state(), list(map(type, model.modules()))
    converted = list(map(type, memdense.convert(model).modules()))
    assert list(map(type, memdense.convert(model).modules())) == converted != kinds
    assert (facts(), fired) == (before, [])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(isinstance, model.modules(), kinds))


def test_a_model_on_the_meta_device_and_attributes_with_our_names():
    with torch.device("meta"):
        model = own_forward()
        model.backend = model.graphs = "mine"
        memdense.convert(model, recompute="never")
    model.to_empty(device="cpu").load_state_dict((plain := own_forward()).state_dict())
    assert (model.backend, model.graphs) == ("mine", "mine")
    assert_same_step(CPU, plain.double(), model.double(), images(8))


def test_it_traces_once_for_each_state():
    _, model = converted_pair(CPU, lambda: Flattened(smp_encoder()))
    _, other = converted_pair(CPU, Unrolled)
    with mock.patch.object(traced, "program_of", wraps=traced.program_of) as program_of:
        for count in range(6):
            other.steps_so_far = count
            step(model.train(count % 2 == 0), images(64))
            step(other, images(8))
    assert program_of.call_count == 2


@styles("gpleiss", "torchreid")
def test_an_edited_drop_rate_takes_effect(build, side, replayed):
    models, x = converted_pair(CPU, build), images(side)
    for rate in (0, 0, 1, 1, 0):
        for model in models:
            [each for each in model.modules() if hasattr(each, "drop_rate")][1].drop_rate = rate
        assert_same_step(CPU, *models, x)


@styles("gpleiss", "kuangliu", "only new maps")
@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
def test_a_hook_on_any_module_sees_and_changes_what_it_would(build, side):
    models, x = converted_pair(CPU, build), images(side)
    for name, _ in models[0].named_modules():
        results = []
        for model in models:
            seen = []

            def hook(_, inputs, output, seen=seen):
                seen += [*inputs, output]
                return output * 2

            with model.get_submodule(name).register_forward_hook(hook):
                loss = loss_of(model(x.clone().requires_grad_()))
            grads = torch.autograd.grad(loss, seen) if seen else ()
            results.append({f"{name} {n}": t for n, t in enumerate([loss, *seen, *grads])})
        assert_same(*results)
    assert_same_step(CPU, *models, x)


@pytest.mark.parametrize(
    ("name", "norms"), [("blocks.0", 1), ("blocks.0.1", 3), ("blocks.0.1.conv1", 3)]
)
def test_a_hook_costs_only_its_own_layer(name, norms):
    """The model's own `forward` runs then, so its last norm is ordinary too."""
    models = converted_pair(CPU, STYLES["kuangliu"][0])
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda *_: None)
    if norms == 1:
        assert_same_step(CPU, *models, images(8), ordinary_norms=norms)
        return
    with pytest.warns(FallbackWarning, match=f"{name} has a hook"):
        assert_same_step(CPU, *models, images(8), ordinary_norms=norms)
    rows = memdense.explain(models[1], images(8))
    assert [row.reason.split()[0] for row in rows if row.route != "fused"] == [name]


def test_what_a_hook_stores_reaches_the_forward():
    class Tapped(OwnForwardNet):
        def forward(self, x):
            x = self.transitions[0](self.blocks[0](self.conv(x)))
            return torch.cat([x, *self.taps], 1)

    def build():
        model = Tapped((3, 2), 4)
        model.taps = []
        return model

    models = converted_pair(CPU, build)
    assert_same_step(CPU, *models, images(8))
    for model in models:
        model.transitions[0].register_forward_hook(lambda *a, m=model: m.taps.append(a[2].sin()))
    assert_same_step(CPU, *models, images(8))


@styles("kuangliu", "only new maps")
@pytest.mark.parametrize("norm", [lambda c: nn.GroupNorm(1, c), nn.InstanceNorm2d])
def test_other_norms_are_recomputed(build, side, norm):
    def with_other_norms():
        model = build()
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                model.set_submodule(name, norm(module.num_features))
        return model

    (plain, model), x = converted_pair(CPU, with_other_norms), images(side)
    with pytest.warns(FallbackWarning, match="not a BatchNorm2d.*twice"):
        assert_same(step(model, x), step(plain, x))
    assert memdense.explain(model, x)[0].route == "recomputed"


@styles("kuangliu", "pytorchcv", "smp")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_too(build, side, duplicate):
    plain, model = converted_pair(CPU, build)
    for _ in range(2):
        model.eval()(images(side))
    twin = duplicate(model.train())
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same_step(CPU, plain, twin, images(side))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_slices_scripted_children_and_further_arguments():
    class Optional(OwnForwardNet):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    plain, model = converted_pair(CPU, STYLES["torchreid"][0])
    assert_same_step(CPU, plain.features[:6], model.features[:6], images(19))
    plain, model = converted_pair(CPU, partial(Optional, (2, 2), 4))
    x = images(8)
    assert_same({"y": model(x, 3), "z": model(x=x)}, {"y": plain(x, 3), "z": plain(x=x)})
    model.fc = torch.jit.script(model.fc)
    assert_same_step(CPU, plain, memdense.convert(model), x, ordinary_norms=1)


def test_a_repeated_call_is_replayed_as_graphs():
    plain, model = converted_pair(CPU, STYLES["biases"][0])
    with twin_graphs():
        for _ in range(6):
            x = images(8)
            with fused(CPU) as counts:
                result = step(model, x)
            assert_same(result, step(plain, x))
        assert counts["torch", "replay"] == 3
        assert memdense.explain(model).graphs.startswith("in use")


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = memdense.convert(own_forward())
        for _ in range(3):
            model(torch.randn(2, 3, 8, 8)).sum().backward()
        weight = weakref.ref(model.blocks[0][0].conv2.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_replicas_share_one_trace():
    def copies(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors]]

    (plain, model), x = converted_pair(CPU, STYLES["biases"][0]), images(8)
    with (
        mock.patch.dict(nn.parallel.replicate.__globals__, _broadcast_coalesced_reshape=copies),
        mock.patch.object(traced, "program_of", wraps=traced.program_of) as program_of,
    ):
        for _ in range(2):
            loss_of(nn.parallel.replicate(plain, [0])[0](x)).backward()
            with fused(CPU):
                loss_of(nn.parallel.replicate(model, [0])[0](x)).backward()
    assert program_of.call_count == 1
    assert_same(state_of(model), state_of(plain))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("build", [STYLES["only new maps"][0], one_stage], ids=["block", "stage"])
@pytest.mark.parametrize("how", ["script", "trace", "fx", "export"])
def test_tracers_see_the_plain_model(build, how):
    plain, model = (each.eval() for each in converted_pair(CPU, build))
    x = images(6)
    made = {
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x),
        "fx": lambda: torch.fx.symbolic_trace(model),
        "export": lambda: torch.export.export(model, (x,)).module(),
    }[how]()
    with counting_ops() as counts:
        assert_same({"y": made(x)}, {"y": plain(x)})
    assert not counts
    if how == "script":
        torch.jit.save(made, io.BytesIO())


@pytest.mark.parametrize(
    ("build", "side"),
    [
        (partial(OwnForwardNet, (2, 1), 4, new_first=True, bias=True), 8),
        STYLES["only new maps"],
        (lambda: Flattened(DenseNetEncoder([], 2, **SMALL)), 16),
    ],
    ids=["biases", "only new maps", "smp"],
)
def test_compiled_whole(build, side):
    plain, model = converted_pair(CPU, build)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    x = images(side)
    with counting_ops() as counts:
        assert_same(step(model, x), step(plain, x))
    assert counts


def test_a_compiled_model_follows_edits_and_modes():
    models = converted_pair(CPU, lambda: FeaturesNet((2,), 4, lists=False).features)
    torch.compiler.reset()
    models[1].compile(backend="eager", fullgraph=True)
    for rate, training in ((0, True), (1, True), (1, False)):
        for model in models:
            model.train(training)[1][0].drop_rate = rate
        x = images(4)
        with counting_ops() as counts:
            assert_same(*(step(model, x) for model in models))
        assert counts

"""What the engine cannot reproduce runs as ordinary modules, and gives the plain results."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import memdense
from memdense import FallbackWarning
from support import (
    CPU,
    TINY,
    assert_same,
    assert_same_step,
    fused,
    loss_of,
    model_pair,
    state_of,
    step,
)

pytestmark = pytest.mark.usefixtures("replayed")

LAYER = "denseblock2.denselayer1"


class DoubledNorm(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def replace(name, module):
    return name, lambda features: features.set_submodule(name, module().double())


def alter(name, change):
    return name, lambda features: change(features.get_submodule(name))


def share_norm(block):
    block.denselayer2.norm2 = block.denselayer1.norm2


def share_variance(block):
    block.denselayer2.norm2.running_var = block.denselayer1.norm2.running_var.data


def double_the_conv_weight(conv):
    conv._conv_forward = lambda x, weight, bias: F.conv2d(x, 2 * weight, bias)


EDITS = {
    "activation": replace(f"{LAYER}.relu1", nn.SiLU),
    "group norm": replace(f"{LAYER}.norm2", lambda: nn.GroupNorm(2, 8)),
    "norm subclass": replace("transition1.norm", lambda: DoubledNorm(14)),
    "dilation": replace(f"{LAYER}.conv2", lambda: nn.Conv2d(8, 4, 3, 1, 2, 2, bias=False)),
    "groups": replace(f"{LAYER}.conv2", lambda: nn.Conv2d(8, 4, 3, 1, 1, groups=2, bias=False)),
    "max pooling": replace("transition1.pool", lambda: nn.MaxPool2d(2)),
    "divisor": replace("transition1.pool", lambda: nn.AvgPool2d(2, divisor_override=3)),
    "wide transition": replace("transition1.conv", lambda: nn.Conv2d(14, 7, 3, 1, 1, bias=False)),
    "ceil mode": alter("pool0", lambda pool: setattr(pool, "ceil_mode", True)),
    "reflection": alter(f"{LAYER}.conv2", lambda conv: setattr(conv, "padding_mode", "reflect")),
    "forward hook": alter(f"{LAYER}.conv2", lambda m: m.register_forward_hook(lambda *a: a[2] * 2)),
    "pre-hook": alter("relu0", lambda m: m.register_forward_pre_hook(lambda _, a: a[0] + 1)),
    "backward hook": alter(
        f"{LAYER}.conv1", lambda m: m.register_full_backward_hook(lambda _, g, __: (g[0] * 2,))
    ),
    "forward": alter(f"{LAYER}.relu2", lambda relu: setattr(relu, "forward", torch.tanh)),
    "pruning": alter(f"{LAYER}.conv1", lambda conv: prune.l1_unstructured(conv, "weight", 0.5)),
    "weight norm": alter(f"{LAYER}.conv1", parametrizations.weight_norm),
    "no norm": replace(f"{LAYER}.norm1", nn.Identity),
    "inner forward": alter(f"{LAYER}.conv1", double_the_conv_weight),
    "shared variance": ("norm2", lambda features: share_variance(features.denseblock2)),
    "shared norm": ("norm2", lambda features: share_norm(features.denseblock2)),
}


@pytest.mark.parametrize(("name", "edit"), EDITS.values(), ids=EDITS)
def test_an_edit_takes_effect_and_is_named(name, edit):
    plain, efficient = model_pair(CPU)
    for model in (plain, efficient):
        torch.manual_seed(1)
        edit(model.features)
    x = CPU.images(2, 3, 20, 20)
    with pytest.warns(FallbackWarning, match=name.split(".")[-1]) as caught:
        assert_same(step(efficient, x), step(plain, x))
    assert len([warning for warning in caught if warning.category is FallbackWarning]) == 1


def test_a_patched_class_takes_effect(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", functools.wraps(nn.ReLU.forward)(lambda _, x: x.tanh()))
    x = CPU.images(2, 3, 16, 16)
    with pytest.warns(FallbackWarning, match="replaced forward"):
        assert_same(*(step(model, x) for model in model_pair(CPU)))


@pytest.mark.parametrize(
    ("owner", "name", "patch", "cause"),
    [
        (nn.BatchNorm2d, "forward", nn.Identity.forward, "replaced forward"),
        (
            nn.Conv2d,
            "_conv_forward",
            lambda m, x, w, b: F.conv2d(x, -w, b, m.stride, m.padding),
            "replaced forward",
        ),
        (F, "relu", F.elu, "functional.relu has been replaced"),
        (nn.Conv2d, "__call__", lambda conv, x: -conv.forward(x), "replaced forward"),
    ],
    ids=["torch's own function", "a helper", "a functional", "the call"],
)
def test_other_patches_take_effect(monkeypatch, owner, name, patch, cause):
    monkeypatch.setattr(owner, name, patch, raising=False)
    x = CPU.images(2, 3, 16, 16)
    with pytest.warns(FallbackWarning, match=cause):
        assert_same(*(step(model, x) for model in model_pair(CPU)))


def test_a_function_mode_takes_effect_and_a_default_device_does_not_stop_fusion():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is F.conv2d else result

    models, x = model_pair(CPU), CPU.images(2, 3, 16, 16)
    with Doubling(), pytest.warns(FallbackWarning, match="Doubling.*outside it"):
        assert_same(*(step(model, x) for model in models))
    with torch.device("cpu"):
        assert_same_step(CPU, *models, x)


@pytest.mark.parametrize("name", ["pool0", "transition1"])
def test_the_output_of_the_stem_or_a_transition_can_be_edited_in_place(name):
    end = 4 if name == "pool0" else 6
    plain, efficient = (
        nn.Sequential(m.features[:end], nn.ELU(inplace=True)) for m in model_pair(CPU)
    )
    x = CPU.images(2, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    assert_same_step(CPU, plain, efficient, x)


def test_only_the_hooked_layer_falls_back_and_only_while_hooked():
    plain, efficient = model_pair(CPU)
    x = CPU.images(2, 3, 16, 16)
    seen = []
    hook = efficient.features.get_submodule(LAYER).register_forward_hook(lambda *a: seen.append(a))
    with pytest.warns(FallbackWarning):
        assert_same_step(CPU, plain, efficient, x, ordinary_norms=2)
    hook.remove()
    assert_same_step(CPU, plain, efficient, x)
    assert len(seen) == 1


@pytest.mark.parametrize("name", ["denseblock1", "transition1"])
def test_a_hook_on_a_whole_block_or_transition_keeps_it_fused(name):
    plain, efficient = model_pair(CPU)
    for model in (plain, efficient):
        model.features.get_submodule(name).register_forward_hook(lambda *a: a[2].sin())
    assert_same_step(CPU, plain, efficient, CPU.images(2, 3, 16, 16))


LATER_EDITS = {
    "block": lambda f: f.denseblock2.register_forward_hook(lambda *a: a[2].sin()),
    "own block": lambda f: f.denseblock1.register_forward_hook(lambda *a: a[2].sin()),
    "layer": lambda f: f.denseblock1.denselayer2.register_forward_hook(lambda *a: a[2].sin()),
    "module": lambda f: setattr(f.denseblock1.denselayer2, "relu2", nn.Tanh()),
}


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
@pytest.mark.parametrize("edit", LATER_EDITS.values(), ids=LATER_EDITS)
@pytest.mark.parametrize("name", ["norm0", "denseblock1.denselayer1.conv2"])
def test_an_edit_that_a_hook_makes_takes_effect_in_the_same_pass(name, edit):
    models, x = model_pair(CPU), CPU.images(2, 3, 16, 16)
    for features in (model.features for model in models):
        module = features.get_submodule(name)
        module.register_forward_hook(lambda *_, features=features: (edit(features), None)[1])
    assert_same(*(step(model, x) for model in models))


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
@pytest.mark.parametrize(
    ("name", "size", "layout"),
    [
        ("norm5", 8, torch.contiguous_format),
        ("norm5", 16, torch.channels_last),
        ("transition1.norm", 16, torch.channels_last),
    ],
    ids=str,
)
def test_a_relu_may_overwrite_a_blocks_output_inside_features(name, size, layout):
    models = [nn.Sequential(model.features, nn.ReLU(inplace=True)) for model in model_pair(CPU)]
    for model in models:
        model[0].set_submodule(name, nn.Identity())
    x = CPU.images(3, 3, size, size).contiguous(memory_format=layout)
    assert_same(*(step(model, x) for model in models))


def test_modules_around_the_stem_and_a_wrapped_block_cost_no_fusion():
    models = model_pair(CPU)
    for model in models:
        model.features.denseblock1 = nn.Sequential(model.features.denseblock1, nn.Tanh())
        children = {"a": nn.Tanh(), "b": nn.Softsign(), **model.features._modules}
        model.features._modules = children
    assert_same_step(CPU, *models, CPU.images(2, 3, 16, 16))
    assert [row.route for row in memdense.explain(models[1])] == ["fused"] * 5


def test_a_global_hook_reaches_every_module():
    _, model = model_pair(CPU)
    seen = set()
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.add(m)), torch.no_grad():
        model(CPU.images(2, 3, 16, 16))
    assert seen == set(model.modules())


def test_slices_stay_fused_on_their_back_end(target):
    plain, efficient = (model.features[:5] for model in model_pair(target))
    assert_same_step(target, plain, efficient, target.images(2, 3, 16, 16))


@pytest.mark.parametrize("input_layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("model_layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_features_have_the_plain_layout(device, input_layout, model_layout):
    models = [m.to(device, memory_format=model_layout) for m in model_pair(CPU, torch.float32)]
    x = torch.randn(2, 3, 16, 16, device=device).contiguous(memory_format=input_layout)
    for end in (4, 5, 6, 8):
        assert models[1].features[:end](x).stride() == models[0].features[:end](x).stride()


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_gradient_penalty(target, training):
    plain, efficient = (model.train(training) for model in model_pair(target))
    x = target.images(2, 3, 16, 16).requires_grad_()

    def penalised(model):
        loss = loss_of(model(x).tanh())
        grads = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
        (loss + sum(grad.square().sum() for grad in grads)).backward()
        return state_of(model)

    expected = penalised(plain)
    with fused(target):
        assert_same(penalised(efficient), expected)


def test_second_derivatives_use_the_forward_dropout_masks():
    _, model = model_pair(CPU, **TINY, drop_rate=0.3)

    def logits(x):
        torch.manual_seed(1)
        return model(x)

    assert torch.autograd.gradgradcheck(logits, CPU.images(2, 3, 4, 4).requires_grad_())


def forward_mode(model, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def exported(model, x, strict=False):
    batch = {0: torch.export.Dim("batch", min=2, max=64)}
    program = torch.export.export(model, (x,), dynamic_shapes=(batch,), strict=strict)
    assert not any("memdense" in str(node.target) for node in program.graph.nodes)
    return program.module()(x.repeat(2, 1, 1, 1))


def per_sample_gradients(model, x):
    def loss(parameters, image):
        return loss_of(torch.func.functional_call(model, parameters, image[None]))

    grads = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    return torch.cat([grad.flatten(1) for grad in grads.values()], 1)


TRANSFORMS = {
    "func.grad": lambda model, x: torch.func.grad(lambda x: loss_of(model(x)))(x),
    "vmap": lambda model, x: torch.vmap(model)(x[:, None]),
    "per-sample gradients": per_sample_gradients,
    "hessian": lambda model, x: torch.func.hessian(lambda s: loss_of(model(x * s).tanh()))(
        x[0, 0, 0]
    ),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
    "forward mode": forward_mode,
    "batched grads": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "script": lambda model, x: torch.jit.script(model)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x.repeat(2, 1, 2, 1)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "make_fx": lambda model, x: make_fx(model)(x)(x * 2),
    "export": exported,
    "strict export": functools.partial(exported, strict=True),
    "compiled grad": lambda model, x: torch.compile(TRANSFORMS["func.grad"], backend="aot_eager")(
        model, x
    ),
    "compiled vmap": lambda model, x: torch.compile(torch.vmap(model), backend="aot_eager")(
        x[:, None]
    ),
    "keywords": lambda model, x: model.features.denseblock1(
        init_features=model.features[:4](input=x)
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.eager_only
def test_transforms_and_tracers(transform):
    x = CPU.images(2, 3, 16, 16)
    expected, result = ({"y": transform(model.eval(), x)} for model in model_pair(CPU))
    assert_same(result, expected)


def keep_convolutions():
    return create_selective_checkpoint_contexts([torch.ops.aten.convolution.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {}, {"context_fn": keep_convolutions}],
    ids=["reentrant", "whole", "selective"],
)
@pytest.mark.filterwarnings("ignore:.*selective checkpointing:memdense.FallbackWarning")
def test_inside_activation_checkpointing(options):
    x = CPU.images(2, 3, 16, 16).requires_grad_()
    models = model_pair(CPU)
    for model in models:
        loss_of(checkpoint(model, x, **{"use_reentrant": False} | options)).backward()
    assert_same(*map(state_of, models))


@pytest.mark.parametrize("end", [4, 5, 6])
def test_a_checkpoint_that_ends_in_a_fused_part_moves_the_statistics_as_plain(end):
    x, models = CPU.images(2, 3, 16, 16), model_pair(CPU)
    for model in models:
        loss_of(checkpoint(model.features[:end], x, use_reentrant=False)).backward()
    assert_same(*map(state_of, models))
    assert models[1].features.norm0.num_batches_tracked == 2


def test_a_tensor_in_the_instances_dict_wins():
    models = model_pair(CPU)
    for model in models:
        conv = model.features.get_submodule(f"{LAYER}.conv1")
        vars(conv)["weight"] = conv.weight.flip(0)
    assert_same_step(CPU, *models, CPU.images(2, 3, 16, 16))


def test_a_frozen_conv0_takes_an_input_from_inference_mode():
    with torch.inference_mode():
        x = CPU.images(2, 3, 16, 16)
    models = model_pair(CPU)
    for model in models:
        model.features.conv0.requires_grad_(False)
        loss_of(model(x)).backward()
    assert_same(*map(state_of, models))


def test_scripted_features_can_be_indexed():
    features = torch.jit.script(model_pair(CPU)[1]).features
    assert (features[0].kernel_size, features[5][2].kernel_size) == ((7, 7), (1, 1))


def test_saved_tensors_may_come_back_in_another_layout(target):
    plain, efficient = model_pair(target)

    def transposed(tensor):
        return tensor.mT.contiguous().mT if tensor.dim() == 4 else tensor.clone()

    x = target.images(2, 3, 16, 16)
    expected = step(plain, x)
    with fused(target), torch.autograd.graph.saved_tensors_hooks(transposed, lambda t: t):
        assert_same(step(efficient, x), expected)

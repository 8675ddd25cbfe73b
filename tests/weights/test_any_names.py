"""Weights whose names are not the model's: paired by structure, in either channel order."""

import re
import string

import pytest
import safetensors.torch
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from namings import NAMINGS, Named
from torch import nn

import memdense
from memdense import load_weights
from support import assert_same, randomise_norms

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Many of its modules have equal shapes: 8 channels in the stem, in the bottlenecks and into each
# block, and 16 into each transition and the last norm.
SHAPE = {
    "growth_rate": 4,
    "block_config": (2, 2, 2),
    "num_init_features": 8,
    "bn_size": 2,
    "num_classes": 5,
}
ORDERS = ("input_first", "new_first")
OTHER_NAMINGS = sorted(NAMINGS.keys() - {"gpleiss"})


def trained(model):
    return randomise_norms(model).double().eval()


def ours(**changes):
    return trained(memdense.DenseNet(**SHAPE | changes, efficient=False))


def theirs(naming, order="input_first", **changes):
    return trained(Named(naming, order == "new_first", **SHAPE | changes))


def assert_equal_outputs(first, second):
    x = torch.randn(2, 3, 17, 16, dtype=torch.float64)
    with torch.no_grad():
        assert_same({"y": first(x)}, {"y": second(x)}, 1e-12)


def assert_refused(model, source, message, **options):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        load_weights(model, source, **options)
    assert_same(model.state_dict(), before, tolerance=0)


def alphabetical(model):
    return dict(sorted(model.state_dict().items()))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("naming", NAMINGS)
def test_each_naming_loads_from_a_sorted_file(naming, order, tmp_path):
    # Eleven layers, since the alphabet puts 10 before 2.
    shape = {"block_config": (2, 2, 2, 11) if naming == "bamos" else (2, 2, 2), "stem": "cifar"}
    source, model = theirs(naming, order, **shape), ours(**shape)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "weights")
    assert load_weights(model, tmp_path / "weights", channel_order=order) == ([], [])
    assert_equal_outputs(model, source)


@settings(max_examples=80)
@given(
    namings=st.tuples(*[st.sampled_from(sorted(NAMINGS))] * 2),
    orders=st.tuples(*[st.sampled_from(ORDERS)] * 2),
    shape=st.fixed_dictionaries(
        {
            "growth_rate": st.sampled_from([2, 4]),
            "block_config": st.lists(st.integers(1, 3), min_size=1, max_size=3),
            "num_init_features": st.sampled_from([4, 8]),
            "bn_size": st.integers(1, 2),
            "stem": st.sampled_from(["imagenet", "cifar"]),
            "bottleneck": st.booleans(),
            "compression_rate": st.sampled_from([0.5, 1]),
        }
    ),
    sort=st.booleans(),
    prefix=st.sampled_from(["", "module.", "model.net."]),
)
def test_any_naming_loads_into_any_other_or_is_ambiguous(namings, orders, shape, sort, prefix):
    source, model = (theirs(*each, **shape) for each in zip(namings, orders, strict=True))
    saved = alphabetical(source) if sort else source.state_dict()
    checkpoint = {"state_dict": {prefix + key: tensor for key, tensor in saved.items()}}
    try:
        left = load_weights(
            model, checkpoint, channel_order=orders[0], model_channel_order=orders[1]
        )
    except ValueError as error:
        # Lists store their modules in another order than they are called in.
        assert sort or any(naming.startswith("lists") for naming in namings)
        assert "more than one way" in str(error)
    else:
        assert left == ([], [])
        assert_equal_outputs(model, source)


@pytest.mark.parametrize("naming", ["andreasveit", "pytorchcv"])
def test_published_shapes(naming):
    if naming == "andreasveit":
        model, shape = memdense.DenseNetBC(100), (12, (16, 16, 16), 24, 4, 10)
    else:
        model, shape = memdense.DenseNet121(num_classes=2), (32, (6, 12, 24, 16), 64, 4, 2)
    stem = "cifar" if naming == "andreasveit" else "imagenet"
    source = randomise_norms(Named(naming, stem=stem, **dict(zip(SHAPE, shape, strict=True))))
    load_weights(model, alphabetical(source), channel_order="input_first")
    x = torch.randn(1, 3, 32, 32, dtype=torch.float64)
    with torch.no_grad():
        assert_same({"y": model.double().eval()(x)}, {"y": source.double().eval()(x)})


@pytest.mark.parametrize("naming", OTHER_NAMINGS)
def test_the_order_of_an_unknown_naming_is_asked_for(naming):
    ask = r"names of its own.*pass {}='new_first'.*memdense\.convert"
    assert_refused(ours(), theirs(naming).state_dict(), ask.format("channel_order"))
    message, source = ask.format("model_channel_order"), ours().state_dict()
    assert_refused(theirs(naming), source, message, channel_order="input_first")


def test_names_that_nearly_agree_say_nothing_of_the_order():
    assert_refused(theirs("bamos"), theirs("kuangliu", "new_first").state_dict(), "channel_order")
    layer = "features.denseblock{b}.denselayer{n}.: bn1 conv1 bn2 conv2"
    source = theirs((NAMINGS["gpleiss"][0], layer, *NAMINGS["gpleiss"][2:]), "new_first")
    assert_refused(model := ours(), source.state_dict(), "channel_order")
    load_weights(model, source.state_dict(), channel_order="new_first")
    assert_equal_outputs(model, source)


def test_one_class_needs_no_order_even_with_another_head():
    source, model = theirs("kuangliu", "new_first"), theirs("kuangliu", "new_first")
    assert load_weights(model, source.state_dict(prefix="module.")) == ([], [])
    assert_equal_outputs(model, source)
    model = theirs("kuangliu", "new_first", num_classes=2)
    with pytest.warns(UserWarning, match=r"keeps its own linear\.weight \(\(2, 16\)"):
        assert load_weights(model, source.state_dict()).paired_by_structure == {}
    assert torch.equal(model.trans2.conv.weight, source.trans2.conv.weight)


def test_the_pairs_are_reported():
    source = theirs("andreasveit").state_dict()
    pairs = load_weights(model := ours(), source, channel_order="input_first").paired_by_structure
    assert list(pairs) == list(model.state_dict())
    assert list(pairs.values()) == list(source)
    assert load_weights(model, ours().state_dict()).paired_by_structure == {}


def test_torchvisions_names_in_the_other_order():
    source, model = theirs("gpleiss", "new_first"), ours()
    saved = {key.replace("norm_final", "norm5"): t for key, t in source.state_dict().items()}
    assert saved.keys() == model.state_dict().keys()
    load_weights(model, saved, channel_order="new_first")
    assert_equal_outputs(model, source)


@pytest.mark.parametrize("backbone_only", [False, True])
def test_a_class_with_torchvisions_names_is_not_permuted_into_itself(backbone_only):
    naming = (*NAMINGS["gpleiss"][:3], "features.norm5 classifier")
    source, model = theirs(naming, "new_first"), theirs(naming, "new_first")
    both = {"channel_order": "new_first", "model_channel_order": "new_first"}
    for stated, missing in (both, reversed(both)):
        options = {stated: "new_first", "backbone_only": backbone_only}
        assert_refused(model, source.state_dict(), f"also pass {missing}=", **options)
    load_weights(model, source.state_dict(), **both)
    assert_equal_outputs(model, source)
    load_weights(model, (other := ours()).state_dict(), **both | {"channel_order": "input_first"})
    assert_equal_outputs(model, other)
    converted = memdense.convert(trained(torchvision.models.DenseNet(**SHAPE)))
    load_weights(converted, source.state_dict(), channel_order="new_first")
    assert_equal_outputs(converted, source)


def test_one_order_does_not_silence_the_guess_of_the_other():
    naming = ("conv1 bn0", NAMINGS["gpleiss"][1].removeprefix("features."), *NAMINGS["bamos"][2:])
    with pytest.warns(UserWarning, match="pass channel_order='input_first'$"):
        load_weights(ours(), theirs(naming).state_dict(), model_channel_order="input_first")
    with pytest.warns(UserWarning, match="pass model_channel_order='input_first'$"):
        load_weights(theirs(naming), ours().state_dict(), channel_order="input_first")
    load_weights(theirs(naming), ours().state_dict(), model_channel_order="input_first")


def test_only_a_head_of_one_layer_is_reordered():
    def with_head(model):
        model.classifier = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 5))
        return model

    source = with_head(theirs("gpleiss", "new_first")).state_dict()
    with pytest.warns(UserWarning, match=r"own classifier\.0\.weight \(its channels cannot be"):
        left = load_weights(with_head(ours()), source, channel_order="new_first")
    assert len(left.missing_keys) == 4


def test_an_added_module_is_not_left_in_the_wrong_order():
    source, model = ours(), ours()
    for each in (source, model):
        each.features.add_module("attention", nn.Conv2d(16, 16, 1))
    message = r"attention\.weight.*cannot be reordered"
    assert_refused(model, source.state_dict(), message, channel_order="new_first")


def test_norm_final_and_thops_counts_need_no_word():
    source, model, profiled = theirs("gpleiss"), ours(), ours()
    for module in (*source.modules(), *profiled.features.modules()):
        module.register_buffer("total_ops", torch.zeros(1))
        module.register_buffer("total_params", torch.zeros(1))
    assert load_weights(model, source.state_dict()) == ([], [])
    assert load_weights(profiled, model.state_dict()) == ([], [])
    assert_equal_outputs(profiled, source)


@pytest.mark.parametrize(
    ("old", "new"), [("norm5", "final_bn"), (r"features\.conv0", "stem"), ("transition", "down")]
)
def test_a_renamed_part_among_torchvisions_names(old, new):
    source, model = ours(), ours()
    saved = {re.sub(old, new, key): tensor for key, tensor in source.state_dict().items()}
    with pytest.warns(UserWarning, match=rf"by their order, role and shape: \S*{new}") as caught:
        assert load_weights(model, saved) == ([], [])
    assert caught[0].filename == __file__
    assert_equal_outputs(model, source)


def test_a_head_with_layers_before_it_as_in_torchreid():
    source, model = ours(), ours()
    source.fc = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    left = load_weights(model, source.state_dict(), backbone_only=True)
    assert "fc.0.weight" in left.unexpected_keys
    assert_equal_outputs(model.features, source.features)


def test_a_sequential_of_the_features_children():
    def children(model):
        return trained(nn.Sequential(*model.features.children()))

    source, model = (children(torchvision.models.DenseNet(**SHAPE)) for _ in range(2))
    assert load_weights(model, {"model": source.state_dict(), "epoch": 1}) == ([], [])
    assert_equal_outputs(model, source)
    assert load_weights(model[:6], source[:6].state_dict()) == ([], [])

    whole, options = ours(), {"channel_order": "input_first", "backbone_only": True}
    load_weights(whole, alphabetical(source), **options)
    assert_equal_outputs(whole.features, source)
    load_weights(model, (other := ours()).state_dict(), **options)
    assert_equal_outputs(model, other.features)


def test_equal_shapes_are_told_apart_by_the_stored_order_or_refused():
    source = theirs("one flat list")
    words = [a + b for a in string.ascii_lowercase[::-1] for b in "ba"]
    saved = {
        re.sub(r"\d+", lambda number: words[int(number[0])], key): tensor
        for key, tensor in source.state_dict().items()
    }
    load_weights(model := ours(), saved, channel_order="input_first")
    assert_equal_outputs(model, source)
    message = "more than one way: their names do not say.*convert"
    assert_refused(ours(), dict(sorted(saved.items())), message, channel_order="input_first")


def test_two_norms_that_could_swap_are_named():
    message = r"block1\.\w*norms\.0 and block1\.\w*norms\.0 could be in each other's place"
    source = alphabetical(theirs("lists of modules", block_config=(1,)))
    assert_refused(ours(), source, message, channel_order="input_first")


def test_two_networks_need_a_prefix():
    raw, average, options = theirs("bamos"), theirs("bamos"), {"channel_order": "input_first"}
    nested = {"raw": raw.state_dict(), "ema": average.state_dict()}
    for source in (nested, nn.ModuleDict({"raw": raw, "ema": average}).state_dict()):
        for model in (ours(), theirs("bamos")):
            assert_refused(model, source, "prefix='raw' or prefix='ema'", **options)
            assert load_weights(model, source, prefix="ema", **options) == ([], [])
            assert_equal_outputs(model, average)


@pytest.mark.parametrize(
    ("changes", "added", "message"),
    [
        ({"block_config": (2, 2, 3)}, {}, r"no place for dense3\.2\.bn1\.weight"),
        ({"growth_rate": 2}, {}, "shapes differ"),
        ({"bias": True}, {}, r"no place for conv1\.bias.*convert"),
        ({}, {"dense1.0.se.weight": (16, 4)}, r"no place for dense1\.0\.se\.weight"),
        ({}, {"dense1.0.gamma": (4,)}, r"no place for dense1\.0\.gamma"),
        ({}, {"prelu.weight": (1,)}, r"no place for prelu\.weight"),
        ({}, {"extra.weight": (16, 16, 1, 1)}, r"holds no DenseNet.*convert"),
    ],
)
def test_another_network_is_refused(changes, added, message):
    source = theirs("bamos", **changes).state_dict() | {k: torch.ones(s) for k, s in added.items()}
    assert_refused(ours(), source, message, channel_order="input_first")


def test_a_resnet_is_no_densenet():
    with torch.device("meta"):
        source = torchvision.models.resnet50().state_dict()
    assert_refused(ours(), source, "holds no DenseNet")


def test_a_constructor_takes_the_order(tmp_path):
    source = theirs("kuangliu", "new_first", stem="cifar", bn_size=4).float()
    torch.save({"net": source.state_dict(), "loss": nn.CrossEntropyLoss()}, tmp_path / "ckpt.pth")
    options = {"num_classes": 5, "weights": tmp_path / "ckpt.pth"}
    model = memdense.DenseNetBC(16, 4, **options, channel_order="new_first")
    assert_equal_outputs(model.double().eval(), source.double())
    with pytest.raises(ValueError, match="channel_order must be one of 'input_first'"):
        memdense.DenseNetBC(16, 4, **options, channel_order="new")

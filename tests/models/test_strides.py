"""Strides for each axis, which thin volumes need."""

import ast

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import memdense
from memdense._utils.strides import downsampling_of
from support import SMALL, assert_same_step, model_pair

DEEP = SMALL | {"block_config": (1, 1, 1, 1)}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("strides", "size", "left"),
    [
        ((2, 2, 1), (33, 40, 3), (1, 1, 3)),
        ([(2, 2, 1), (2, 2, 1), 2, 2, 2], (33, 29, 11), (1, 1, 1)),
        ([(1, 2, 2), 1, (2, 1, 2), (1, 2, 1), 1], (5, 9, 12), (2, 2, 3)),
        ([2, 1, 2, 1, 2], (17, 24), (2, 3)),
        ([1, 2, 1, 2, 2], (37,), (4,)),
    ],
    ids=str,
)
def test_fused_and_equal_to_plain(fast_target, strides, size, left, training):
    models = model_pair(fast_target, **DEEP, spatial_dims=len(size), strides=strides)
    x = fast_target.images(3, 3, *size)
    assert_same_step(fast_target, *(model.train(training) for model in models), x)
    assert models[1].features(x).shape[2:] == left


def test_an_axis_with_a_stride_of_1_is_not_pooled():
    pool = memdense.DenseNet(**DEEP, spatial_dims=3, strides=(2, 2, 1)).features.pool0
    x = torch.arange(5.0).expand(1, 1, 4, 4, 5)
    assert torch.equal(pool(x), x[:, :, :2, :2])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((384, 384, 11), [(2, 2, 1)] * 2 + [(2, 2, 2)] * 3),
        ((250, 320, 18), [(2, 2, 1)] + [(2, 2, 2)] * 4),
    ],
)
def test_real_scans_pass_through_densenet121(size, expected):
    with torch.device("meta"):
        usual = memdense.DenseNet121(spatial_dims=3, efficient=False)
        assert downsampling_of(usual.features).strides_for(size) == expected
        model = memdense.DenseNet121(spatial_dims=3, strides=expected, efficient=False)
        assert model(torch.empty(1, 3, *size)).shape == (1, 1000)


@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
@pytest.mark.parametrize("size", [(40, 33, 7), (1, 64, 64), (7, 7, 7), (40, 5), (3,)], ids=str)
def test_the_error_for_a_thin_input_shows_strides_that_work(size, stem):
    config, x = DEEP | {"spatial_dims": len(size), "stem": stem}, torch.randn(1, 3, *size)
    with pytest.raises(ValueError, match=r"too small.*build the model with strides=") as caught:
        memdense.DenseNet(**config)(x)
    strides = ast.literal_eval(str(caught.value).partition("strides=")[2])
    assert memdense.DenseNet(**config, strides=strides)(x).shape == (1, 1000)


def test_the_smallest_size_follows_the_strides():
    model = memdense.DenseNet(**DEEP, spatial_dims=3, strides=(2, 2, 1))
    with pytest.raises(ValueError, match=r"works is 29x29x1\."):
        model(torch.randn(2, 3, 28, 64, 4))
    with pytest.raises(ValueError, match=r"batch of one 32x32x1 volume.*29x29x2 or more"):
        model(torch.randn(1, 3, 32, 32, 1))


@settings(max_examples=40)
@given(
    size=st.tuples(st.integers(1, 35), st.integers(1, 35)),
    strides=st.lists(st.tuples(*[st.sampled_from([1, 2])] * 2), min_size=5, max_size=5),
    stem=st.sampled_from(["imagenet", "cifar"]),
)
def test_the_suggested_strides_work_and_change_only_where_needed(size, strides, stem):
    def works(strides, batch):
        features = memdense.DenseNet(**DEEP, stem=stem, strides=strides, efficient=False).features
        try:
            torch.nn.Sequential(*features)(torch.ones(batch, 3, *size))
        except (RuntimeError, ValueError):
            return False, downsampling_of(features)
        return True, downsampling_of(features)

    strides = strides if stem == "imagenet" else strides[2:]
    worked, downsampling = works(strides, 2)
    suggested = downsampling.strides_for(size)
    assert works(suggested, 2 if worked or max(size) == 1 else 1)[0]
    assert (suggested == strides) == worked


@pytest.mark.parametrize(
    ("strides", "error", "message"),
    [
        (3, ValueError, "strides must be 1 or 2"),
        ((2, 1), ValueError, "3 axes, or 5 strides, for the stem's convolution, its pooling and"),
        ([(2, 2, 1)] * 3, ValueError, "or 5 strides"),
        ([2, 2, (2, 1), 2, 2], ValueError, r"strides\[2\] must be 1 or 2.*3 axes"),
        ("2x2x1", TypeError, "strides must be"),
    ],
)
def test_bad_strides_are_named(strides, error, message):
    with pytest.raises(error, match=message):
        memdense.DenseNet(**DEEP, spatial_dims=3, strides=strides)

from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from skimage import data

import memdense
from support import assert_same, randomise_norms, run_python

needs_weights = pytest.mark.usefixtures("imagenet_weights")


@needs_weights
def test_recognises_photographs_and_loads_into_torchvision():
    preset = torchvision.models.DenseNet121_Weights.IMAGENET1K_V1
    photos = (torch.from_numpy(photo).permute(2, 0, 1) for photo in (data.coffee(), data.chelsea()))
    x = torch.stack([preset.transforms()(photo) for photo in photos])
    ours, theirs = memdense.DenseNet121(weights="imagenet"), torchvision.models.densenet121()
    theirs.load_state_dict(ours.state_dict())
    with torch.no_grad():
        logits = ours.eval()(x)
        torch.testing.assert_close(logits, theirs.eval()(x), rtol=0, atol=1e-4)
    coffee, cat = (preset.meta["categories"][index] for index in logits.argmax(1))
    assert coffee == "espresso"
    assert cat in ("tabby", "tiger cat", "Egyptian cat")


@needs_weights
@pytest.mark.filterwarnings("error:the backbone is loaded")
def test_a_grey_model_with_a_new_head_keeps_the_backbone():
    colour = memdense.DenseNet121(weights="imagenet").double().eval()
    grey = memdense.DenseNet121(weights="imagenet", in_channels=1, num_classes=14).double().eval()
    x = torch.randn(1, 1, 32, 32, dtype=torch.float64)
    assert grey(x).shape == (1, 14)
    # The conv_weights were summed in float32.
    assert_same({"y": grey.features(x)}, {"y": colour.features(x.expand(1, 3, 32, 32))}, 1e-5)


@needs_weights
@pytest.mark.parametrize(
    "change", [{"growth_rate": 8}, {"block_config": (6, 12, 24)}, {"spatial_dims": 1}]
)
def test_a_changed_architecture_has_no_weights(change):
    with pytest.raises(ValueError, match=r"no ImageNet weights exist for this variant.*features\."):
        memdense.DenseNet121(weights="imagenet", **change)


@needs_weights
@pytest.mark.parametrize("channels", [2, 4, 7])
def test_any_channels_get_timms_stem(channels):
    colour = memdense.DenseNet121(weights="imagenet").features.conv0.weight
    stem = memdense.DenseNet121(weights="imagenet", in_channels=channels).features.conv0.weight
    torch.testing.assert_close(stem, timm.models.adapt_input_conv(channels, colour.detach()))


@needs_weights
@pytest.mark.parametrize(
    ("options", "axis"),
    [({"strides": (1, 2, 2)}, 0), ({"strides": (2, 2, 1)}, 2), ({}, 2), ({"slice_axis": 1}, 1)],
    ids=str,
)
def test_a_volume_of_one_image_gets_that_images_logits(options, axis):
    flat = memdense.DenseNet121(weights="imagenet", in_channels=1).eval()
    solid = memdense.DenseNet121(weights="imagenet", in_channels=1, spatial_dims=3, **options)
    x = torch.randn(1, 1, 33, 40)
    volume = torch.stack([x] * (2 if "strides" in options else 29), 2 + axis)
    with torch.no_grad():
        assert_same({"y": solid.eval()(volume)}, {"y": flat(x)}, 1e-4)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_file_is_inflated_along_the_axis_given_and_every_tap_trains(axis, tmp_path):
    flat = randomise_norms(memdense.DenseNetBC(10, 4)).eval()
    torch.save(flat.state_dict(), tmp_path / "flat.pt")
    strides = tuple(1 if other == axis else 2 for other in range(3))
    build = partial(memdense.DenseNetBC, 10, 4, spatial_dims=3, strides=strides)
    with pytest.raises(ValueError, match="to inflate them, pass slice_axis"):
        build(weights=tmp_path / "flat.pt")
    solid = build(weights=tmp_path / "flat.pt", slice_axis=axis).double().eval()
    slices = torch.randn(3, 2, 3, 8, 9, dtype=torch.float64).unbind()
    expected = torch.stack([flat.double().features(x) for x in slices], 2 + axis)
    result = solid.features(torch.stack(slices, 2 + axis))
    assert_same({"y": result}, {"y": expected})
    result.square().sum().backward()
    assert solid.features.conv0.weight.grad.any(0).all()


def test_densenet264_has_no_weights():
    with pytest.raises(ValueError, match=r"no ImageNet weights exist for DenseNet264.*DenseNet201"):
        memdense.DenseNet264(weights="imagenet")


def test_offline_says_so(tmp_path):
    script = (
        "import memdense\n"
        "try: memdense.DenseNet121(weights='imagenet')\n"
        "except OSError as error: print(error)"
    )
    message = run_python("-c", script, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "timm/densenet121.tv_in1k" in message
    assert "If this machine is offline" in message


def test_densenet_bc_has_no_imagenet_weights():
    with pytest.raises(ValueError, match="no ImageNet weights exist for DenseNetBC"):
        memdense.DenseNetBC(10, weights="imagenet")


builders = pytest.mark.parametrize(
    "build",
    [partial(memdense.DenseNet264, (1, 2), 4, 8), partial(memdense.DenseNetBC, 10, 4)],
    ids=["named", "BC"],
)


@builders
@pytest.mark.parametrize("spell", [Path, str, lambda path: path.name, lambda _: "~/best"])
def test_weights_may_be_a_path(build, spell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    saved = randomise_norms(build()).state_dict()
    torch.save({"model": saved}, tmp_path / "best")
    loaded = build(weights=spell(tmp_path / "best")).state_dict()
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@builders
def test_a_path_gives_a_grey_stem_and_says_that_the_head_is_new(build, tmp_path):
    colour = randomise_norms(build()).double().eval()
    torch.save(colour.state_dict(), tmp_path / "colour.pt")
    with pytest.warns(UserWarning, match=r"keeps its own classifier\.weight") as caught:
        grey = build(weights=tmp_path / "colour.pt", in_channels=1, num_classes=14).double().eval()
    assert caught[0].filename == __file__
    x = torch.randn(1, 1, 16, 16, dtype=torch.float64)
    assert grey(x).shape == (1, 14)
    assert_same({"y": grey.features(x)}, {"y": colour.features(x.expand(1, 3, 16, 16))}, 1e-5)


@builders
def test_weights_that_are_neither_a_name_nor_a_file(build, tmp_path):
    for weights in ("DEFAULT", "", True, False, torchvision.models.DenseNet121_Weights.DEFAULT):
        with pytest.raises(ValueError, match="weights must be None, 'imagenet' or a file's path"):
            build(weights=weights)
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        build(weights=str(tmp_path / "absent.pt"))

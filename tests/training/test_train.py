"""`memdense train`: its recipes, options and output."""

import copy
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import memdense
from memdense.images import find_images, read_image
from memdense.training.loading.batches import in_batches
from memdense.training.trainer import Trainer
from support import counting_ops, run_python
from support.training import (
    CLASSES,
    TINY_RUN,
    command,
    make_folders,
    metrics_in,
    refusal,
    same_weights,
    train,
)


@pytest.fixture
def data(tmp_path):
    return make_folders(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def steps_of(data, out, *options):
    """The optimiser's settings at each step, and the run's checkpoint."""
    groups, step = [], Trainer._step

    def spy(trainer, *args):
        loss = step(trainer, *args)
        groups.append(trainer.optimiser.param_groups[0] | {"kind": type(trainer.optimiser)})
        return loss

    with mock.patch.object(Trainer, "_step", spy):
        return groups, train(data, out, *options)


def test_the_metrics_are_those_of_the_saved_model(tmp_path, out, device):
    data = make_folders(tmp_path / "data", train=3, val=3)
    run = train(data, out, "--device", device, "--precision", "float32")
    model = memdense.DenseNetBC(10, 2, num_classes=3)
    assert memdense.load_weights(model, out) == ([], [])
    images = torch.stack([run.preprocessing(read_image(p)) for p in find_images(data / "val")])
    logits, labels = model.eval()(images).detach(), torch.arange(3).repeat_interleave(3)
    first, last = metrics_in(out)
    assert (first["epoch"], last["epoch"]) == (1, 2)
    assert last["val_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    assert last["val_accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean())
    assert [done for done, _ in run.curve] == pytest.approx(np.arange(1, 7) / 3)
    assert Image.open(out / "curves.png").format == "PNG"
    visible = {path.name for path in out.iterdir()} - {".lock"}
    assert visible == {"best.pt", "checkpoint.pt", "curves.png", "metrics.jsonl"}


def test_plain_and_efficient_runs_agree(data, tmp_path):
    with counting_ops() as counts:
        plain = train(data, tmp_path / "plain", "--plain", "--recipe", "paper")
        assert not counts
        efficient = train(data, tmp_path / "efficient", "--recipe", "paper")
        assert counts
    torch.testing.assert_close(efficient.model, plain.model, rtol=1e-3, atol=1e-4)


def test_the_default_recipe_warms_up_over_a_tenth_and_then_falls(data, out):
    steps, run = steps_of(data, out, "--batch-size", 1, "--epochs", 3)
    rates = np.array([step["lr"] for step in steps])
    middles = (np.arange(27) + 0.5) / 27
    np.testing.assert_allclose(rates, np.interp(middles, [0, 0.1, 1], [0, 1e-3, 0]))
    assert (steps[0]["kind"], steps[0]["weight_decay"]) == (torch.optim.AdamW, 1e-4)
    assert (run.settings.label_smoothing, run.settings.augment) == (0.1, False)


def test_the_papers_recipe(data, out):
    steps, run = steps_of(data, out, "--recipe", "paper", "--epochs", 4)
    assert [step["lr"] for step in steps] == pytest.approx([0.1] * 6 + [0.01] * 3 + [0.001] * 3)
    wanted = {"kind": torch.optim.SGD, "momentum": 0.9, "nesterov": True, "dampening": 0}
    assert {name: steps[0][name] for name in wanted} == wanted
    assert steps[0]["weight_decay"] == 1e-4
    assert (run.settings.label_smoothing, run.settings.augment) == (0, True)


@pytest.mark.parametrize(("recipe", "stem", "fan"), [("paper", 64, 0), ("adamw", 16, 1)])
def test_the_papers_recipe_builds_the_model_as_their_code_does(data, tmp_path, recipe, stem, fan):
    options = ["--model", "basic-13", "--growth-rate", 32, "--lr", 0, "--epochs", 1]
    run = train(data, tmp_path / "first", *options, "--recipe", recipe)
    assert len(run.model["features.conv0.weight"]) == stem
    for name, weight in run.model.items():
        if weight.ndim == 4:  # [out, in, 3, 3] or [out, in, 1, 1]
            expected = (2 / (weight.shape[fan] * weight[0, 0].numel())) ** 0.5
            assert weight.std().item() == pytest.approx(expected, rel=0.1), name

    assert command("predict", data / "val", "--run", tmp_path / "first").exit_code == 0
    other = "adamw" if recipe == "paper" else "paper"
    more = train(
        data, tmp_path / "more", *options, "--recipe", other, "--weights", tmp_path / "first"
    )
    assert torch.equal(more.model["features.conv0.weight"], run.model["features.conv0.weight"])


@pytest.fixture(scope="module")
def usual_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("usual")
    return train(make_folders(root / "data"), root / "out", "--epochs", 1)


@pytest.mark.parametrize(
    "option",
    [
        "--seed=1",
        "--augment",
        "--augment-with=rotate",
        "--dropout=0.2",
        "--lr=0.01",
        "--weight-decay=1",
        "--label-smoothing=0",
        "--precision=bfloat16",
    ],
)
def test_each_option_changes_the_weights(data, out, usual_run, option):
    assert not same_weights(train(data, out, "--epochs", 1, option), usual_run)


@pytest.mark.parametrize(
    ("count", "batch", "at_least", "sizes"),
    [
        (9, 4, 2, [3, 3, 3]),
        (10, 4, 2, [4, 4, 2]),
        (3, 8, 2, [3]),
        (3, 8, 4, [3]),
        (2, 1, 2, [1, 1]),
        (11, 8, 4, [6, 5]),
        (7, 2, 2, [3, 2, 2]),
    ],
)
def test_a_tiny_last_batch_is_evened_out(count, batch, at_least, sizes):
    assert [len(each) for each in in_batches(np.arange(count), batch, at_least)] == sizes


def test_a_last_batch_of_one_trains_where_batchnorm_would_see_one_value(data, out):
    run = train(data, out, "--image-size", 4, "--model", "basic-7", "--epochs", 1)
    assert run.model["features.norm5.num_batches_tracked"] == 3


def test_fine_tunes_a_file_with_names_of_its_own(data, out, tmp_path):
    source = memdense.DenseNetBC(10, 2, num_classes=3).state_dict()
    saved = {key.replace("denselayer", "unit"): tensor for key, tensor in source.items()}
    torch.save(saved, tmp_path / "theirs.pt")
    options = ["--weights", tmp_path / "theirs.pt", "--lr", 0, "--epochs", 1]
    assert "add --channel-order new_first" in refusal(data, out, *options)
    run = train(data, out, *options, "--channel-order", "new_first")
    # The last block has 2 new channels.
    assert torch.equal(run.model["classifier.weight"], source["classifier.weight"].roll(-2, 1))
    assert "--channel-order is for" in refusal(data, tmp_path / "new", "--channel-order=new_first")


def test_fine_tunes_a_run_on_other_classes(data, tmp_path, recwarn):
    first = train(data, tmp_path / "first", "--epochs", 1)
    other = make_folders(tmp_path / "other", classes=("a", "b"))
    options = ["--weights", tmp_path / "first", "--lr", 0, "--epochs", 1]
    second = train(other, tmp_path / "second", *options)
    assert torch.equal(second.model["features.conv0.weight"], first.model["features.conv0.weight"])
    assert len(second.model["classifier.bias"]) == 2
    assert not [each for each in recwarn if "backbone" in str(each.message)]


@pytest.mark.parametrize("classes", [CLASSES, ("x", "y", "z")], ids=["same", "other"])
def test_a_run_gives_its_model_and_size_and_its_head_only_for_its_own_classes(
    data, tmp_path, classes
):
    for path in data.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    grey = train(data, tmp_path / "grey", "--epochs", 1)
    colour, out = make_folders(tmp_path / "colour", classes), tmp_path / "out"
    options = ["--weights", tmp_path / "grey", "--epochs", 1, "--lr", 0, "--workers", 0]
    assert command("train", colour, "--out", out, *options).exit_code == 0
    run = torch.load(out / "checkpoint.pt", map_location="cpu")
    assert [run["settings"][name] for name in ("model", "growth_rate", "image_size")] == [
        "bc-10",
        2,
        8,
    ]
    stem, head = "features.conv0.weight", "classifier.weight"
    torch.testing.assert_close(run["model"][stem].sum(1, keepdim=True), grey.model[stem])
    assert torch.equal(run["model"][head], grey.model[head]) == (classes == CLASSES)


@pytest.mark.usefixtures("imagenet_weights")
def test_fine_tunes_imagenet_weights(data, out):
    network = ["--model", 121, "--growth-rate", 32, "--image-size", 32, "--weights", "imagenet"]
    run = train(data, out, *network, "--epochs", 1, "--batch-size", 9, "--lr", 1e-5)
    stem = memdense.DenseNet121(weights="imagenet").features.conv0.weight
    assert 0 < (run.model["features.conv0.weight"] - stem).abs().max() < 1e-4


def test_a_diverged_epoch_does_not_replace_the_checkpoint(data, out):
    epoch, saved = Trainer.train_epoch, {}

    def diverging(trainer, number):
        if number == 2:
            saved.update(copy.deepcopy(trainer.model.state_dict()))
            trainer.model.classifier.bias.data.fill_(torch.nan)
        return epoch(trainer, number)

    with mock.patch.object(Trainer, "train_epoch", diverging):
        assert "no longer finite" in refusal(data, out)
    torch.testing.assert_close(torch.load(out / "checkpoint.pt")["model"], saved, rtol=0, atol=0)


def test_a_terminal_gets_a_progress_bar(data, out, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    bar = command("train", data, "--out", out, *TINY_RUN, "--epochs", 1).stderr
    for text in ("Epoch 1/1", "loss", "images/s", "peak"):
        assert text in bar


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "resnet"], "bc-DEPTH"),
        (["--model", "bc-11"], "10 or 16"),
        (["--image-size", 3], "4x4"),
        (["--image-size", "8x"], "HEIGHTxWIDTH"),
        (["--image-size", "0x8"], "HEIGHTxWIDTH"),
        (["--image-size", "8x70000"], "HEIGHTxWIDTH"),
        (["--device", "tpu"], "device must be"),
        (["--weights", "imagenet"], "no imagenet weights exist"),
        (["--weights", "absent.pt"], "absent.pt is neither imagenet nor a file"),
        (["--plain", "--sync-bn"], "--sync-bn with --plain needs GPUs"),
        (["--data-dir", "."], "DATA must be"),
    ],
)
def test_bad_options_exit_with_the_cause_and_leave_the_folder_free(data, out, options, message):
    assert message in refusal(data, out, *options)
    assert not list(out.glob("[!.]*"))


def test_without_the_extra_train_says_how_to_get_it(data, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for name in ("run", "output", "curves"):
        monkeypatch.delitem(sys.modules, f"memdense.training.{name}", raising=False)
        monkeypatch.delattr(memdense.training, name, raising=False)
    assert 'pip install ".[train]"' in refusal(data, out)


def test_the_command_line_does_not_import_the_extra():
    extras = {"matplotlib", "pandas", "pydicom", "sklearn", "torchvision"}
    code = f"import sys, memdense.cli; print(*{extras} & set(sys.modules))"
    assert run_python("-c", code).strip() == ""

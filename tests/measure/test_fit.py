"""`peak_memory`, `max_batch_size` and `memdense fit`."""

import copy
import gc
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import memdense
from memdense.cli import app
from memdense.fit import extrapolation, limits, search
from memdense.fit.axes import RandomInputs, repeats_of
from memdense.fit.budget import parse_budget
from memdense.fit.limits import MemoryLimits, allocator_capped
from memdense.measure.meters import peak_bytes
from memdense.measure.step import metered
from support import SMALL, TINY, chunks_of

MB = 10**6
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
OPTIMISERS = {"adamw": torch.optim.AdamW, "sgd": partial(torch.optim.SGD, momentum=0.9)}


def train(build, shape, precision="float32", optimiser="adamw", device=CPU):
    """An ordinary training loop, which shares no code with the meter."""
    model = build().to(device)
    stepper = OPTIMISERS[optimiser](model.parameters())
    x = torch.randn(shape, device=device)
    for _ in range(2):
        stepper.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            outputs = tree_leaves(model(x))
            loss = sum(
                F.cross_entropy(y, y.new_zeros(y[:, 0].shape, dtype=torch.long)) for y in outputs
            )
        loss.backward()
        stepper.step()
        del outputs, loss


def real_peak(*arguments, **options):
    """All that the loop allocates, from before its model exists."""
    return peak_bytes(lambda: train(*arguments, **options), CPU)


def wide_head():
    """Its peak lies in the optimiser's step until the batch is large."""
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 4096), nn.ReLU(), nn.Linear(4096, 5))


def half_frozen():
    model = memdense.DenseNet(**SMALL)
    model.features[:6].requires_grad_(False)
    return model


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = memdense.DenseNet(**TINY).features
        self.head = nn.Conv2d(self.encoder.norm5.num_features, 3, 1)

    def forward(self, x):
        coarse = self.head(self.encoder(x))
        return {"masks": [coarse, F.interpolate(coarse, scale_factor=2)]}


def converted():
    return memdense.convert(torchvision.models.DenseNet(**SMALL, num_classes=5))


CASES = {
    "plain": (partial(memdense.DenseNetBC, 16, efficient=False), (3, 16, 16), {}),
    "efficient": (partial(memdense.DenseNetBC, 16), (3, 16, 16), {"optimiser": "sgd"}),
    "bfloat16": (partial(memdense.DenseNetBC, 10), (3, 16, 16), {"precision": "bfloat16"}),
    "converted": (converted, (3, 80, 80), {}),
    "3-D": (partial(memdense.DenseNet, **TINY, spatial_dims=3, in_channels=1), (1, 9, 9, 9), {}),
    "dict of lists": (Segmenter, (3, 24, 24), {}),
    "wide head": (wide_head, (3, 8, 8), {}),
    "half frozen": (half_frozen, (3, 80, 80), {}),
}
cases = pytest.mark.parametrize(("build", "sample", "options"), CASES.values(), ids=CASES)


@pytest.fixture(autouse=True, scope="module")
def _quicker_collections():
    """Each reading collects garbage first, and would spend its time on the imported modules."""
    torch.optim.SGD(nn.Linear(1, 1).parameters())  # The first one imports the compiler.
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def small_machine(monkeypatch):
    """Everything a fortieth of its size, so that a budget too large to try can be checked."""
    monkeypatch.setattr(limits, "_CPU_TRIAL_BYTES", limits._CPU_TRIAL_BYTES // 40)
    monkeypatch.setattr(extrapolation, "_LINEAR_FROM_BYTES", extrapolation._LINEAR_FROM_BYTES // 40)
    with chunks_of(2**21 // 40):
        yield


@cases
def test_peak_memory_is_that_of_a_training_loop(build, sample, options):
    peak = memdense.peak_memory(build(), torch.randn(8, *sample), **options)
    real = real_peak(build, (8, *sample), **options)
    assert real <= peak <= 1.02 * real


def test_each_part_of_the_peak_can_be_left_out():
    model, x = nn.Linear(1000, 1000, bias=False), torch.randn(1, 1000)

    def copies_of_the_weights(**options):
        return round(memdense.peak_memory(model, x, **options) / model.weight.nbytes)

    assert copies_of_the_weights() == 6  # A gradient, two moments and two temporaries.
    assert copies_of_the_weights(optimiser=partial(torch.optim.AdamW, fused=True)) == 4
    assert copies_of_the_weights(optimiser=None) == 2
    assert copies_of_the_weights(optimiser=None, weights_and_input=False) == 1
    assert copies_of_the_weights(training=False) == 1
    assert copies_of_the_weights(training=False, weights_and_input=False) == 0
    assert copies_of_the_weights(optimiser=None, loss=lambda y: (y.t() @ y).sum()) == 2
    assert copies_of_the_weights(optimiser=None, loss=lambda y: y.repeat(5000, 1).sum()) == 6


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_model_in_eval_mode_is_measured_training(context):
    model, x = memdense.DenseNet(**SMALL, drop_rate=0.5), torch.randn(4, 3, 32, 32)
    expected = memdense.peak_memory(model, x)
    with context():
        assert memdense.peak_memory(model.eval(), x.clone()) == expected


def assert_close_and_not_too_high(peak_at, answer, budget):
    assert peak_at(answer) <= budget < peak_at(int(1.1 * answer) + 1)


@cases
def test_the_largest_batch_by_real_steps(build, sample, options):
    batch = memdense.max_batch_size(build(), torch.randn(3, *sample), "21MB", **options)
    assert_close_and_not_too_high(
        lambda n: real_peak(build, (n, *sample), **options), batch, 21 * MB
    )


@cases
@pytest.mark.usefixtures("small_machine")
def test_the_largest_batch_beyond_what_was_tried(build, sample, options):
    model, tried = build(), []
    model.register_forward_pre_hook(lambda _, inputs: tried.append(len(inputs[0])))
    batch = memdense.max_batch_size(model, torch.randn(1, *sample), 120 * MB, **options)
    assert batch > max(tried)
    assert_close_and_not_too_high(
        lambda n: real_peak(build, (n, *sample), **options), batch, 120 * MB
    )


@pytest.mark.usefixtures("small_machine")
def test_the_convolutions_that_one_thread_takes_for_larger_batches_count():
    build, threads = partial(memdense.DenseNetBC, 10, efficient=False), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        batch = memdense.max_batch_size(build(), torch.randn(1, 3, 64, 64), 110 * MB)
        assert torch.get_num_threads() == 1
        assert_close_and_not_too_high(lambda n: real_peak(build, (n, 3, 64, 64)), batch, 110 * MB)
    finally:
        torch.set_num_threads(threads)


def test_a_batch_of_one_that_cannot_train_is_passed_over():
    model, x = memdense.DenseNet(**SMALL), torch.randn(2, 3, 8, 8)
    needed = memdense.peak_memory(model, x)
    assert memdense.max_batch_size(model, x[:1], f"{needed} B") == 2
    with pytest.raises(ValueError, match=rf"no batch fits .* takes {needed / 1000:.4g} kB"):
        memdense.max_batch_size(model, x[:1], f"{needed - 1} B")


def test_a_batch_of_one_that_takes_more_than_two_is_passed_over():
    # For one small volume, torch unfolds the input.
    model, x = nn.Conv3d(16, 2, 3, padding=1), torch.randn(2, 16, 16, 16, 16)
    needed = memdense.peak_memory(model, x)
    assert memdense.peak_memory(model, x[:1]) > needed
    assert memdense.max_batch_size(model, x, needed) == 2


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "call", [memdense.peak_memory, partial(memdense.max_batch_size, budget="2MB")]
)
@pytest.mark.parametrize("kind", ["efficient", "checkpointed", "wrapped", "eval"])
def test_the_model_is_left_as_it_was(kind, call, fails):
    model = memdense.DenseNet(**SMALL, drop_rate=0.2)
    if kind == "checkpointed":
        model = torchvision.models.DenseNet(**SMALL, drop_rate=0.2, memory_efficient=True)
    x = torch.randn(2, 3, 32, 32, requires_grad=True)
    if kind == "wrapped":
        forward = model.forward
        model.forward = lambda x: vars(model).update(last=forward(x)) or model.last
    model(x).sum().backward()
    model.train(kind != "eval").features.norm5.train(kind == "eval")
    pending = model(x).sum()

    def objects():
        attributes = [value for module in model.modules() for value in vars(module).values()]
        return [*model.parameters(), *model.buffers(), *attributes]

    def values():
        grads = [tensor.grad for tensor in (x, *model.parameters())]
        return [x.detach(), *model.state_dict().values(), *grads, torch.get_rng_state()]

    objects_before, values_before = objects(), copy.deepcopy(values())
    if fails:
        with pytest.raises(ZeroDivisionError):
            call(model, x, loss=lambda _: 1 / 0)
    else:
        assert call(model, x) > 0
    assert all(a is b for a, b in zip(objects(), objects_before, strict=True))
    assert all(torch.equal(a, b) for a, b in zip(values(), values_before, strict=True))
    pending.backward()  # Raises if a tensor that it saved was written to.


def test_a_parameter_that_is_also_in_a_plain_list_keeps_its_gradient():
    model = nn.Linear(4, 4)
    scales = [model.bias]
    model.register_forward_hook(lambda _, __, y: y * scales[0])
    model.bias.grad = torch.ones(4)
    memdense.peak_memory(model, torch.randn(2, 4))
    assert model.bias.grad.tolist() == [1] * 4


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(("budget", "least"), [(50 * MB, 0.85), (400 * MB, 0.6)])
def test_a_loss_over_all_pairs_is_not_scaled_up_in_proportion(budget, least):
    def pairs(z):
        return F.cross_entropy(z @ z.T, torch.arange(len(z)))

    model = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 8))
    batch = memdense.max_batch_size(model, torch.randn(2, 8), budget, loss=pairs)
    assert least < memdense.peak_memory(model, torch.randn(batch, 8), loss=pairs) / budget <= 1


def test_tied_weights_count_once():
    model, x = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 50)), torch.randn(1, 50)
    untied = memdense.peak_memory(model, x, training=False)
    model[1].weight = model[0].weight
    assert untied - memdense.peak_memory(model, x, training=False) == model[0].weight.nbytes


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("8GB", 8 * 10**9),
        (" 8 GiB ", 8 * 2**30),
        ("500mb", 500 * MB),
        ("1.5G", 1500 * MB),
        ("81559MiB", 81559 * 2**20),
        ("8e9", 8 * 10**9),
        (8e9, 8 * 10**9),
        (2**30, 2**30),
    ],
)
def test_budgets(text, amount):
    assert parse_budget(text) == amount


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"budget": 8}, ValueError, "needs a unit: '8GB'"),
        ({"budget": "8"}, ValueError, "needs a unit"),
        ({"budget": "lots"}, ValueError, "like 8GB"),
        ({"budget": "0GB"}, ValueError, "above 0"),
        ({"budget": float("nan")}, ValueError, "above 0"),
        ({"budget": "1e400GB"}, ValueError, "at most 100 TB"),
        ({"budget": 10**400}, ValueError, "at most 100 TB"),
        ({"budget": True}, TypeError, "bytes or text"),
        ({"budget": None}, ValueError, "only a GPU has a default"),
        ({"model": "121"}, TypeError, "torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, ValueError, "lazy"),
        ({"model": nn.Linear(4, 2).requires_grad_(False)}, ValueError, "nothing to train"),
        ({"model": memdense.DenseNet(**TINY)}, ValueError, "must have 4 dimensions"),
        ({"example": (2, 4)}, TypeError, "torch.Tensor, not tuple"),
        ({"example": torch.ones(0, 4)}, ValueError, "one or more"),
        ({"example": torch.ones(2, 4, device="meta")}, ValueError, "not on meta"),
        ({"precision": "int8"}, ValueError, "'bfloat16'"),
        ({"optimiser": "lion"}, ValueError, "'adamw', 'sgd', None"),
        ({"optimiser": lambda _: torch.optim.SGD(wide_head().parameters())}, ValueError, "copies"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"model": nn.Linear(4, 2), "example": torch.ones(2, 4), "budget": "1MB"}
    with pytest.raises(error, match=message):
        memdense.max_batch_size(**arguments | changes)


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimiser_that_ran_out_of_memory_starts_afresh(optimiser):
    class Interrupted(optimiser):
        def step(self):
            super().step()
            if batches[-1] > 20:
                next(iter(self.state.values())).popitem()  # As if it was half made.
                raise torch.OutOfMemoryError

    model, batches = nn.Linear(4, 2), []
    model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    assert memdense.max_batch_size(model, torch.ones(1, 4), "1MB", optimiser=Interrupted) == 20


def test_the_search_for_gpus_starts_each_trial_as_a_new_training_run():
    model, states = nn.Linear(1000, 100), []

    class StateCounting(torch.optim.AdamW):
        def step(self):
            states.append(len(self.state))
            super().step()

    with metered(model, CPU, "float32", StateCounting) as meter:
        axis = repeats_of(torch.ones(1, 1000), 1)
        fit = search.largest(meter, axis, MemoryLimits(20 * MB, 20 * MB, on_gpu=True))
    assert states == [0, 2] * (len(states) // 2)
    assert_close_and_not_too_high(
        lambda n: memdense.peak_memory(model, torch.ones(n, 1000)), fit.largest, 20 * MB
    )


@pytest.mark.cuda
@pytest.mark.parametrize("efficient", [False, True])
def test_on_cuda_the_answer_trains_within_the_budget(efficient):
    build, budget = partial(memdense.DenseNetBC, 40, efficient=efficient), 2000 * MB
    model, x = build().to(CUDA), torch.randn(2, 3, 32, 32, device=CUDA)
    share, random_state = torch.cuda.get_per_process_memory_fraction(), torch.cuda.get_rng_state()
    batch = memdense.max_batch_size(model, x, budget)
    assert torch.cuda.get_per_process_memory_fraction() == share
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    with allocator_capped(CUDA, budget):
        train(build, (batch, 3, 32, 32), device=CUDA)
    with allocator_capped(CUDA, budget), pytest.raises(torch.OutOfMemoryError):
        train(build, (int(1.1 * batch) + 1, 3, 32, 32), device=CUDA)
    with pytest.raises(ValueError, match="no batch fits"):
        memdense.max_batch_size(model, x, "1MB")


def run(*arguments):
    return CliRunner().invoke(app, ["fit", "--model", "bc-10", "--device", "cpu", *arguments])


def report(*arguments, exit_code=0):
    result = run("--json", *arguments)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


@pytest.mark.cuda
def test_on_cuda_the_budget_defaults_to_the_free_memory():
    with allocator_capped(CUDA, 2000 * MB):  # Other tests may be using the card.
        result = report("--device", "cuda", "--model", "bc-40")
    assert 0 < result["budget_bytes"] <= 2000 * MB
    assert 0 < result["plain"]["largest"] < result["efficient"]["largest"]
    assert result["plain"]["measured"]
    assert result["efficient"]["measured"]


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("arguments", "budget", "axes", "shape"),
    [
        (["--size", "21"], 20 * MB, 2, lambda n: (n, 1, 21, 21)),
        (["--size", "300"], 220 * MB, 2, lambda n: (n, 1, 300, 300)),
        (["--batch", "3"], 20 * MB, 2, lambda n: (3, 1, n, n)),
        (["--batch", "2"], 150 * MB, 3, lambda n: (2, 1, n, n, n)),
    ],
    ids=["batch", "batch of large images", "size", "size of volumes"],
)
def test_the_command_agrees_with_real_steps(arguments, budget, axes, shape):
    kind = ["--spatial-dims", str(axes), "--in-channels", "1"]
    result = report(*arguments, *kind, "--budget", str(budget))
    for name in ("plain", "efficient"):
        options = {"spatial_dims": axes, "in_channels": 1, "efficient": name == "efficient"}
        build = partial(memdense.DenseNetBC, 10, **options)
        assert result[name]["peak_bytes"] <= budget
        assert_close_and_not_too_high(
            lambda n, build=build: real_peak(build, shape(n)), result[name]["largest"], budget
        )


@pytest.mark.usefixtures("small_machine")
def test_a_thin_volume_fits_with_the_strides_that_the_error_shows():
    given = ["--size", "70x45x3", "--in-channels", "1", "--budget", str(60 * MB)]
    refusal = run(*given)
    assert refusal.exit_code == 2
    assert refusal.stderr.endswith("4x4x4 or more. For this size, give --strides 2x2x1,2x2x2\n")
    result = report(*given, *refusal.stderr.split()[-2:])
    assert (result["size"], result["spatial_dims"]) == ([70, 45, 3], 3)
    options = {"spatial_dims": 3, "in_channels": 1, "strides": [(2, 2, 1), 2]}
    build = partial(memdense.DenseNetBC, 10, **options)
    largest = result["efficient"]["largest"]
    assert_close_and_not_too_high(lambda n: real_peak(build, (n, 1, 70, 45, 3)), largest, 60 * MB)


@pytest.mark.parametrize("size", [(150, 93, 5), (11, 70, 131), (201, 30)], ids=str)
def test_no_feature_map_grows_faster_than_the_work_from_a_probe(size):
    strides = [(2, 2, 1)[: len(size)], (1, 2, 2)[: len(size)], 2, (2, 1, 1)[: len(size)]]
    with torch.device("meta"):
        model = memdense.DenseNet(
            2, (1, 1, 1), 2, spatial_dims=len(size), strides=strides, efficient=False
        )

    def elements_per_work(candidate):
        x = candidate.make()
        return torch.tensor([(x := part(x)).numel() / candidate.work for part in model.features])

    axis = RandomInputs(model.eval(), 3).batches(size, 1)
    below, real = [probe for probe in axis.probes if not probe.value], elements_per_work(axis.at(1))
    assert below
    assert all((elements_per_work(probe) >= real).all() for probe in below)


@pytest.mark.usefixtures("small_machine")
def test_the_table_for_a_budget_beyond_the_machine():
    result = run("--budget", "80 GiB", "--batch", "64")
    assert result.exit_code == 0, result.output
    for text in ("batch 64", "85.9 GB", "Largest size", "Efficient", "up to", "not a GPU's"):
        assert text in result.stdout


@pytest.mark.usefixtures("small_machine")
def test_an_input_too_large_to_try_gets_an_answer():
    result = report("--budget", "8GB", "--size", "65536", exit_code=1)
    for name in ("plain", "efficient"):
        assert (result[name]["largest"], result[name]["measured"]) == (0, False)
        assert result[name]["peak_bytes"] > 4 * 3 * 65536**2


def test_the_table_when_nothing_fits():
    result = run("--budget", "10kB", "--batch", "1")
    assert result.exit_code == 1
    assert "Nothing fits the efficient model in 10 kB" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no GPU is in use, so give a --budget"),
        (["--budget", "8"], "needs a unit"),
        (["--budget", "1GB", "--batch", "2", "--size", "32"], "not both"),
        (["--budget", "1GB", "--size", "3"], "4x4"),
        (["--budget", "1GB", "--growth-rate", "65536"], "weights take"),
        (["--budget", "1GB", "--spatial-dims", "4"], "spatial-dims"),
        (["--budget", "1GB", "--size", "8x8x8x8"], "HEIGHTxWIDTHxDEPTH"),
        (["--budget", "1GB", "--size", "8x8x8", "--spatial-dims", "2"], "has 3 axes"),
        (["--budget", "1GB", "--strides", "2x2x1"], "each of the 2 axes, such as 2x1"),
        (["--budget", "1GB", "--strides", "2,2,2"], "or 2 strides, for each transition"),
    ],
)
def test_bad_options_exit_with_the_cause(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr

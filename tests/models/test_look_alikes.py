"""Code that only resembles a dense block is left alone and named, and gives its own result."""

import copy
import random
import sys
from argparse import Namespace
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memdense
from bench.styles import FeaturesNet, OwnForwardNet
from memdense import FallbackWarning
from memdense.engine import recognition
from support import CPU, assert_same, assert_same_step, counting_ops, step
from support.libraries import converted_pair

CALLS = []
SCALED = False
OPTIONS = Namespace(drop_rate=0.0)


class Layer(nn.Module):
    SHARED = CALLS

    def __init__(self, channels):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(channels), nn.Conv2d(channels, 3, 3, padding=1)
        self.calls, self.log = 0, []

    def new(self, x):
        return self.conv(F.relu(self.norm(x)))

    def forward(self, x):
        return torch.cat([x, self.new(x)], 1)


class Heir(Layer):
    pass


def scaled(self, x):
    return torch.cat([x, 0.5 * self.new(x)], 1)


def barely_scaled(self, x):
    return torch.cat([x, self.new(x) * (1 + 1e-13)], 1)


def residual(self, x):
    return torch.cat([x, self.new(x) + x[:, -3:]], 1)


def added_in_place(self, x):
    new = kept = self.new(x)
    new += 1
    return torch.cat([x, kept], 1)


def activation_first(self, x):
    return torch.cat([x, self.conv(self.norm(F.relu(x)))], 1)


def interleaved(self, x):
    return torch.cat([x[:, :1], self.new(x), x[:, 1:]], 1)


def passes_on_the_normed(self, x):
    normed = self.norm(x)
    return torch.cat([normed, self.conv(F.relu(normed))], 1)


def scaled_in_eval(self, x):
    new = self.new(x)
    return torch.cat([x, new if self.training else 0.9 * new], 1)


def branches_on_data(self, x):
    return torch.cat([x, self.new(x) if x.abs().max() < 1e9 else x[:, :3]], 1)


def branches_on_shape(self, x):
    return torch.cat([x, self.new(x) if x.shape[0] < 99 else x[:, :3]], 1)


def branches_on_chance(self, x):
    return torch.cat([x, self.new(x) if random.random() < 2 else x[:, :3]], 1)


def branches_on_grad_mode(self, x):
    return torch.cat([x, self.new(x) if torch.is_grad_enabled() else x[:, :3]], 1)


def counts(self, x):
    self.calls += 1
    return Layer.forward(self, x)


def logs(self, x):
    self.log.append(1)
    return Layer.forward(self, x)


def logs_globally(self, x):
    CALLS.append(1)
    return Layer.forward(self, x)


def logs_in_a_default(self, x, log=CALLS):
    log.append(1)
    return Layer.forward(self, x)


def logs_on_the_class(self, x):
    Heir.SHARED.append(1)
    return Layer.forward(self, x)


def makes_a_parameter(self, x):
    return torch.cat([x, nn.PReLU(dtype=torch.float64)(self.new(x))], 1)


def prints(self, x):
    print("called")
    return Layer.forward(self, x)


def freezes_its_norm(self, x):
    self.norm.eval()
    return Layer.forward(self, x)


def swallows_errors(self, x):
    try:
        CALLS.append(1)
    except BaseException:
        CALLS.append(2)
    return Layer.forward(self, x)


def has_no_gradient(self, x):
    with torch.no_grad():
        return Layer.forward(self, x)


@torch.autocast("cpu", enabled=False)
def decorated(self, x):
    return Layer.forward(self, x)


def reads_a_weight(self, x):
    return torch.cat([x, F.conv2d(F.relu(self.norm(x)), self.conv.weight, padding=1)], 1)


_OTHER = "does not compute just"
_BRANCH = "branches on a tensor"
LOOK_ALIKES = {
    scaled: _OTHER,
    barely_scaled: _OTHER,
    residual: _OTHER,
    added_in_place: _OTHER,
    activation_first: _OTHER,
    interleaved: _OTHER,
    passes_on_the_normed: _OTHER,
    scaled_in_eval: _OTHER,
    branches_on_data: _BRANCH,
    branches_on_shape: _BRANCH,
    branches_on_chance: "uses `random.random`",
    branches_on_grad_mode: "uses `torch.is_grad_enabled`",
    counts: "sets `calls`",
    logs: "edits one of its lists",
    logs_globally: "uses `CALLS`",
    logs_in_a_default: "default argument",
    logs_on_the_class: "uses `SHARED`",
    makes_a_parameter: "calls `empty`",
    prints: "uses `print`",
    freezes_its_norm: "uses its `eval`",
    swallows_errors: "a `with` or a `try`",
    has_no_gradient: "a `with` or a `try`",
    decorated: "uses `autocast_instance`",
    reads_a_weight: "uses its `weight`",
}


def block_of(forward=Layer.forward, start=3):
    kind = type("Odd", (Layer,), {"forward": forward})
    return nn.Sequential(*(kind(start + 3 * number) for number in range(3)))


class Both(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.good, self.odd = block_of(), block_of(forward)

    def forward(self, x):
        return self.good(x) + self.odd(x)


def images():
    return CPU.images(2, 3, 4, 4)


@pytest.mark.parametrize(
    ("forward", "cause"), LOOK_ALIKES.items(), ids=[f.__name__ for f in LOOK_ALIKES]
)
def test_it_is_left_alone_and_named(forward, cause, capsys):
    plain = Both(forward).double()
    model = copy.deepcopy(plain)
    CALLS.clear()
    with pytest.warns(FallbackWarning, match=rf"part of odd as it is.* odd\.0 .*{cause}"):
        memdense.convert(model)
    with pytest.raises(ValueError, match=f"holds no dense block.*{cause}"):
        memdense.convert(block_of(forward))
    assert (CALLS, capsys.readouterr().out) == ([], "")
    assert {(layer.calls, len(layer.log), layer.norm.training) for layer in model.odd} == {
        (0, 0, True)
    }

    x = images()
    for training in (True, False):
        assert_same_step(CPU, plain.train(training), model.train(training), x, ordinary_norms=3)
    assert [(m.calls, m.log) for m in model.odd] == [(m.calls, m.log) for m in plain.odd]
    assert [row[:2] for row in memdense.explain(model)] == [("good", "fused"), ("odd", "ordinary")]


@pytest.mark.parametrize("forward", LOOK_ALIKES, ids=lambda forward: forward.__name__)
@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
def test_a_layer_that_becomes_one_later(forward):
    models, x = converted_pair(CPU, block_of), images().requires_grad_()
    for _ in range(2):
        assert_same_step(CPU, *models, x)
    type(models[0][0]).forward = forward
    for training in (True, True, False):
        assert_same(*({"y": m.train(training)(x), **dict(m.named_buffers())} for m in models))
    assert [(m.calls, m.log) for m in models[1]] == [(m.calls, m.log) for m in models[0]]


@pytest.mark.parametrize("forward", [scaled, counts], ids=lambda forward: forward.__name__)
@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
def test_one_odd_layer_leaves_the_others_fused(forward):
    def build():
        return nn.Sequential(*block_of(), block_of(forward, 12)[0], *block_of(start=15))

    plain, model = converted_pair(CPU, build)
    with counting_ops() as counts_of_ops:
        assert_same(step(model, x := images()), step(plain, x))
    assert counts_of_ops["torch", "bn_relu_conv"] == 6


def test_layers_may_differ_in_their_order():
    def build():
        return nn.Sequential(*block_of(), *block_of(lambda s, x: torch.cat([s.new(x), x], 1), 12))

    assert_same_step(CPU, *converted_pair(CPU, build), images())


def test_type_tests_take_a_tensors_branch():
    def forward(self, x):
        return Layer.forward(self, x) if isinstance(x, Tensor) else scaled(self, x)

    assert_same_step(CPU, *converted_pair(CPU, lambda: block_of(forward)), images())


def test_a_global_an_option_and_a_closure_take_effect(monkeypatch):
    halved = False

    def forward(self, x):
        new = F.dropout(self.new(x), OPTIONS.drop_rate)
        return torch.cat([x, 0.5 * new if SCALED or halved else new], 1)

    def assert_equal():
        for _ in range(2):
            with counting_ops() as counts:
                assert_same(step(models[1], x), step(models[0], x))
        return bool(counts)

    models, x = converted_pair(CPU, lambda: block_of(forward)), images()
    assert assert_equal()
    with monkeypatch.context() as patch:
        patch.setattr(OPTIONS, "drop_rate", 1.0)
        assert assert_equal()
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match=_OTHER):
        patch.setitem(globals(), "SCALED", True)
        assert not assert_equal()
    assert assert_equal()
    halved = True
    assert not assert_equal()


@pytest.mark.filterwarnings("ignore::memdense.FallbackWarning")
def test_a_compiled_block_follows_a_global_and_a_replaced_method(monkeypatch):
    def forward(self, x):
        return torch.cat([x, F.dropout(self.new(x), OPTIONS.drop_rate)], 1)

    models, x = converted_pair(CPU, lambda: block_of(forward)[:2]), images()
    torch.compiler.reset()
    models[1].compile(backend="eager", fullgraph=True)
    for edit in (
        lambda: None,
        lambda: monkeypatch.setattr(Layer, "new", lambda s, x: s.conv(F.elu(s.norm(x)))),
        lambda: monkeypatch.setattr(OPTIONS, "drop_rate", 1.0),
    ):
        edit()
        assert_same(*(step(model, x) for model in models))


def test_a_method_that_is_replaced_on_one_layer_takes_effect():
    models = converted_pair(CPU, block_of)
    for _ in range(2):
        assert_same_step(CPU, *models, images())
    for model in models:
        model[1].new = model[1].conv.forward
    with pytest.warns(FallbackWarning, match="1 uses its `new`"):
        assert_same_step(CPU, *models, images())


def test_a_models_forward_with_a_side_effect_still_runs():
    class Counting(OwnForwardNet):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    plain, model = converted_pair(CPU, lambda: Counting((2, 2), 4))
    assert_same_step(CPU, plain, model, images(), ordinary_norms=1)
    assert model.calls == 1


def test_methods_that_forward_does_not_call_are_no_obstacle():
    class Busy(OwnForwardNet):
        @contextmanager
        def paused(self):
            yield

        @torch.no_grad()
        def reset(self):
            self.calls = 0

    assert_same_step(CPU, *converted_pair(CPU, lambda: Busy((2, 2), 4)), images())


def test_checkpointing_of_ones_own_is_left_to_run():
    model = FeaturesNet((2, 2), 4, lists=True)
    for module in model.modules():
        module.checkpoints = True
    with pytest.raises(ValueError, match=r"features\.1\.layer0 branches.* checkpointing"):
        memdense.convert(model)


def test_a_block_that_the_float64_check_refutes_is_left_alone(monkeypatch):
    run = recognition.run_program
    monkeypatch.setattr(recognition, "run_program", lambda *args: run(*args) * (1 + 1e-7))
    with pytest.raises(ValueError, match="could not be confirmed"):
        memdense.convert(block_of())


def test_a_debuggers_trace_function_is_put_back():
    previous, mine = sys.gettrace(), lambda *_: None
    sys.settrace(mine)
    try:
        with pytest.warns(FallbackWarning):
            memdense.convert(Both(counts))
        assert sys.gettrace() is mine
    finally:
        sys.settrace(previous)

"""`torch.compile` takes a whole model as one graph, and the engine still does the work."""

import pytest
import torch
import torch._dynamo.testing
import torch._functorch.config
import torch._inductor.config
from torch import nn

import memdense
from bench.styles import OwnForwardNet
from memdense.engine.autograd import custom_ops, node
from memdense.engine.schedules.spec import SCHEDULES
from memdense.measure.meters import peak_bytes
from support import CPU, SMALL, TINY, assert_same, counting_ops, loss_of, model_pair, state_of, step


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """The compiler's caches on disk do not know that an operator's Python has changed."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def compiled(model, backend="aot_eager", **options):
    """Compile `model` in place as one graph, and return the counter of its compilations."""
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    model.compile(backend=counter, fullgraph=True, **options)
    return counter


def operators(counter):
    return [str(each.target) for graph in counter.graphs for each in graph.graph.nodes]


def assert_same_compiled_step(target, plain, efficient, x, replayed=False, **options):
    """The replay of a CUDA graph runs no Python."""
    expected = step(plain, x, **options)
    with counting_ops() as counts:
        assert_same(step(efficient, x, **options), expected)
    assert {backend for backend, _ in counts} == (set() if replayed else {target.backend})


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_equals_the_plain_model_over_several_steps(target, training):
    plain, efficient = (model.train(training) for model in model_pair(target))
    counter = compiled(efficient)
    for _ in range(2):
        assert_same_compiled_step(target, plain, efficient, target.images(2, 3, 16, 16))
    assert counter.frame_count == 1
    assert operators(counter).count("memdense.forward.default") == 4
    assert efficient.features.norm0.num_batches_tracked == (2 if training else 0)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_with_a_dynamic_batch(fast_target, mode):
    plain, efficient = model_pair(fast_target)
    efficient.compile(fullgraph=True, dynamic=True, mode=mode)
    # Under CUDA graphs each size is warmed up, then recorded, then replayed.
    for number, batch in enumerate((2, 5, 5, 5, 5)):
        plain.zero_grad(), efficient.zero_grad()
        x = fast_target.images(batch, 3, 16, 20)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            replayed = bool(mode) and x.is_cuda and number >= 3
            assert_same_compiled_step(fast_target, plain, efficient, x, replayed)
    with torch.inference_mode():
        for batch in (4, 4, 4, 7):
            x = fast_target.images(batch, 3, 16, 20)
            assert_same({"output": efficient.eval()(x)}, {"output": plain.eval()(x)})


def test_a_changing_batch_and_size_compile_twice_at_most():
    plain, efficient = model_pair(CPU)
    counter = compiled(efficient)
    for shape in ((2, 3, 16, 16), (3, 3, 24, 18), (6, 3, 21, 33)):
        assert_same_compiled_step(CPU, plain, efficient, CPU.images(*shape))
    assert counter.frame_count == 2


def freeze_the_first_block(model):
    model.features[:6].requires_grad_(False).eval()


def vary_the_norms(model):
    features = model.features
    features.norm0.momentum = None
    features.denseblock1.denselayer2.norm1.eval().eps = 1e-3
    features.transition1.norm = nn.BatchNorm2d(14, affine=False, track_running_stats=False)


@pytest.mark.parametrize("edit", [freeze_the_first_block, vary_the_norms])
def test_an_edit_after_compiling_takes_effect(edit):
    plain, efficient = model_pair(CPU)
    compiled(efficient)
    for change in (nn.Module.train, edit):
        for model in (plain, efficient):
            change(model)
            model.zero_grad()
        assert_same_compiled_step(CPU, plain, efficient, CPU.images(2, 3, 16, 16), input_grad=False)


def hook_a_layer(block):
    block.denselayer1.conv2.register_forward_hook(lambda *arguments: arguments[2] * 2)


def share_a_norm(block):
    block.denselayer2.norm2 = block.denselayer1.norm2


def swap_an_activation(block):
    block.denselayer1.relu2 = nn.SiLU()


def use_group_norm(block):
    block.denselayer2.norm1, block.denselayer2.norm2 = nn.GroupNorm(1, 11), nn.GroupNorm(2, 8)
    block.double()


@pytest.mark.parametrize("edit", [hook_a_layer, share_a_norm, swap_an_activation, use_group_norm])
def test_a_layer_that_falls_back_stays_in_the_graph(edit):
    plain, efficient = model_pair(CPU)
    for model in (plain, efficient):
        edit(model.features.denseblock2)
    counter = compiled(efficient)
    with pytest.warns(memdense.FallbackWarning, match="denselayer"):
        assert_same_compiled_step(CPU, plain, efficient, CPU.images(2, 3, 16, 16))
    assert operators(counter).count("memdense.forward.default") == 4


def test_dropout_draws_anew_and_backward_uses_the_same_masks():
    _, model = model_pair(CPU, **TINY, drop_rate=0.3)
    compiled(model)
    x = CPU.images(2, 3, 4, 4).requires_grad_()
    assert not torch.equal(model(x), model(x))

    def logits(x):
        torch.manual_seed(1)
        return model(x)

    assert torch.autograd.gradcheck(logits, x, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize("config", [SMALL, SMALL | {"stem": "cifar", "bottleneck": False}])
def test_autocast_gives_the_eager_results(target, config):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(model_pair(target, torch.float32, **config, recompute="never")[1])
    compiled(models[1])
    x = target.images(4, 3, 16, 16, dtype=torch.float32)
    results = (step(model, x, autocast=torch.bfloat16) for model in models)
    assert_same(*results, tolerance=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_operators_keep_what_they_declare(target, monkeypatch, dtype, layout):
    _, model = model_pair(target, torch.float32, **SMALL, drop_rate=0.2, recompute="never")
    model.to(memory_format=layout).features.denseblock1.denselayer1.norm2.eval()
    assert_operators_keep_what_they_declare(target, monkeypatch, model, dtype, count=12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_they_do_with_biases_and_new_channels_first(fast_target, monkeypatch, dtype):
    model = OwnForwardNet((2, 2), 4, new_first=True, bias=True).to(fast_target.device)
    memdense.convert(model, backend=fast_target.backend).blocks[0][1].eval()
    assert_operators_keep_what_they_declare(fast_target, monkeypatch, model, dtype, count=9)


def assert_operators_keep_what_they_declare(target, monkeypatch, model, dtype, count):
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "memdense":
                calls.append(
                    (operator, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args))
                )
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(node, "apply_as_node", custom_ops.apply_as_operator)
    with Recorder():
        x = target.images(2, 3, 16, 16, dtype=torch.float32)
        step(model, x, autocast=None if dtype == torch.float32 else dtype)
    assert len(calls) == count
    for operator, arguments in calls:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


def test_a_schedule_that_is_not_listed_is_refused(monkeypatch):
    monkeypatch.setattr(node, "apply_as_node", custom_ops.apply_as_operator)
    monkeypatch.delitem(SCHEDULES, "StemSchedule")
    with pytest.raises(TypeError, match=r"StemSchedule cannot be compiled.*SCHEDULES"):
        model_pair(CPU)[1](CPU.images(2, 3, 16, 16))


def test_two_forwards_before_one_backward():
    models = model_pair(CPU)
    compiled(models[1])
    first, second = CPU.images(2, 2, 3, 16, 16)
    for model in models:
        (loss_of(model(first)) + loss_of(model(second))).backward()
    assert_same(*map(state_of, models))


def test_the_memory_saving_is_kept():
    model = memdense.DenseNet(16, (6, 6), 16, stem="cifar", num_classes=2)
    x = torch.randn(32, 3, 32, 32)

    def peak():
        for _ in range(2):  # The first call compiles.
            result = peak_bytes(lambda: model(x).sum().backward(), x.device)
            model.zero_grad()
        return result

    eager = peak()
    model.compile(fullgraph=True)
    assert peak() <= 1.1 * eager

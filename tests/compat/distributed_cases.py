"""One of two processes on gloo. Usage: `python distributed_cases.py FOLDER RANK`.

Each case checks itself against a plain model that it runs alone, on the batches of both
processes. The outcomes go to a JSON file in the folder.
"""

import copy
import json
import os
import sys
import traceback
import warnings
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import memdense
from memdense.measure.meters import peak_bytes, silence_profiler
from support import (
    CPU,
    SMALL,
    Target,
    assert_same,
    distance,
    fused,
    model_pair,
    state_of,
)
from support.graph_twin import twin_graphs

synchronise = nn.SyncBatchNorm.convert_sync_batchnorm
INTERPRETER = Target(CPU.device, "triton")
# FSDP in torch 2.11 refuses any ModuleDict, torchvision's blocks too.
SHARDABLE_BLOCKS = ["denseblock"] if torch.__version__ >= "2.14" else []


def mine(joined, sizes):
    return joined.split(sizes)[dist.get_rank()]


def loss(model, x, weights):
    return (model(x) * weights).sum()


def gradients(model):
    return {f"{name}.grad": p.grad for name, p in model.named_parameters()}


def each_process_alone(plain, x, weights, sizes):
    """Without SyncBatchNorm: the mean of the gradients, and this process's own buffers."""
    twins = [copy.deepcopy(plain) for _ in sizes]
    for twin, *share in zip(twins, x.split(sizes), weights.split(sizes), strict=True):
        loss(twin, *share).backward()
    first, second = map(gradients, twins)
    mean = {k: g if g is None else (g + second[k]) / 2 for k, g in first.items()}
    return state_of(twins[dist.get_rank()]) | mean


def ddp(find_unused=False, training=True):
    plain, model = (each.train(training) for each in model_pair(CPU))
    for each in (plain, model) if find_unused else ():
        each.unused = nn.Linear(1, 1).double()
        each.features.denseblock1.denselayer1.requires_grad_(False)
    x, weights, sizes = CPU.images(5, 3, 16, 16), CPU.images(5, 5), (3, 2)
    if training:
        expected = each_process_alone(plain, x, weights, sizes)
    else:
        (loss(plain, x, weights) / 2).backward()
        expected = state_of(plain)
    fired = Counter()
    for name, parameter in model.features.named_parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda _, name=name: fired.update([name]))
    wrapped = DistributedDataParallel(model, find_unused_parameters=find_unused)
    with fused(CPU):
        loss(wrapped, mine(x, sizes), mine(weights, sizes)).backward()
    assert_same(state_of(model), expected)
    assert set(fired.values()) == {1}
    assert len(fired) == sum(p.requires_grad for p in model.features.parameters())
    # DDP finds a gradient that never arrived only at the next step.
    loss(wrapped, mine(x, sizes), mine(weights, sizes)).backward()


def fsdp(units, ordinary_norms=0, edit=None):
    plain, model = model_pair(CPU)
    for each in (plain, model) if edit else ():
        edit(each)
    mesh = init_device_mesh("cpu", (2,))
    for name, module in reversed(list(model.named_modules())):
        if not name or name.rpartition(".")[2].startswith(units):
            fully_shard(module, mesh=mesh)
    optimisers = [torch.optim.SGD(each.parameters(), 0.01) for each in (plain, model)]
    for _ in range(2):
        x, weights, sizes = CPU.images(5, 3, 16, 16), CPU.images(5, 5), (3, 2)
        expected = each_process_alone(plain, x, weights, sizes)
        with fused(CPU, ordinary_norms):
            loss(model, mine(x, sizes), mine(weights, sizes)).backward()
        result = {k: grad.full_tensor() for k, grad in gradients(model).items()}
        assert_same(result, {k: expected[k] for k in result})
        for name, parameter in plain.named_parameters():
            parameter.grad = expected[f"{name}.grad"]
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def with_silu(model):
    model.features.denseblock1.denselayer2.relu2 = nn.SiLU()


def joined_batch(
    plain, model, sizes=(3, 1), shape=(3, 17, 20), target=CPU, local=0, sync=synchronise
):
    """torch's DDP refuses a SyncBatchNorm on a CPU, so they are put in after wrapping."""
    wrapped = DistributedDataParallel(model)
    sync(model)
    for _ in range(1 if target.interpreted else 2):
        x = CPU.images(sum(sizes), *shape).requires_grad_()
        weights, own = CPU.images(sum(sizes), 5), mine(x.detach(), sizes).requires_grad_()
        output = plain(x)
        (output * weights).sum().div(2).backward()
        with fused(target, ordinary_norms=local):
            result = wrapped(own)
            (result * mine(weights, sizes)).sum().backward()
        assert_same(
            {"output": result, "input": own.grad / 2} | state_of(model),
            {"output": mine(output, sizes), "input": mine(x.grad, sizes)} | state_of(plain),
        )
        plain.zero_grad(), model.zero_grad()


def sync(target=CPU, config=SMALL, **options):
    joined_batch(*model_pair(target, **config), target=target, **options)


def sync_with_some_norms_in_eval_mode():
    models = model_pair(CPU)
    for model in models:
        model.features.denseblock1.denselayer1.eval()
        model.features.denseblock2.denselayer2.norm2.momentum = None
        model.features.transition1.norm.eval()
    joined_batch(*models)


def sync_converted(name):
    from timm.layers import convert_sync_batchnorm

    from support.libraries import FUSED_WHOLE, converted_pair

    build, (_, *shape) = FUSED_WHOLE[name]
    how = convert_sync_batchnorm if name == "timm" else synchronise
    joined_batch(*converted_pair(CPU, build), shape=shape, sync=how)


def traced_pair():
    from bench.styles import OwnForwardNet
    from support.libraries import converted_pair

    def build():
        model = OwnForwardNet((2, 2), 4, new_first=True, bias=True)
        model.fc = nn.Linear(model.fc.in_features, 5)
        return model

    return converted_pair(CPU, build)


def ddp_of_a_traced_model():
    plain, model = traced_pair()
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        plain.load_state_dict(model.state_dict())
        x, weights, sizes = CPU.images(5, 3, 8, 8), CPU.images(5, 5), (3, 2)
        with fused(CPU):
            loss(wrapped, mine(x, sizes), mine(weights, sizes)).backward()
        assert_same(gradients(model), gradients_alone(plain, x, weights, sizes))
        model.zero_grad()


def gradients_alone(*arguments):
    return {k: t for k, t in each_process_alone(*arguments).items() if k.endswith(".grad")}


def fsdp_of_a_traced_model():
    plain, model = traced_pair()
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    x, weights, sizes = CPU.images(5, 3, 8, 8), CPU.images(5, 5), (3, 2)
    with fused(CPU, ordinary_norms=1):
        loss(model, mine(x, sizes), mine(weights, sizes)).backward()
    result = {k: grad.full_tensor() for k, grad in gradients(model).items()}
    assert_same(result, gradients_alone(plain, x, weights, sizes))


def sync_compiled(ranks):
    counter = CompileCounterWithBackend("aot_eager")

    def compiled(model):
        synchronise(model)
        if dist.get_rank() in ranks:
            model.compile(backend=counter)

    torch.compiler.reset()
    joined_batch(*model_pair(CPU), sizes=(3, 2), sync=compiled)
    operators = [str(node.target) for graph in counter.graphs for node in graph.graph.nodes]
    assert operators.count("memdense.forward.default") == (4 if dist.get_rank() in ranks else 0)


def sync_second_derivatives():
    (plain, model), sizes = model_pair(CPU), (3, 1)
    x = CPU.images(4, 3, 16, 16)
    for each, own in ((plain, x.clone()), (synchronise(model), mine(x, sizes).clone())):
        (grad,) = torch.autograd.grad(
            each(own.requires_grad_()).tanh().sum(), own, create_graph=True
        )
        grad.square().sum().backward()
    for grad in gradients(model).values():
        dist.all_reduce(grad)
    assert_same(state_of(model), state_of(plain))


def sync_in_bfloat16():
    (plain, model), sizes = model_pair(CPU, torch.float32), (5, 3)
    x = CPU.images(8, 3, 64, 64, dtype=torch.float32)
    exact = copy.deepcopy(plain).double().features(x.double())
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = plain.features(x), synchronise(model).features(mine(x, sizes))
    ours.float().square().sum().backward()
    assert ours.dtype == theirs.dtype
    assert all(p.grad.isfinite().all() for p in model.features.parameters())
    assert distance(ours, mine(exact, sizes)) <= 2 * distance(theirs, exact)


def sync_in_groups_of_one():
    plain, model = model_pair(CPU)
    groups = [dist.new_group([rank]) for rank in range(2)]
    x = mine(CPU.images(5, 3, 16, 16), (3, 2))
    block = synchronise(model.features.denseblock1, groups[dist.get_rank()])
    stem = plain.features[:4](x)
    with fused(CPU):
        result = block(stem)
    assert_same({"y": result}, {"y": plain.features[:5](x)})


def mixed_norms_fall_back():
    _, model = model_pair(CPU)
    synchronise(model.features.denseblock1.denselayer2)
    reason = memdense.explain(model)[2].reason
    assert "denselayer2.norm1 is synchronised with other processes" in reason
    # torch's own module then runs, and says that it needs a GPU.
    with pytest.warns(memdense.FallbackWarning), pytest.raises(ValueError, match="GPU"):
        model(CPU.images(2, 3, 16, 16))


def a_hook_in_one_process_makes_both_fall_back():
    _, model = model_pair(CPU)
    block = synchronise(model.features.denseblock1)
    if dist.get_rank() == 0:
        block.denselayer2.conv1.register_forward_hook(lambda *_: None)
    warns = pytest.warns(memdense.FallbackWarning, match="same hooks in every process")
    with warns, pytest.raises(ValueError, match="GPU"):
        block(CPU.images(2, 6, 4, 4))


def the_saving_is_kept(wrap):
    def peak(model):
        x = torch.randn(16, 3, 32, 32)
        for _ in range(2):  # DDP rebuilds its buckets in the second step.
            model(x).sum().backward()
        return peak_bytes(lambda: model(x).sum().backward(), x.device)

    def build():
        return memdense.DenseNet(16, (6, 6), 16, stem="cifar", num_classes=2)

    assert peak(wrap(build())) <= 1.1 * peak(build())


def under_graphs(wrap, replays):
    """Six steps of SGD give the same weights whether or not graphs are allowed."""
    results = []
    for graphs in ("never", "auto"):
        torch.manual_seed(0)
        model = wrap(memdense.DenseNet(**SMALL, graphs=graphs))
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        with twin_graphs() as events:
            for x in torch.randn(6, 5, 3, 16, 16):
                optimiser.zero_grad()
                (output := model(mine(x, (3, 2)))).square().mean().backward()
                optimiser.step()
        results.append({"last output": output})
    assert_same(*results, tolerance=0)
    assert events["replay"] == replays


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


CASES = {
    "ddp is replayed": partial(under_graphs, DistributedDataParallel, 6),
    "fsdp is not replayed": partial(under_graphs, sharded, 0),
    "sync is not replayed": partial(under_graphs, synchronise, 0),
    "ddp": ddp,
    "ddp in eval mode": partial(ddp, training=False),
    "ddp finding unused parameters": partial(ddp, find_unused=True),
    "fsdp at the root": partial(fsdp, ()),
    "fsdp by block": partial(fsdp, (*SHARDABLE_BLOCKS, "transition")),
    "fsdp by layer (falls back)": partial(fsdp, ("denselayer",), 8),
    "fsdp with a recomputed layer (falls back)": partial(fsdp, (), 4, with_silu),
    "sync": sync,
    "sync with one value per channel": partial(sync, sizes=(1, 3), shape=(3, 8, 8)),
    "sync with an empty batch": partial(sync, sizes=(0, 3)),
    "sync without bottlenecks": partial(sync, config=SMALL | {"bottleneck": False}),
    "sync keeping bottlenecks": partial(sync, config=SMALL | {"recompute": "never"}),
    "sync through the kernels": partial(sync, INTERPRETER, SMALL | {"recompute": "always"}),
    "sync through the kernels, empty": partial(sync, INTERPRETER, sizes=(2, 0)),
    "sync with some norms in eval mode": sync_with_some_norms_in_eval_mode,
    "sync of timm": partial(sync_converted, "timm"),
    "sync of monai": partial(sync_converted, "monai 3-D"),
    "sync of a traced model": lambda: joined_batch(*traced_pair(), shape=(3, 8, 8)),
    "ddp of a traced model": ddp_of_a_traced_model,
    "fsdp of a traced model": fsdp_of_a_traced_model,
    "sync compiled": partial(sync_compiled, (0, 1)),
    "sync compiled in one process": partial(sync_compiled, (1,)),
    "sync with second derivatives": sync_second_derivatives,
    "sync in bfloat16": sync_in_bfloat16,
    "sync in groups of one": sync_in_groups_of_one,
    "mixed norms": mixed_norms_fall_back,
    "a hook in one process": a_hook_in_one_process_makes_both_fall_back,
    "memory under ddp": partial(the_saving_is_kept, DistributedDataParallel),
    "memory under sync": partial(the_saving_is_kept, synchronise),
    "memory under fsdp": partial(the_saving_is_kept, sharded),
}


def main(folder, rank):
    silence_profiler()
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    outcomes = {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                action = "ignore" if "falls back" in name else "error"
                warnings.simplefilter(action, memdense.FallbackWarning)
                case()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break  # The two may no longer be in step.
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    # torch keeps the group of a sharded model alive, and its threads can abort Python's shutdown.
    os._exit(0)

"""Compile, for a GPU that is not here, every kernel that real steps launch.

Usage: `python compile_kernels.py 90`. Prints one JSON record per binary.
"""

import json
import sys
from unittest import mock

import torch
import triton

import memdense
from bench.absent_gpu import absent_gpu, run_self_check
from bench.loop_report import report
from memdense_kernels.launch import forget_layouts


def usual(growth_rate=32, num_init_features=64):
    """Its first block takes the large tiles, and its last the small ones."""
    model = memdense.DenseNet121(
        (6, 1, 2), growth_rate, num_init_features=num_init_features, backend="triton"
    )
    return model, torch.zeros(2, 3, 464, 464)


def odd_widths():
    """Widths and offsets of every alignment: k=12's 156, 90 and 51."""
    model = memdense.DenseNet(12, (2, 1, 1), 156, stem="cifar", backend="triton")
    return model, torch.zeros(2, 3, 144, 144)


def train(model, x, autocast=None):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        output = model(x)
    output.sum().backward()


def launch_everything():
    for autocast in (None, torch.float16, torch.bfloat16):
        train(*usual(), autocast)
        run_self_check(autocast or torch.float32)
        if autocast != torch.float16:  # It gets the same code as bfloat16.
            train(*odd_widths(), autocast)
    train(*usual(48, 96), torch.bfloat16)
    train(*usual(32, 20), torch.bfloat16)
    train(*usual(24), torch.bfloat16)
    train(*usual(20, 40), torch.bfloat16)
    train(memdense.DenseNetBC(100, backend="triton"), torch.zeros(20, 3, 32, 32), torch.bfloat16)
    for shape in ((2, 3, 4096), (2, 1, 64, 64), (2, 1, 24, 24, 24), (2, 3, 24, 24, 24)):
        options = {"in_channels": shape[1], "spatial_dims": len(shape) - 2, "backend": "triton"}
        model = memdense.DenseNet121((1, 1), **options)
        train(model, torch.zeros(shape), torch.bfloat16)
    model, x = usual()
    train(model.eval(), x, torch.bfloat16)
    with torch.no_grad():
        model.half()(x.half())
    train(model.train().requires_grad_(False), x.half().requires_grad_())
    train(model.requires_grad_().double(), x[..., :64].double())


def require_tritons_own_launches(launches):
    """A launch that memdense has cached is the one that Triton would have worked out."""

    def launched():
        launches.clear()
        train(*odd_widths(), torch.bfloat16)
        train(*usual(), torch.bfloat16)
        train(*usual())
        return [(launch.binary.hash, launch.grid, launch.scalars) for launch in launches]

    with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("not cached")):
        cached = launched()
    with (
        mock.patch("memdense_kernels.launch._KEEPS_BINARIES", False),
        mock.patch("memdense_kernels.launch._MOST_LAYOUTS", 0),
    ):
        forget_layouts()
        assert cached == launched() != []


def main(capability):
    with absent_gpu(capability) as launches:
        launch_everything()
        binaries = {launch.binary.hash: launch for launch in launches}
        require_tritons_own_launches(launches)
    records = [
        {"kernel": binary.name, "element": next(iter(binary.src.signature.values()))}
        | {"on_boundary": bool(binary.src.attrs.get((0,)))}  # Its first pointer, of 16 bytes.
        | scalars
        | report(binary)._asdict()
        for binary, scalars, *_ in binaries.values()
    ]
    print(json.dumps(records))


if __name__ == "__main__":
    main(int(sys.argv[1]))

"""Consecutive fused groups as a forward and a backward CUDA graph, behind one autograd node.

A graph reads and writes fixed addresses. So the input is copied in, the output and the gradients
are copied out, and no forward pass is replayed until autograd has let go of the one before.
"""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from ..._utils.compiler import never_compiled
from ..._utils.torch_private import dispatch_modes
from ..autograd.node import apply_as_node, forward_and_track, needed_grads, needs_autograd, spread
from ..ops.backends.select import is_capturing
from ..plan.group import FusedGroup
from ..plan.planner import Plan
from ..schedules.spec import Saved
from ..schedules.stats import split_norms
from .pool import GraphPool

# One thread may release the graphs that another is about to replay.
LOCK = threading.RLock()
# Orders the replays.
CLOCK = count()


def global_switches() -> tuple[object, ...]:
    """The settings by which torch chooses its kernels, which a graph would otherwise freeze."""
    cudnn: Any = torch.backends.cudnn
    return (
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.conv.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision,
        os.environ.get("NVIDIA_TF32_OVERRIDE"),
        torch.are_deterministic_algorithms_enabled(),
    )


def must_see_each_operator() -> bool:
    return bool(dispatch_modes()) or torch.is_anomaly_enabled()


class _Graphs:
    """All that lies in the pool."""

    def __init__(self, pool: GraphPool, forward: Callable[[], None], y: Tensor, saved: list[Saved]):
        self.pool, self.forward, self.y, self.saved = pool, forward, y, saved
        self.dy = torch.empty_like(y) if saved else None
        # Its replay, and the gradients that it fills.
        self.backward: tuple[Callable[[], None], list[Tensor]] | None = None


class _Lease:
    """Lives as long as autograd keeps the saved tensors of one forward pass."""

    def __init__(self, run: "CapturedRun") -> None:
        self.run = run


class CapturedRun:
    """Captures the forward graph as it is built, and the backward graph on first use.

    Args:
        needed: The gradients that the backward graph makes: the input's, then `plan.trained`'s.
        on_growth: Called, under `LOCK`, after the second capture.
        on_release: The owner's method that is given the reason for a release.
    """

    def __init__(
        self,
        plan: Plan,
        needed: Sequence[bool],
        on_growth: Callable[["CapturedRun"], None],
        on_release: Callable[[str], None],
    ) -> None:
        # A graph holds its own gradients, whether or not they are then added to existing ones.
        self._groups, self._needed = plan.keeping(accumulating=False), needed
        self.device, self._switches = self._groups[0].input.device, global_switches()
        self.ops = [group.spec.ops(self.device) for group in self._groups]
        self._trained = plan.trained
        self._params = [param for group in self._groups[self._trained] for param in group.params]
        self._addresses = list(map(Tensor.data_ptr, self._params))
        self._on_growth, self._on_release = on_growth, weakref.WeakMethod(on_release)
        self.last_used = next(CLOCK)
        self._lease: Callable[[], _Lease | None] = lambda: None
        self._x = self._groups[0].empty_input()
        self._masks = [group.spec.schedule.empty_masks(group.input) for group in self._groups]

        pool = GraphPool(self.device)
        with torch.no_grad():
            replay, (trained_x, y, saved) = pool.capture(self._launch_forward)
        # The backward graph leaves these and the masks alone, so an eager pass can start from them.
        self._trained_x, self._stats = trained_x, [each.stats for each in saved]
        self.graphs: _Graphs | None = _Graphs(pool, replay, y, saved)

    def has_current_ops(self) -> bool:
        """`backend="auto"` takes up the kernels again after an error that has passed."""
        pairs = zip(self._groups, self.ops, strict=True)
        return all(type(group.spec.ops(self.device)) is type(ops) for group, ops in pairs)

    @property
    def is_leased(self) -> bool:
        """Whether a backward pass may still need what the last forward pass left."""
        return self._lease() is not None

    @property
    def held_bytes(self) -> int:
        if not (graphs := self.graphs):
            return 0
        masks = [mask for masks in self._masks for mask in masks]
        outside = [self._x, *masks, *([] if graphs.dy is None else [graphs.dy])]
        return graphs.pool.reserved + sum(tensor.nbytes for tensor in outside)

    @property
    def unallocated_bytes(self) -> int:
        """The share of `held_bytes` that `torch.cuda.memory_allocated` does not count."""
        return graphs.pool.reserved - graphs.pool.allocated if (graphs := self.graphs) else 0

    def release(self, reason: str) -> None:
        """Free the pool. A backward pass that is still to come then runs eagerly."""
        with LOCK:
            if self.graphs and (on_release := self._on_release()):
                on_release(reason)
            self.graphs = None

    def __call__(self, x: Tensor) -> Tensor:
        """The output, stored channels-last. The caller holds `LOCK`."""
        if not self._params:
            return self._replay_forward(x)
        output: Tensor = _ReplayNode.apply(self, x, *self._params)[0]
        return output

    def _launch_forward(self) -> tuple[Tensor, Tensor, list[Saved]]:
        """The trained groups' input, the output, and what each trained group saves."""
        x, saved = self._x.movedim(1, -1), list[Saved]()
        trained_x = x
        for index, (group, masks) in enumerate(zip(self._groups, self._masks, strict=True)):
            trained = index >= self._trained.start
            trained_x = x if index == self._trained.start else trained_x
            *results, stats = forward_and_track(group, self.ops[index], x, masks, trained)
            if trained:
                saved.append(
                    Saved(group.spec.schedule.to_save(x, results), stats, group.params, masks)
                )
            x = results[0]
            del results
        return trained_x.movedim(-1, 1), x.movedim(-1, 1), saved

    def _replay_forward(self, x: Tensor) -> Tensor:
        assert self.graphs
        self._x.copy_(x)
        # Drawn outside the graph, so that a seed gives the masks of an eager pass.
        for group, masks in zip(self._groups, self._masks, strict=True):
            group.spec.schedule.draw_masks(masks)
        self.graphs.forward()
        self.last_used = next(CLOCK)
        return self.graphs.y.clone()

    def _launch_backward(self, graphs: _Graphs) -> list[Tensor]:
        """As the groups' own nodes would, each freeing what it saved for the next to reuse."""
        assert graphs.dy is not None
        grad, (x_needs, *param_needs) = graphs.dy.movedim(1, -1), self._needed
        grads: list[Tensor] = []
        for group, ops in zip(self._groups[::-1], self.ops[::-1], strict=True):
            own = param_needs[-len(group.params) :]
            del param_needs[-len(group.params) :]
            needs_dx = x_needs or any(param_needs)
            output_grads = [grad, *[None] * (group.spec.schedule.outputs - 1)]
            del grad
            results = group.spec.backward(ops, output_grads, graphs.saved.pop(), [needs_dx, *own])
            pairs = zip(results[needs_dx:], compress(group.params, own), strict=True)
            grads[:0] = [result.to(param.dtype) for result, param in pairs]
            if not needs_dx:
                return grads
            grad = results[0].to(group.input.dtype)
            del results, output_grads
        return [grad.movedim(-1, 1), *grads]

    def _replay_backward(
        self, dy: Tensor, params: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None] | None:
        """None if the graph cannot give these gradients."""
        graphs = self.graphs
        if (
            not graphs
            or not (needed == self._needed or all(compress(self._needed, needed)))
            or global_switches() != self._switches
            or list(map(Tensor.data_ptr, params)) != self._addresses
        ):
            return None
        if not graphs.backward:
            # Here, in autograd's thread, because cuDNN keeps its plans for each thread.
            try:
                graphs.backward = graphs.pool.capture(lambda: self._launch_backward(graphs))
            except BaseException as error:
                self.release(f"the capture failed ({error})")
                if isinstance(error, RuntimeError):  # A want of memory can surface as several.
                    return None
                raise
            self._on_growth(self)
        replay, grads = graphs.backward
        assert graphs.dy is not None
        graphs.dy.copy_(dy)
        replay()
        # Exact copies with the same strides, in a few launches.
        asked = list(compress(grads, compress(needed, self._needed)))
        return spread(torch._foreach_mul(asked, 1), needed)

    def _recompute_backward(
        self, dy: Tensor, x: Tensor, params: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients from an eager forward pass on the same input, masks and eval-mode stats."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # `autograd.grad` stops at these. The copies outlive the next replay, and a parameter
            # may have been frozen since forward.
            inputs = [x.clone(), *(param.view_as(param) for param in params)]
            for tensor in compress(inputs, needed):
                tensor.requires_grad_()
            y, *remaining = inputs
            trained = zip(self._groups[self._trained], self._masks[self._trained], strict=True)
            for (group, masks), stats in zip(trained, self._stats, strict=True):
                own, remaining = remaining[: len(group.params)], remaining[len(group.params) :]
                again = replace(group, params=own, running=_eval_stats(group, stats), tracked=[])
                y = apply_as_node(again, y, [mask.clone() for mask in masks], needs_backward=True)
            wanted = list(compress(inputs, needed))
            grads = torch.autograd.grad(y, wanted, dy, create_graph=create_graph, allow_unused=True)
        return spread(grads, needed)


def _eval_stats(group: FusedGroup, stats: Tensor) -> list[Tensor]:
    """`group.running` as forward read it, since a training pass may have moved it."""
    norms, conv_biases = group.spec.norms, group.spec.conv_biases(group.params)
    stats = group.spec.variant.module_stats(norms, stats, conv_biases)
    rows = zip(norms, split_norms(stats[0], norms), split_norms(stats[1], norms), strict=True)
    return [vector for norm, *pair in rows if not norm.use_batch_stats for vector in pair]


class _ReplayNode(torch.autograd.Function):
    """Its second output is its copy of the input, through which second derivatives flow back."""

    @staticmethod
    def forward(ctx: Any, run: CapturedRun, x: Tensor, *params: Tensor) -> tuple[Tensor, Tensor]:
        y, own_x = run._replay_forward(x), run._trained_x.detach()
        # Autograd frees this with the other saved tensors: after a backward pass that does not
        # retain the graph, or with the graph. Only then may the next forward pass be replayed.
        token: Any = torch.empty(0, device="cpu")
        token.lease = _Lease(run)
        run._lease = weakref.ref(token.lease)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, own_x, *params)
        ctx.used_up = False
        if not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(own_x)
        return y, own_x

    @staticmethod
    @never_compiled
    def backward(ctx: Any, dy: Tensor | None, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        token, x, *params = ctx.saved_tensors
        run: CapturedRun = token.lease.run
        grads: list[Tensor | None] | None = [None] * (1 + len(params))
        if dy is not None:
            needed, grads = needed_grads(ctx, first=1), None
            unusual = needs_autograd([dy]) or must_see_each_operator() or is_capturing(run.device)
            if not (ctx.used_up or unusual):
                with LOCK:
                    ctx.used_up = True
                    grads = run._replay_backward(dy, params, needed)
            if grads is None:
                # A loop that needs this once tends to need it at each step, and is faster eagerly.
                if not is_capturing(run.device):
                    run.release("a backward pass could not be replayed, as a second one cannot")
                grads = run._recompute_backward(dy, x, params, needed)
        assert grads is not None
        if dx is not None:
            grads[0] = dx if grads[0] is None else grads[0] + dx
        return (None, *grads)

"""Where the kernels can run."""

import functools
import re

import torch
import triton
import triton.language as tl

from .tiles import Card

# Triton picks the interpreter or the compiler as each function is decorated, its own included.
INTERPRETED: bool = triton.knobs.runtime.interpret
_TRITON_INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def refusal(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    if INTERPRETED != _TRITON_INTERPRETED:
        return "TRITON_INTERPRET changed after Triton was imported; set it before Python starts"
    if device.type == "cuda" or (device.type == "cpu" and INTERPRETED):
        return None
    return (
        "the kernels need CUDA tensors, or CPU tensors with TRITON_INTERPRET=1 set before Python "
        "starts (Triton's interpreter, which is slow and meant for testing)"
    )


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """The card, if the GEMMs suit it. Before sm_80 Triton gives them no tensor cores."""
    if device.type == "cpu":
        return Card(capability=90, num_sms=2, tf32=False)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.major < 8:
        return None
    # An H20 has an H100's instructions and bandwidth, and a seventh of its arithmetic.
    slow_mma = bool(re.search(r"\bH20\b", card.name))
    return Card(10 * card.major + card.minor, card.multi_processor_count, slow_mma=slow_mma)

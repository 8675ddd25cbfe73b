"""Runs the `memdense` command, and prints how many of gloo's threads are left as Python exits."""

import atexit
from pathlib import Path

from memdense.cli import app


def report():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    print(f"gloo threads: {sum('gloo' in name for name in names)}\n", end="", flush=True)


if __name__ == "__main__":
    atexit.register(report)
    # torchrun would stop the other processes at the first one's exit code.
    print(f"exit code: {app(standalone_mode=False) or 0}\n", end="", flush=True)

"""The manual's examples run."""

import re

import pytest

from support import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/models.md"])
def test_python_examples(page):
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
    assert examples
    for example in examples:
        exec(example, {})

"""The manual's examples run."""

import re

import pytest

from support import ROOT


def examples():
    for page in (
        "README.md",
        "docs/models.md",
        "docs/speed.md",
        "docs/weights.md",
        "docs/convert.md",
        "docs/compatibility.md",
        "docs/fit.md",
    ):
        found = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text())
        assert found, page
        for number, code in enumerate(found, 1):
            marks = [pytest.mark.cuda] if ".cuda()" in code else []
            yield pytest.param(code, id=f"{page} {number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_python_examples(code, request):
    if 'weights="imagenet",' in code:
        request.getfixturevalue("imagenet_weights")
    exec(code, {"__name__": "example"})

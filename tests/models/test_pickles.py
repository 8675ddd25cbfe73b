"""Models that a release has pickled open, give the outputs stored with them, and are fused."""

import pytest
import torch

import memdense
from memdense.engine.plan.container import settings_of
from support import CPU, ROOT, assert_same, fused


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize(
    "name",
    ["v1-own", "v1-own-basic", "v1-own-plain", "v1-torchvision", "v1-monai", "v2-own-strided"],
)
def test_a_stored_model(name, mode):
    if name == "v1-monai":
        pytest.importorskip("monai")
    stored = torch.load(ROOT / f"tests/fixtures/pickle-{name}.pt", weights_only=False)
    model = stored["model"].train(mode == "train")
    if name == "v1-own-plain":
        assert {row.route for row in memdense.explain(model)} == {"ordinary"}
        memdense.convert(model)
    with fused(CPU):
        output = model(stored["input"])
        output.sum().backward()
    assert_same({mode: output}, {mode: stored["outputs"][mode]})
    assert {row.route for row in memdense.explain(model)} == {"fused"}
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.features.denseblock1.recompute == ("always" if name == "v1-own" else "auto")


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_stored_model_that_was_traced(mode):
    pytest.importorskip("pytorchcv")
    stored = torch.load(ROOT / "tests/fixtures/pickle-v2-traced.pt", weights_only=False)
    model = stored["model"].train(mode == "train")
    with fused(CPU):
        assert_same({mode: model(stored["input"])}, {mode: stored["outputs"][mode]})
    assert settings_of(model.features)[0] == ("torch", "always", "never")

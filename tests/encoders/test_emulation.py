"""A guard in 16 bits on a CPU that cannot multiply them, against torch's own autocast."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_ood import Guard
from lightning_ood.encoders import placement
from lightning_ood.encoders.huggingface import HuggingFaceEncoder
from lightning_ood.encoders.placement import Placement
from tests import tiny


@pytest.fixture
def native(monkeypatch):
    """`native(False)` makes this CPU one without instructions for 16 bits."""
    return lambda has_them: monkeypatch.setattr(placement, "cpu_multiplies", lambda dtype: has_them)


@pytest.mark.parametrize("capabilities", [{"avx2": True, "avx512_bf16": False}, {"bf16": True}], ids=["AVX2", "Apple"])
def test_a_cpu_emulates_unless_it_has_the_instructions_and_torch_a_library_for_them(monkeypatch, capabilities):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: "avx2" in capabilities)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert not placement.cpu_multiplies.__wrapped__(torch.bfloat16)
    capabilities |= {"avx2": True, "amx_bf16": True}
    assert placement.cpu_multiplies.__wrapped__(torch.bfloat16)


class Products(TorchDispatchMode):
    """Notes the number formats that are multiplied, and how many weights are rounded."""

    def __init__(self):
        super().__init__()
        self.formats, self.rounded = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name.endswith("mm") or "attention" in name or name == "convolution":
            self.formats.add(args[0].dtype)
        self.rounded += name == "_to_copy" and isinstance(args[0], torch.nn.Parameter)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["roberta", "distilbert", "mpnet", "modernbert", "deberta-v2"])
@pytest.mark.slow
def test_features_keep_the_rounding_of_autocast_from_float32_products(backbone, native, kind, precision):
    encoder = HuggingFaceEncoder(backbone(kind))

    def features(precision):
        with Products() as products:
            return encoder.values(tiny.FRESH, ["last_avg"], Placement(precision=precision))["last_avg"], products

    exact, _ = features("float32")
    native(True)
    expected, products = features(precision)
    assert getattr(torch, precision) in products.formats
    native(False)
    found, products = features(precision)
    assert products.formats == {torch.float32}
    # Fused attention also rounds within itself, each kernel in its own way, so the two cannot be equal.
    rounding = (expected - exact).norm().item()
    assert (found - exact).norm().item() == pytest.approx(rounding, rel=0.15)
    assert (found - expected).norm() < rounding


@pytest.mark.slow
def test_a_guard_keeps_its_verdicts_and_rounds_its_weights_once(backbone, native, tmp_path):
    native(True)
    made = Guard.fit(tiny.TEXTS, tiny.LABELS, backbone=backbone(), epochs=1, precision="bfloat16")
    made.save(tmp_path / "guard")
    expected = made.predict(tiny.CORPUS.test.texts)
    native(False)
    guard = Guard.load(tmp_path / "guard", device="cpu")
    for first_call in (True, False):
        with Products() as products:
            found = guard.predict(tiny.CORPUS.test.texts)
        assert bool(products.rounded) == first_call
        assert torch.bfloat16 not in products.formats
    assert sum(ours.accepted != theirs.accepted for ours, theirs in zip(found, expected, strict=True)) <= 1
    assert np.mean([each.p_value for each in found]) == pytest.approx(np.mean([e.p_value for e in expected]), abs=0.01)

import sys
from pathlib import Path

from ivyolo import evaluate

SAMPLES = Path(__file__).parents[2] / "samples"


def test_the_shipped_weights_find_the_labelled_objects_without_timm(no_network, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    weights = SAMPLES / "hit-uav.safetensors"
    assert weights.stat().st_size <= 5_000_000
    scores = evaluate(weights, SAMPLES, split="all")
    assert scores.images == 2
    assert scores["mAP50"] > 60

"""What ``ivyolo doctor`` says when a kernel is absent or wrong, and of a GPU's choices."""

import pytest
import torch

from ivyolo.cli import doctor_report
from ivyolo.ops import _cpu_conv, tuning


def line_about(subject, report):
    (line,) = [line for line in report.splitlines() if subject in line]
    return line


@pytest.fixture(autouse=True)
def _layers_only(monkeypatch):
    monkeypatch.setattr(doctor_report, "box_checks", lambda device: [])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_convolution_with_no_kernel_is_not_called_ok(monkeypatch, capsys):
    monkeypatch.setattr(_cpu_conv, "supports", lambda dtype: False)
    assert doctor_report.examine(with_choices=True)
    assert line_about("convolution", capsys.readouterr().out).split()[0] == "none"


def test_a_wrong_kernel_fails(monkeypatch, capsys):
    monkeypatch.setattr(_cpu_conv, "supports", lambda dtype: dtype == torch.float32)
    monkeypatch.setattr(doctor_report, "plan_checks", dict)
    monkeypatch.setattr(_cpu_conv, "conv_silu", lambda out, **others: out.zero_())
    assert not doctor_report.examine(with_choices=True)
    line = line_about("convolution", capsys.readouterr().out)
    assert line.startswith("  FAILED   convolution for inference (float32): differs")


def test_choices_are_shown_with_their_timings(monkeypatch, capsys):
    choices = {
        "batch norm: 8 channels": tuning.Choice("fused", {"torch": 20.5, "fused": 7.0}, {}),
        "box decoding": tuning.Choice("torch", {"torch": 3.0}, {"fused": "no compiler"}),
    }
    monkeypatch.setattr(tuning, "choices", lambda device: choices)
    monkeypatch.setattr(tuning, "cache_file", lambda device: "choices.json")
    assert not doctor_report.print_choices(torch.device("cuda", 0))
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  fused        batch norm: 8 channels [torch 20.5, fused 7]",
        "  torch        box decoding [torch 3, fused FAILED (no compiler)]",
    ]

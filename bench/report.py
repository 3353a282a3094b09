"""From measured rounds to the tables of docs/benchmarks.md."""

import platform
import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.pages import markdown_table, rewrite
from bench.race import OURS

_PACKAGES = "torch triton torchvision openvino nncf onnxruntime powerboxes ultralytics"


class Result(NamedTuple):
    table: str
    row: str
    case: str
    seconds: dict[str, list[float]]  # by contender, for each round
    notes: dict[str, str]


def figure(value: float) -> str:
    """Two significant digits below 1, and three above."""
    return f"{float(f'{value:.{2 + (value >= 1)}g}'):,g}"


def cell(results: list[Result], name: str) -> str:
    """Our milliseconds, or a peer's time over ours with its 10th to 90th percentile."""
    results = [result for result in results if name in result.seconds]
    if not results:
        return ""
    if name == OURS:
        medians = sorted(1e3 * np.median(result.seconds[OURS]) for result in results)
        text = " to ".join(dict.fromkeys(map(figure, (medians[0], medians[-1]))))
    else:
        ratios = np.concatenate([np.divide(r.seconds[name], r.seconds[OURS]) for r in results])
        low, median, high = map(figure, np.percentile(ratios, (10, 50, 90)))
        text = f"{median}x ({low} to {high})"
    notes = [result.notes[name] for result in results if name in result.notes]
    return f"{text}; {notes[-1]}" if notes else text


def line(result: Result) -> str:
    cells = (f"{name} {cell([result], name)}" for name in result.seconds)
    title = ", ".join(filter(None, (result.table, result.row, result.case)))
    return f"- {title}, in ms: {' | '.join(cells)}"


def machine(device: torch.device) -> str:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{n} {installed[n]}" for n in _PACKAGES.split() if n in installed)
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}; {versions}."
    cpu = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    model = re.search(r"model name\s*: (.*)", cpu)
    known = "avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16"
    features = ", ".join(flag for flag in known if flag in cpu.split())
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} cores ({features}); {versions}."


def write_tables(results: list[Result], device: torch.device) -> None:
    tables: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        tables[result.table][result.row].append(result)
    for table, rows in tables.items():
        names = list(dict.fromkeys(n for row in rows.values() for r in row for n in r.seconds))
        body = ([title, *(cell(row, name) for name in names)] for title, row in rows.items())
        text = markdown_table(["", f"{OURS}, ms", *names[1:]], body)
        rewrite("benchmarks", f"{table}-{device.type}", text)
    rewrite("benchmarks", device.type, machine(device))

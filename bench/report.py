"""Run the benchmarks, and rewrite the tables and the chart of docs/benchmarks.md.

    python -m bench.report [RESULTS.json ...]

Given files from ``pytest bench/ --benchmark-json``, it uses those and runs nothing.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from bench.pages import DOCS, markdown_table, rewrite
from ivyolo._support.charts import chart

OURS = "ivyolo"
# A shared machine has slow spells, which would fall on one contender and not the next. So what runs
# on several threads is timed in further passes, and each contender keeps its fastest median.
PASSES = (
    "test_",
    "test_detector or test_training or test_layers",
    "(test_detector or test_training) and not predict",
    *["test_detector and not predict and not -32"] * 5,
)


def load(paths):
    """Results as ``[table][row][contender][case]``, and what each device was."""
    tables, settings = defaultdict(lambda: defaultdict(lambda: defaultdict(dict))), {}
    for path in paths:
        content = json.loads(Path(path).read_text())
        for info in (result["extra_info"] for result in content["benchmarks"]):
            cases = tables[info["table"]][info["row"]][info["contender"]]
            if info["seconds"] <= cases.get(info["case"], info)["seconds"]:
                cases[info["case"]] = info
            device, setting = info["table"].rpartition("-")[2], content["setting"]
            settings[device] = f"{setting[device]}; {setting['versions']}."
    return tables, settings


def span(values):
    low, high = (
        f"{float(f'{value:.{2 + (value >= 10)}g}'):,g}" for value in (min(values), max(values))
    )
    return low if low == high else f"{low} to {high}"


def cell(contenders, name):
    """Our time, or how many times as long a peer takes."""
    cases, ours = contenders.get(name), contenders[OURS]
    if not cases:
        return ""
    if name == OURS:
        text = span([1e3 * info["seconds"] for info in cases.values()])
    else:
        text = span([info["seconds"] / ours[case]["seconds"] for case, info in cases.items()]) + "x"
    notes = {key: value for info in cases.values() for key, value in info["notes"].items()}
    return text + "".join(
        f" ({key.replace('MB', f'{value:.0f} MB')})" for key, value in notes.items()
    )


def table_of(rows):
    names = list(dict.fromkeys([OURS, *(name for row in rows.values() for name in row)]))
    body = ([row, *(cell(own, name) for name in names)] for row, own in rows.items() if OURS in own)
    return markdown_table(["", f"{OURS}, ms", *names[1:]], body)


def draw(rows, setting):
    times = {
        name: cases[""]["seconds"] for name, cases in rows["batch 1, default precision"].items()
    }
    times[f"{OURS}, float32"] = rows["batch 1, float32"][OURS][""]["seconds"]
    names = sorted(times, key=times.get, reverse=True)
    with chart(DOCS / "speed.png", size=(7, 2.6)) as (axes,):
        colours = ["tab:orange" if OURS in name else "tab:gray" for name in names]
        axes.bar_label(
            axes.barh(names, [1e3 * times[n] for n in names], color=colours), fmt=" %.1f"
        )
        axes.set(title=setting.partition(";")[0], xlabel="ms for 640 x 512; less is better")
        axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    files = sys.argv[1:]
    if not files:
        Path("build").mkdir(exist_ok=True)
        files = [f"build/bench-{number}.json" for number in range(len(PASSES))]
        for file, selection in zip(files, PASSES, strict=True):
            options = "-q", "-k", selection, f"--benchmark-json={file}"
            subprocess.run([sys.executable, "-m", "pytest", "bench", *options], check=True)
    tables, settings = load(files)
    for name, rows in tables.items():
        rewrite("benchmarks", name, table_of(rows))
    for device, setting in settings.items():
        rewrite("benchmarks", device, setting)
    if "detector-cpu" in tables:
        draw(tables["detector-cpu"], settings["cpu"])

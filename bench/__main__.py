"""Time ivyolo beside its peers. Each result is checked first, and printed as it comes."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import boxes, commands, detector, layers, race, report, tradeoff, training
from bench.race import Entry, Options
from bench.report import Result
from ivyolo.allocator import keep_freed_memory


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", default="", help="a regular expression for 'table: name'")
    parser.add_argument("--seconds", type=float, help="start no benchmark after this long")
    parser.add_argument("--quick", action="store_true", help="only check that the headlines run")
    parser.add_argument("--write", action="store_true", help="rewrite docs/benchmarks.md")
    parser.add_argument("--json", type=Path, help="also save every round here")
    parser.add_argument("--cache", type=Path, help="keep the exported networks here between runs")
    parser.add_argument("--data", type=Path, help="with --weights, chart accuracy against time")
    parser.add_argument("--weights", type=Path, nargs="+", default=[], help="trained on --data")
    return parser.parse_args()


def results_of(entry: Entry, options: Options) -> Iterator[Result]:
    if any(os.environ.get(name) != value for name, value in entry.environment.items()):
        saved = options.cache / "results.json"
        command = [sys.executable, "-m", "bench", f"--device={options.device}", f"--json={saved}"]
        command += [f"--cache={options.cache}", f"--only=^{re.escape(title(entry))}$"]
        environment = os.environ | entry.environment
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        yield from (Result(*fields) for fields in json.loads(saved.read_text()))
        return
    torch.manual_seed(0)
    for case in entry.races():
        yield Result(entry.table, case.row, case.case, race.run(case, options), case.notes)


def title(entry: Entry) -> str:
    return f"{entry.table}: {entry.name}"


def main(arguments: argparse.Namespace, cache: Path) -> None:
    start = time.monotonic()
    keep_freed_memory()  # peers make more temporaries than we do, so they gain more from this
    cache.mkdir(parents=True, exist_ok=True)
    device = torch.device(arguments.device)
    options = Options(device, cache, arguments.quick, arguments.data, tuple(arguments.weights))
    entries = [
        entry
        for module in (detector, training, boxes, layers, commands)
        for entry in module.entries(options)
        if re.search(arguments.only, title(entry)) and (entry.headline or not arguments.quick)
    ]
    if arguments.seconds:
        entries.sort(key=lambda entry: (not entry.headline, entry.slow))

    print(report.machine(device), end="\n\n", flush=True)
    results = []
    for index, entry in enumerate(entries):
        if arguments.seconds and time.monotonic() - start > arguments.seconds:
            print(f"- No time was left for: {'; '.join(map(title, entries[index:]))}")
            break
        for result in results_of(entry, options):
            print(report.line(result), flush=True)
            results.append(result)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    if arguments.write:
        report.write_tables(results, device)
    if options.data and options.weights:
        tradeoff.measure(options, arguments.write)


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments, arguments.cache or Path(folder))

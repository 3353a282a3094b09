"""Train the runs behind the accuracy tables of docs/models.md, and rewrite those tables.

Finished runs in OUT are kept, and interrupted ones resume. A table is rewritten once all its runs
have finished. Several processes can share OUT if their --only patterns do not overlap.
"""

import argparse
import logging
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean, stdev

import torch

from bench.accuracy.datasets import DataSets
from bench.accuracy.experiments import TABLES, Experiment, Figures
from bench.pages import rewrite_table
from ivyolo import TrainConfig, train
from ivyolo._support.files import read_json, write_json
from ivyolo.allocator import keep_freed_memory
from ivyolo.training.loop import Run


def trained(experiment: Experiment, seed: int, data_sets: DataSets, out: Path) -> Run:
    """The experiment's run for ``seed``, after training whatever is left of it."""
    folder = out / experiment.name / f"seed-{seed}"
    settings = {"image_size": 320, "batch_size": 16, "validate_every": 5, **experiment.settings}
    if experiment.fine_tunes:
        settings["weights"] = trained(experiment.fine_tunes, seed, data_sets, out).last
        settings["validate_every"] = 1
    config = TrainConfig(
        data_sets.path(experiment.data),
        folder,
        experiment.epochs,
        seed=seed,
        resume=folder.exists(),
        **settings,
    )
    torch.manual_seed(seed)  # for the weights of an extra loss
    extra_loss = experiment.make_extra_loss() if experiment.make_extra_loss else None
    return train(config, experiment.model, extra_loss=extra_loss)


def figures_file(table: str, experiment: Experiment, seed: int, out: Path) -> Path:
    return out / experiment.name / f"seed-{seed}-{table}.json"


def measure(data_sets: DataSets, out: Path, patterns: Sequence[str]) -> None:
    """Train and score each run that matches a pattern and has no figures yet."""
    for table, experiments in TABLES.items():
        for experiment in experiments:
            for seed in experiment.seeds:
                name = f"{experiment.name}/seed-{seed}"
                path = figures_file(table, experiment, seed, out)
                if path.exists() or not any(fnmatch(name, pattern) for pattern in patterns):
                    continue
                data = data_sets.path(experiment.data)
                start = experiment.fine_tunes
                if data is None or (start and data_sets.path(start.data) is None):
                    print(f"{name}: skipped, as its data set was not given")
                    continue
                run = trained(experiment, seed, data_sets, out)
                figures = experiment.measure(experiment, run, data)
                write_json(path, figures)
                print(f"{name}: {figures}", flush=True)


def mean_and_spread(by_seed: Sequence[Figures], column: str) -> str:
    values = [figures[column] for figures in by_seed if column in figures]
    if len(values) < 2:
        return "".join(f"{value:.1f}" for value in values)
    return f"{mean(values):.1f} ± {stdev(values):.1f}"


def write_table(table: str, out: Path) -> None:
    files = {
        experiment.name: [figures_file(table, experiment, seed, out) for seed in experiment.seeds]
        for experiment in TABLES[table]
    }
    if missing := [path for paths in files.values() for path in paths if not path.exists()]:
        print(f"Table {table}: left as it is, with {len(missing)} runs to go")
        return
    results = {name: [read_json(path) for path in paths] for name, paths in files.items()}
    columns = list(dict.fromkeys(name for by_seed in results.values() for name in by_seed[0]))
    rows = []
    for experiment in TABLES[table]:
        cells = [mean_and_spread(results[experiment.name], column) for column in columns]
        rows.append([experiment.name, ", ".join(map(str, experiment.seeds)), *cells])
    rewrite_table("models", table, ["Run", "Seeds", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder for the runs")
    parser.add_argument("--street", type=Path, help="the street pairs' data.yaml")
    parser.add_argument("--hit-uav", type=Path, help="the folder with normal_xml and rotate_xml")
    parser.add_argument("--flir", type=Path, help="aligned FLIR pairs, to fine-tune on")
    parser.add_argument("--only", nargs="+", default=["*"], help="as in 'street-*/seed-11'")
    arguments = parser.parse_args()

    keep_freed_memory()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ivyolo").setLevel(logging.INFO)
    out = arguments.out
    data_sets = DataSets(arguments.street, arguments.hit_uav, arguments.flir, out / "data")
    measure(data_sets, out, arguments.only)
    for table in TABLES:
        write_table(table, out)


if __name__ == "__main__":
    main()

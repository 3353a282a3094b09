"""All that precedes a run's first step: its data and its network, with their checks."""

import fnmatch
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from ivyolo._support.progress import progress_bar
from ivyolo._support.resources import free_memory_per_process
from ivyolo.data.collection import Collection
from ivyolo.data.dataset import PairedDataset, report
from ivyolo.data.identity import TrainedOn
from ivyolo.errors import InputError
from ivyolo.model import IVYOLO
from ivyolo.model.checkpoint import Checkpoint, StoredCheckpoint, read_checkpoint
from ivyolo.model.input_settings import MULTIPLE, InputSettings
from ivyolo.model.network import OwnModel
from ivyolo.training.config import TrainConfig
from ivyolo.training.distributed import ProcessGroup
from ivyolo.training.initial_model import first_model
from ivyolo.training.run_folder import RunFolder
from ivyolo.training.samples import TrainSamples
from ivyolo.training.targets import MOST_TARGETS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """A run's data set."""

    description: str  # as YAML
    training: PairedDataset
    validation: PairedDataset
    samples: TrainSamples

    @property
    def splits(self) -> dict[str, PairedDataset]:
        return {"train": self.training, "val": self.validation}


def prepare_run(
    config: TrainConfig, folder: RunFolder, group: ProcessGroup, model: OwnModel | None
) -> tuple[RunData, Checkpoint]:
    """The data, and the checkpoint to go on from: the run's last, or one with no epochs yet."""
    resumes = folder.last.exists()
    earlier_path = folder.last if resumes else config.weights
    earlier = None if earlier_path is None else read_checkpoint(earlier_path)
    collection = Collection(
        config.data,
        config.homography,
        cameras=config.cameras or _single_camera(earlier, model),
        thermal=config.thermal,
        default_homography=earlier.fields["input_settings"].homography if earlier else None,
    )
    training, validation = collection.split("train"), collection.split("val")
    folder.require_same_data(config, {"train": training, "val": validation})
    validation.examples(1)  # cameras that do not line up are refused now, and not after an epoch
    samples = _read_samples(config, training, group)
    data = RunData(collection.to_yaml(), training, validation, samples)

    if resumes:
        start = Checkpoint.load(folder.last, model)
        _require_same_network(config, start, training)
    else:
        if config.weights is None and not isinstance(model, IVYOLO):
            config = replace(config, cameras=training.cameras)
        longest_box = float(samples.object_boxes()[:, 2:4].max())
        network = first_model(config, training, longest_box=longest_box, model=model)
        start = Checkpoint(network, config.image_size, progress={"history": []})
    earlier_frames = earlier.fields["trained_on"] if earlier else None
    return data, replace(
        start,
        input_settings=InputSettings(training.thermal, training.homography),
        trained_on=start.trained_on or TrainedOn.of(training).after(earlier_frames).to_json(),
        source_size=samples.source_size,
    )


def _single_camera(earlier: StoredCheckpoint | None, model: OwnModel | None) -> str | None:
    """The one camera that the network reads, if that is settled before the data is opened."""
    network = model if isinstance(model, IVYOLO) else earlier
    return None if network is None or network.config.cameras == "both" else network.config.cameras


def _read_samples(config: TrainConfig, dataset: PairedDataset, group: ProcessGroup) -> TrainSamples:
    if config.cache_gigabytes is None:  # on the CPU, the step itself needs much of the memory
        cache_bytes = free_memory_per_process() / (4 if group.device.type == "cpu" else 2)
    else:
        cache_bytes = config.cache_gigabytes * 2**30
    with progress_bar("Reading", len(dataset), group.is_rank_zero) as advance:
        samples = TrainSamples(dataset, config.image_size, cache_bytes, config.tile, advance)

    if not len(samples.object_boxes()):
        raise InputError(
            f"{config.data}: its training images have no boxes to learn from;"
            " `ivyolo check-data` shows which labels were read"
        )
    images_in_pass = config.batch_size // (config.accumulate * group.size)
    if images_in_pass == 1 and samples.canvas == (MULTIPLE, MULTIPLE):
        raise InputError("batch norm needs more than one image of 32 pixels; raise either size")
    return samples


def _require_same_network(config: TrainConfig, last: Checkpoint, dataset: PairedDataset) -> None:
    settings = config.network_settings() | {"rotated": dataset.rotated}
    began = {name: getattr(last.model.config, name) for name in settings}
    if began.get("backbone"):  # the settings hold its full name, and have been compared
        del began["backbone"]
    began["thermal"], settings["thermal"] = last.input_settings.thermal, dataset.thermal
    for name, value in began.items():
        if settings[name] != value:
            raise InputError(
                f"{config.out}: the run began with {name} {value}, so it cannot resume with"
                f" {settings[name]}"
            )


def report_data(data: RunData) -> None:
    """Say what the run trains on, and what it leaves out."""
    training, samples = data.training, data.samples
    report(list(dict.fromkeys((*training.skipped, *samples.skipped, *data.validation.skipped))))
    if crowded := sum(len(labels) > MOST_TARGETS for labels in samples.labels):
        log.warning(
            "%d training images have over %d labels. A step learns those in one random band of"
            " such an image and ignores the others; --tile cuts large images up",
            crowded,
            MOST_TARGETS,
        )
    frames = len(training) - len(samples.skipped)
    kind = "pairs" if training.cameras == "both" else f"{training.cameras} images"
    tiles = f" in {len(samples)} tiles" if len(samples) != frames else ""
    log.info(
        f"Training on {frames} {kind}{tiles} ({training.origin}) and validating on"
        f" {len(data.validation)}; {'rotated' if training.rotated else 'upright'} boxes"
    )


def parameters_to_freeze(model: nn.Module, patterns: Sequence[str]) -> list[nn.Parameter]:
    """Those that a pattern names, or that are in a module that it names. ``*`` is a wildcard."""
    parameters, names = dict(model.named_parameters()), set()
    for pattern in patterns:
        matches = fnmatch.filter(parameters, pattern) + fnmatch.filter(parameters, f"{pattern}.*")
        if not matches:
            modules = [name for name, _ in model.named_modules() if name and name.count(".") < 2]
            raise InputError(f"freeze: the network has no {pattern}; it has {', '.join(modules)}")
        names.update(matches)
    return [parameters[name] for name in names if parameters[name].requires_grad]

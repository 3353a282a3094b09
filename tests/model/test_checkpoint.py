import errno
import hashlib
import lzma
import math
import pickle
import struct
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ivyolo import IVYOLO, InputError, ModelConfig
from ivyolo.model.checkpoint import Checkpoint
from ivyolo.model.input_settings import Homography, InputSettings, ThermalLevels

CONFIG = ModelConfig(['=cmd("é")', "no"], rotated=True, bins=20)
FORMAT_1 = Path(__file__).with_name("format1")


@pytest.fixture(scope="module")
def checkpoint():
    homography = Homography([[2, 0, 1], [0, 2, 1], [0, 0, 1]], (320, 240), (640, 480))
    return Checkpoint(
        IVYOLO(CONFIG),
        image_size=320,
        progress={"history": [{"epoch": 1}]},
        training_state={"steps": torch.ones(())},
        input_settings=InputSettings(ThermalLevels((7000, 9000), black_hot=True), homography),
        trained_on={"frames": ["a", "b"]},
        source_size=(640, 512),
        activation_ranges={"stem": (-0.25, 6.5)},
    )


@pytest.fixture
def saved(checkpoint, tmp_path):
    checkpoint.save(tmp_path / "a.safetensors")
    return checkpoint, tmp_path / "a.safetensors"


def released_file(name, folder):
    path = folder / "old.safetensors"
    path.write_bytes(lzma.decompress((FORMAT_1 / f"{name}.safetensors.xz").read_bytes()))
    return path


def overwrite(content, start, block):
    return content[:start] + block + content[start + len(block) :]


def test_round_trip(saved):
    original, path = saved
    loaded = Checkpoint.load(path)
    assert replace(loaded, model=original.model) == original
    assert loaded.model.config == CONFIG
    assert not loaded.model.training
    torch.testing.assert_close(
        loaded.model.state_dict(), original.model.state_dict(), rtol=0, atol=0
    )


def test_half_storage_loads_as_float32(saved, tmp_path):
    original, path = saved
    original.save(tmp_path / "half.safetensors", half=True)
    assert (tmp_path / "half.safetensors").stat().st_size < 0.52 * path.stat().st_size
    loaded = IVYOLO.load(tmp_path / "half.safetensors")
    torch.testing.assert_close(
        loaded.state_dict(), original.model.state_dict(), rtol=2**-11, atol=2**-25
    )


@pytest.mark.parametrize("name", ["pair", "infrared"])
def test_format_1_computes_what_it_did_when_released(name, tmp_path):
    expected = safetensors.torch.load_file(FORMAT_1 / "expected.safetensors")
    old = Checkpoint.load(released_file(name, tmp_path))
    assert old == Checkpoint(old.model, 320, {"history": [{"epoch": 1}]}, {"steps": torch.ones(())})
    old.save(tmp_path / "new.safetensors")
    for model in (old.model, IVYOLO.load(tmp_path / "new.safetensors")):
        predictions = model(expected["visible"], expected["infrared"])
        torch.testing.assert_close(predictions.class_logits, expected[f"{name}/class_logits"])
        torch.testing.assert_close(
            predictions.boxes(), expected[f"{name}/boxes"], rtol=1e-5, atol=1e-4
        )


@pytest.mark.parametrize(
    ("block", "cause"), [(bytes(512), "block of zeros"), (struct.pack("f", math.nan), "NaN")]
)
def test_damage_to_format_1_is_found_without_a_checksum(block, cause, tmp_path):
    path = released_file("infrared", tmp_path)
    content = path.read_bytes()
    for start in (2**20, 2**21, 2**22):
        path.write_bytes(overwrite(content, start, block))
        with pytest.raises(InputError, match=rf"old\.safetensors: a damaged .*{cause}"):
            Checkpoint.load(path)


@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (math.inf, "infinity")])
def test_weights_that_are_not_finite_are_refused_despite_a_right_checksum(value, word, tmp_path):
    model = IVYOLO(CONFIG)
    model.neck.pool.merge.norm.running_mean[3] = value
    Checkpoint(model).save(tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=rf"merge\.norm\.running_mean holds {word}"):
        Checkpoint.load(tmp_path / "a.safetensors")


def test_format_1_keeps_its_tensors():
    """If this fails, released checkpoints no longer open: raise the version and migrate them."""
    models = (IVYOLO(ModelConfig(["a"], scale, rotated=True)) for scale in "nsm")
    shapes = [
        (name, list(t.shape)) for model in models for name, t in sorted(model.state_dict().items())
    ]
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == "4f6ce57137878a56"


def test_a_full_disk_keeps_the_old_file(saved, monkeypatch):
    checkpoint, path = saved
    before, write = path.read_bytes(), Path.write_bytes

    def fill_up(self, content):
        write(self, content[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match=r"No space.*a\.safetensors"):
        checkpoint.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "not a checkpoint"),
        (lambda content: content[:-9], "damaged"),
        (lambda content: pickle.dumps({"model": 1}), "not a checkpoint"),
        (lambda content: safetensors.torch.save({"x": torch.ones(1)}), "not an ivyolo checkpoint"),
        (
            lambda content: content.replace(b'"format_version":"2"', b'"format_version":"7"'),
            "format 7",
        ),
        (lambda content: content.replace(b"heads.0.box.bias", b"heads.0.fox.bias"), "damaged"),
        (lambda content: overwrite(content, 2**22, bytes(4)), "checksum"),
        (lambda content: content.replace(b'"image_size":"320"', b'"image_size":"328"'), "checksum"),
        (lambda content: content.replace(b'"checksum"', b'"checksun"'), "checksum"),
    ],
)
def test_what_is_no_checkpoint_is_named(saved, spoil, cause):
    _, path = saved
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.safetensors: .*{cause}"):
        Checkpoint.load(path)

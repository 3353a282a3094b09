import errno
import hashlib
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ivyolo import IVYOLO, InputError, ModelConfig
from ivyolo.model.checkpoint import Checkpoint

CONFIG = ModelConfig(['=cmd("é")', "no"], rotated=True)


@pytest.fixture
def saved(tmp_path):
    checkpoint = Checkpoint(
        IVYOLO(CONFIG), 320, {"history": [{"epoch": 1}]}, {"steps": torch.ones(())}
    )
    checkpoint.save(tmp_path / "a.safetensors")
    return checkpoint, tmp_path / "a.safetensors"


def test_round_trip(saved):
    original, path = saved
    loaded = Checkpoint.load(path)
    assert (loaded.model.config, loaded.image_size, loaded.progress) == (
        CONFIG,
        320,
        original.progress,
    )
    torch.testing.assert_close(
        loaded.model.state_dict(), original.model.state_dict(), rtol=0, atol=0
    )
    torch.testing.assert_close(loaded.training_state, original.training_state)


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
    ],
)
def test_what_is_no_checkpoint_is_named(saved, spoil, cause):
    _, path = saved
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=rf"a\.safetensors: .*{cause}"):
        Checkpoint.load(path)

"""Wrote the files beside it, when run with ivyolo at commit 4b265d7 on the path.

The convolutions' weights repeat one short random sequence, so that the files compress well.
"""

import lzma
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from ivyolo.checkpoint import FORMAT_VERSION, Checkpoint

from ivyolo.model import IVYOLO, ModelConfig

assert FORMAT_VERSION == 1
HERE = Path(__file__).parent
CONFIGS = {
    "pair": ModelConfig(["car", "vélo"], rotated=True),
    "infrared": ModelConfig(["person"], shuffle_spp=False, p2=False, cameras="infrared"),
}

torch.manual_seed(0)
sequence = torch.randn(251)
expected = {"visible": torch.rand(1, 3, 32, 32), "infrared": torch.rand(1, 1, 32, 32)}
for name, config in CONFIGS.items():
    model = IVYOLO(config).eval().requires_grad_(False)
    for index, tensor in enumerate(model.state_dict().values()):
        values = sequence[(index + torch.arange(tensor.numel())) % 251].view(tensor.shape)
        if tensor.dim() == 4:
            tensor.copy_(values / 2 ** (tensor[0].numel().bit_length() // 2))
        elif tensor.dim() == 1:
            tensor += values / 8
    predictions = model(expected["visible"], expected["infrared"])
    expected[f"{name}/class_logits"] = predictions.class_logits
    expected[f"{name}/boxes"] = predictions.boxes()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        Checkpoint(model, 320, {"history": [{"epoch": 1}]}, {"steps": torch.ones(())}).save(path)
        (HERE / f"{name}.safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
safetensors.torch.save_file(expected, HERE / "expected.safetensors")

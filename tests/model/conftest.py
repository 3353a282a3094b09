import json
import socket

import pytest
import safetensors.torch
import torch


@pytest.fixture(scope="session")
def timm_folder(tmp_path_factory):
    """Writes a timm model with random weights as the hub stores it. Gives the folder and model."""
    timm = pytest.importorskip("timm")

    def write(architecture):
        model = timm.create_model(architecture).eval()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.1)
                torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
        folder = tmp_path_factory.mktemp("backbone")
        settings = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
        (folder / "config.json").write_text(json.dumps(settings))
        safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
        return folder, model

    return write


@pytest.fixture
def no_network(monkeypatch):
    def refuse(*arguments):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)

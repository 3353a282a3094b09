"""The layer ops and the drop-in layers, beside eager PyTorch, torch.compile and a plain copy."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ivyolo import ops
from ivyolo.ops.reference import layers as reference

# The network's own shape at batch 1, one that it does not have, and its own at batch 32.
WIDE = [(1, 32, 128, 160), (5, 56, 61, 75), (32, 64, 64, 80)]
POOLED = [(1, 80, 16, 20), (5, 56, 37, 45), (32, 80, 20, 20)]
DEEP = [(1, 160, 16, 20), (5, 112, 37, 45), (32, 160, 20, 20)]

# The shapes, the number of maps, and what to call for C channels.
SUBJECTS = {
    "weighted fusion": (WIDE, 2, lambda c: ops.WeightedFusion(2)),
    "cross fusion": (WIDE, 3, lambda c: Cross()),
    "pyramid max-pool": (POOLED, 1, lambda c: Pool()),
    "shuffle attention": (DEEP, 1, ops.ShuffleAttention),
    "BiFusion": (WIDE, 2, ops.BiFusion),
    "ShuffleSPP": (DEEP, 1, lambda c: ops.ShuffleSPP(c, c)),
    "BiFusion after `fold`": (WIDE, 2, ops.BiFusion),
    "ShuffleSPP after `fold`": (DEEP, 1, lambda c: ops.ShuffleSPP(c, c)),
}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


class Cross(ops.WeightedFusion):
    def __init__(self):
        super().__init__(2)

    def forward(self, *maps):
        return ops.cross_fusion(*maps, self.weights)


class Pool(torch.nn.Module):
    def forward(self, x):
        return ops.pyramid_max_pool(x)


def kept_megabytes(layer, maps):
    """What the backward pass keeps alive, beyond the layer's inputs and results."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results = tree_leaves(layer(*maps))
    for tensor in (*maps, *results):
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


@pytest.mark.parametrize("contender", ["ivyolo", "eager", "compiled", "copy"])
@pytest.mark.parametrize("size", [0, 1, 2], ids=["small", "odd", "large"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_layer(subject, backward, layout, dtype, size, contender, device, race, monkeypatch):
    shapes, count, build = SUBJECTS[subject]
    if contender == "compiled" and size < 2:
        pytest.skip("compiling takes long, so only the large shape is compiled")
    if contender == "copy" and (backward or subject[0].isupper()):
        pytest.skip("only an op's forward pass is bound by a copy")
    if "fold" in subject and (backward or layout == "contiguous"):
        pytest.skip("folding is for channels-last inference")
    shape, memory_format = shapes[size], LAYOUTS[layout]
    layer = build(shape[1]).to(device, dtype, memory_format=memory_format).train(backward)
    maps = [torch.randn(shape).to(device, dtype, memory_format=memory_format) for _ in range(count)]
    inputs = [*(x.requires_grad_(backward) for x in maps), *layer.parameters()]
    with torch.no_grad():
        grads = [torch.randn_like(out) for out in tree_leaves(layer(*maps))]

    def call(function=layer):
        with torch.set_grad_enabled(backward):
            results = tree_leaves(function(*maps))
        return torch.autograd.grad(results, inputs, grads)[:count] if backward else results

    with ops.use_backend("reference"):
        expected = call()
    if contender != "ivyolo":  # the peers stay in 16 bits, where our reference would widen
        monkeypatch.setattr(reference, "sum_dtype", lambda x: x.dtype)
    with ops.use_backend("fused" if contender == "ivyolo" else "reference"):
        function = ops.fold(layer) if "fold" in subject and contender == "ivyolo" else layer
        if contender == "compiled":
            torch.compiler.reset()
            function = torch.compile(layer, fullgraph=True, dynamic=False)
        for result, truth in zip(call(function), expected, strict=True):
            # In bfloat16 one rounding can move a maximum, and so its whole gradient.
            tolerance = 1e-2 if dtype == torch.float32 else 0.3 if backward else 2e-2
            assert (result - truth).float().norm() <= tolerance * truth.float().norm()

        notes = {}
        if backward and size == 2 and dtype == torch.float32 and contender != "compiled":
            notes["kept MB"] = kept_megabytes(layer, maps)
        source = torch.zeros(
            sum(t.numel() for t in (*maps, *grads)) // 2, dtype=dtype, device=device
        )
        race(
            "layers",
            f"{subject}, {layout}{', with backward' * backward}",
            contender,
            source.clone if contender == "copy" else lambda: call(function),
            case=f"{list(shape)} {dtype}",
            notes=notes,
        )

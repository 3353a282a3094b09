"""Recording a network's forward pass as a graph.

The pass really runs, at the input's real shape, so any Python in it is followed. The functions
that the plan knows are recorded in place of being computed. At the first one that it does not
know, the module that called it becomes a single :class:`Layer`, to be run in torch.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ivyolo import ops
from ivyolo.errors import InputError
from ivyolo.inference.plan.functions import HANDLERS, Unsupported
from ivyolo.inference.plan.fusing import fuse
from ivyolo.inference.plan.graph import (
    FeatureMap,
    Filter,
    Graph,
    Layer,
    Node,
    Value,
    leaves,
    map_leaves,
)
from ivyolo.inference.plan.reference import ReferenceNetwork
from ivyolo.inference.plan.resizing import is_resizable, resized
from ivyolo.model import IVYOLO

_EXAMPLE_SIZE = 64, 96
# These tell a tensor's shape or type, and nothing of its values. "get" is any attribute.
_METADATA = frozenset(
    {"get", "dim", "size", "stride", "numel", "len", "is_contiguous", "is_floating_point"}
)


class Traceable:
    """A float32 copy of a network on the CPU, whose trace has been checked against it.

    Raises :class:`Unsupported` if it cannot be traced, or if its trace gives other results, as it
    would where modules pass tensors through attributes or change a view in place.
    """

    def __init__(self, model: IVYOLO) -> None:
        self.config = model.config
        self._model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
        self.example = _trace(self._model, *_EXAMPLE_SIZE)
        self._is_resizable = is_resizable(self._model, self.example)
        images = torch.rand(
            1, 4, *_EXAMPLE_SIZE, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            traced = ReferenceNetwork(self.example)(images[:, :3], images[:, 3:])
            expected = self._model(images[:, :3], images[:, 3:])
        for ours, theirs in zip(traced, expected, strict=True):
            if ours.shape != theirs.shape or not ours.dist(theirs) <= 1e-3 * theirs.norm():
                raise Unsupported("its trace does not give the results of its modules")

    @classmethod
    def for_int8(cls, model: IVYOLO) -> "Traceable":
        """int8 has no other way to run, so a network that cannot be traced is an input error."""
        try:
            return cls(model)
        except Unsupported as reason:
            raise InputError(f"this network cannot run in int8: {reason}") from None

    def graph(self, height: int, width: int) -> Graph:
        """The fused graph for inputs with these sides, which are multiples of 32.

        Only one thread at a time may call this.
        """
        if self._is_resizable:
            return resized(self.example, height, width)
        return _trace(self._model, height, width)


def _trace(model: IVYOLO, height: int, width: int) -> Graph:
    tracer = _Tracer(model)
    image = FeatureMap("image", 4, height, width)
    visible = tracer.stand_in(Value.of(image).narrow(0, 3))
    infrared = tracer.stand_in(Value.of(image).narrow(3, 1))
    with contextlib.ExitStack() as hooks, torch.no_grad(), ops.use_backend("reference"):
        for module in model.modules():
            hooks.enter_context(
                module.register_forward_pre_hook(tracer.enter, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(tracer.leave))
        with torch.autocast("cpu", enabled=False), tracer:
            maps = model.features(visible, infrared)
            logits = [head(x) for head, x in zip(model.heads, maps, strict=True)]
    class_logits = [tracer.value_of(classes) for classes, _ in logits]
    box_logits = [tracer.value_of(box) for _, box in logits]
    # The kernels trust these shapes.
    config = model.config
    for values, channels in (
        (class_logits, len(config.names)),
        (box_logits, 4 * config.bins + config.rotated),
    ):
        shapes = [isinstance(value, Value) and (value.channels, *value.size) for value in values]
        if shapes != [(channels, height // stride, width // stride) for stride in config.strides]:
            raise Unsupported("its heads do not give the logits that its settings describe")
    return fuse(Graph(image, tracer.nodes, class_logits, box_logits))


@dataclass
class _ModuleCall:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    first_node: int


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._module_names = {module: name for name, module in model.named_modules()}
        self._name_counts: Counter[str] = Counter()
        # By id. The tensors are kept, so that no id is used twice.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._calls: list[_ModuleCall] = []
        self._unknown_depth: int | None = None  # of the call that will become a Layer

    def stand_in(self, value: Value) -> Tensor:
        """A tensor of the value's shape, which the forward pass can hand on."""
        tensor = torch.empty(1, value.channels, *value.size, dtype=torch.float32, device="cpu")
        self._values[id(tensor)] = tensor, value
        return tensor

    def value_of(self, leaf: Any) -> Any:
        return self._values[id(leaf)][1] if id(leaf) in self._values else leaf

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = map_leaves(self.value_of, (args, kwargs))
        self._calls.append(_ModuleCall(args, kwargs, self._module_names[module], len(self.nodes)))

    def leave(self, module: nn.Module, _: Any, result: Any) -> None:
        is_unknown = self._unknown_depth == len(self._calls)
        call = self._calls.pop()
        if not is_unknown:
            return
        self._unknown_depth = None
        tensors = list(leaves(result))
        if not all(isinstance(x, Tensor) and x.dim() == 4 and len(x) == 1 for x in tensors):
            self._give_up_on_module()  # its caller may do better
            return
        outputs = [FeatureMap(self._unique(call.name), *x.shape[1:]) for x in tensors]
        self.nodes[call.first_node :] = [Layer(module, call.args, call.kwargs, outputs)]
        for tensor, output in zip(tensors, outputs, strict=True):
            self._values[id(tensor)] = tensor, Value.of(output)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        traced = [leaf for leaf in leaves((args, kwargs)) if id(leaf) in self._values]
        name = getattr(func, "__name__", "")
        if traced and name.strip("_") in _METADATA:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and self._unknown_depth is None:
                self._give_up_on_module()
            return result
        if traced and self._unknown_depth is None:
            try:
                return self._record(name, args, kwargs)
            except (Unsupported, TypeError):  # TypeError: arguments that the handler lacks
                self._give_up_on_module()
        for tensor in traced:
            tensor.zero_()  # a stand-in holds garbage
        return func(*args, **kwargs)

    def _record(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (handler := HANDLERS.get(name.strip("_"))) is None:
            raise Unsupported
        result = handler(*map_leaves(self.value_of, args), **map_leaves(self.value_of, kwargs))
        if isinstance(result, Filter):
            result.out.name = self._unique(self._calls[-1].name if self._calls else "network")
            self.nodes.append(result)
            result = Value.of(result.out)
        trailing_underscore = name.endswith("_") and not name.endswith("__")
        if trailing_underscore or name in ("__iadd__", "__imul__") or kwargs.get("inplace"):
            self._values[id(args[0])] = args[0], result
            return args[0]
        return map_leaves(self.stand_in, result)

    def _give_up_on_module(self) -> None:
        if not self._calls:
            raise Unsupported("it calls an unknown function outside any module that gives maps")
        self._unknown_depth = len(self._calls)

    def _unique(self, name: str) -> str:
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}:{self._name_counts[name]}"

"""One step of any policy as a torch.export program and as an ONNX model."""

import io
import logging
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import UserError

from ..policy_step import PolicyStep
from .slim import slim_copy

Step = Callable[..., Sequence[Tensor]]

_SCATTER_BYTES = 1024  # more than the nodes that rebuild a matrix take


def trace(step: PolicyStep) -> tuple[torch.export.ExportedProgram, int | None]:
    """The program, and the one batch size that it takes, if it does not take any."""
    example = step.examples(2)  # with a batch of one, the tracer would take the size for a constant
    shapes: Any = torch.export.ShapesCollection()
    rows, frozen, batch = torch.export.Dim("batch"), slim_copy(step), None
    for tensor in example:
        shapes[tensor] = {0: rows}
    try:
        try:
            program = torch.export.export(frozen, example, dynamic_shapes=shapes)
        except UserError:  # it fixes the batch's size, as TorchRL's recurrent modules do
            program, batch = torch.export.export(frozen, step.examples(1)), 1
            logging.getLogger("sparsefly").warning("This actor exports only for a batch of 1")
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export can't follow this actor: {reason}") from error
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):  # they name files on this machine
                node.meta.pop(key, None)
    return program, batch


def as_torch(program: Any, inputs: list[str], outputs: list[str]) -> tuple[bytes, Step]:
    """The file is a zip archive. Torch also reads it deflated, where zeros take little room."""
    torch.export.save(program, plain := io.BytesIO())
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue(), torch.export.load(io.BytesIO(packed.getvalue())).module()


def as_onnx(program: Any, inputs: list[str], outputs: list[str]) -> tuple[bytes, Step]:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model: Any = torch.onnx.export(program, verbose=False)
    graph = model.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.name = f"/{value.name}"  # as a user's entry may be called `view` or `linear`
    for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
        value.name = name
    _store_active_weights((proto := model.model_proto).graph)
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def step(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)}
        return [torch.as_tensor(array) for array in session.run(outputs, feed)]

    return content, step


def _store_active_weights(graph: Any) -> None:
    """Scatter each sparse matrix into zeros, which a runtime folds to a constant when it loads.

    These are ordinary operators, whereas few runtimes read ONNX's own sparse initialisers.
    """
    from onnx import helper, numpy_helper

    for tensor in list(graph.initializer):
        flat, name = numpy_helper.to_array(tensor).ravel(), tensor.name
        active = np.flatnonzero(flat).astype(np.int32)
        if flat.dtype != np.float32 or 2 * active.nbytes + _SCATTER_BYTES > flat.nbytes / 2:
            continue
        parts = {"size": np.array([flat.size], np.int64), "shape": np.array(tensor.dims, np.int64)}
        parts |= {"indices": active, "values": flat[active]}
        size, shape, indices, values = names = [f"/{name}/{part}" for part in parts]
        zeros, filled = f"/{name}/zeros", f"/{name}/filled"
        graph.initializer.remove(tensor)
        graph.initializer.extend(map(numpy_helper.from_array, parts.values(), names))
        graph.node.insert(0, helper.make_node("ConstantOfShape", [size], [zeros]))
        graph.node.insert(
            1, helper.make_node("ScatterElements", [zeros, indices, values], [filled])
        )
        graph.node.insert(2, helper.make_node("Reshape", [filled, shape], [name]))

"""`sparsefly export`: one step of a policy as a torch.export program and as an ONNX model."""

import io
import logging
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from ...agents.networks.modules import Actor
from ..runs.policy_file import load_policy

Step = Callable[..., Sequence[Tensor]]

_TOLERANCE = 1e-3  # float32 sums in another order differ by far less, and a wrong graph by more
_CHECKED_ENVS, _CHECKED_STEPS = 5, 8


class _PolicyStep(nn.Module):
    """Maps observations and recurrent state to the likeliest actions and the next state."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.network, self.head = actor.network, actor.head

    def forward(self, observation: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.network.state_shapes, state, strict=True))
        outputs, following = self.network(observation.unsqueeze(0), named)
        return self.head.act(outputs[0], deterministic=True), *(following[key] for key in named)


def main(options: Namespace) -> int:
    formats = [options.format] if options.format else list(_FORMATS)
    if "onnx" in formats and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ImportError("ONNX needs the export extra: install it, or add --format torch")
    actor = load_policy(options.run_dir)
    folder = options.output or options.run_dir / "export"
    folder.mkdir(parents=True, exist_ok=True)
    program, state = _trace(actor), actor.network.state_shapes
    shapes = {"observation": actor.network.observation_shape, **state}
    outputs = ["action", *(f"next_{key}" for key in state)]
    for name in formats:
        file_name, convert = _FORMATS[name]
        # The exporters remark on their own internals, and the result is checked anyway.
        with warnings.catch_warnings(action="ignore"):
            content, step = convert(program, list(shapes), outputs)
        if not (error := largest_error(actor, step)) < _TOLERANCE:
            raise ValueError(f"{file_name} was not written: it is off by up to {error:.2g}")
        (folder / file_name).write_bytes(content)
        print(f"Wrote {folder / file_name}, which matches the policy to {error:.1g}")
    sizes = {name: ", ".join(["batch", *map(str, shape)]) for name, shape in shapes.items()}
    print("Inputs: ", ", ".join(f"{name} [{size}]" for name, size in sizes.items()))
    print("Outputs:", ", ".join(outputs))
    return 0


@torch.no_grad()
@set_exploration_type(ExplorationType.DETERMINISTIC)
def largest_error(actor: Actor, step: Step) -> float:
    """How far `step` is from the policy, on observations spread like those it was trained on."""
    network, generator = actor.network, torch.Generator().manual_seed(0)
    state, errors = actor.initial_state(_CHECKED_ENVS), []
    for _ in range(_CHECKED_STEPS):
        observation = torch.randn(_CHECKED_ENVS, *network.observation_shape, generator=generator)
        if (moments := network.normalizer) is not None:
            observation = (observation / moments.gain() + moments.mean).float()
        found = step(observation, *state.values())
        truth = actor(TensorDict({"observation": observation, **state}, [_CHECKED_ENVS]))
        state = {key: truth["next", key] for key in state}
        pairs = zip(found, (truth["action"], *state.values()), strict=True)
        errors += [((a - b).abs() / (1 + b.abs())).max() for a, b in pairs]
    return float(torch.stack(errors).max())


def _trace(actor: Actor) -> torch.export.ExportedProgram:
    # With a batch of one, the tracer would take the size for a constant.
    example = (torch.zeros(2, *actor.network.observation_shape), *actor.initial_state(2).values())
    shapes: Any = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for tensor in example:
        shapes[tensor] = {0: batch}
    step = _PolicyStep(actor).eval().requires_grad_(False)
    return torch.export.export(step, example, dynamic_shapes=shapes)


def _as_torch(program: Any, inputs: list[str], outputs: list[str]) -> tuple[bytes, Step]:
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _as_onnx(program: Any, inputs: list[str], outputs: list[str]) -> tuple[bytes, Step]:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    model: Any = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    content = model.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def step(*tensors: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(inputs, tensors, strict=True)}
        return [torch.as_tensor(array) for array in session.run(outputs, feed)]

    return content, step


_FORMATS = {"torch": ("policy.pt2", _as_torch), "onnx": ("policy.onnx", _as_onnx)}

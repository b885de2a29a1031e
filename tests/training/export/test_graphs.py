import zipfile

import pytest
import torch
from spec_envs import SpecEnv
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from toys import MEMORIES, Toy, networks, own_networks

from sparsefly.agents import make_actor
from sparsefly.agents.masks.layers import masked_weights
from sparsefly.collectors.stock import prepared
from sparsefly.training import export_policy


def assert_replays(exported, step, actor, env):
    """The program is fed its own state, and must choose the actions of a real rollout."""
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rollout, state = prepared(env, actor).rollout(3, actor).flatten_keys("."), {}
    for now in rollout.unbind(1):
        inputs = [state.get(f"next_{name}", now[name]) for name in exported.inputs]
        inputs = [x.float() if x.dtype is torch.uint8 else x.contiguous() for x in inputs]
        state = dict(zip(exported.outputs, step(*inputs), strict=True))
        torch.testing.assert_close(state["action"], now["action"], atol=1e-4, rtol=1e-3)


def loaded(exported):
    (path,) = exported.files
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def step(*inputs):
        feed = {name: x.numpy() for name, x in zip(exported.inputs, inputs, strict=True)}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return step


FORMATS = ["torch", pytest.param("onnx", marks=pytest.mark.slow)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_users_own_actor(tmp_path, format, recurrent):
    actor, env = own_networks(recurrent)[0], Toy(1 if recurrent else 6)
    exported = export_policy(actor, tmp_path, env=env, format=format)
    assert exported.batch == (1 if recurrent else None)
    assert_replays(exported, loaded(exported), actor, env)
    with pytest.raises(ValueError, match="needs env="):
        export_policy(actor, tmp_path)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("memory", [*MEMORIES][1:])
def test_every_cell(tmp_path, format, memory):
    actor = networks(env := Toy(), memory=MEMORIES[memory], memory_layers=2, sparsity=0.5)[0]
    exported = export_policy(actor, tmp_path, format=format)
    assert_replays(exported, loaded(exported), actor, env)


@pytest.mark.parametrize("format", FORMATS)
def test_entries_masks_and_memory_in_float32_with_no_paths(tmp_path, format):
    view = Bounded(0, 255, (5, 5, 3), dtype=torch.uint8)
    env = SpecEnv({"view": view, "room": Categorical(3), "age": Unbounded(())}, options=[4])
    actor = networks(env, memory="lstm", sparsity=0.5)[0]
    actor.network.normalizer.update(actor.network.read(env.reset()))
    exported = export_policy(actor, tmp_path, format=format)
    assert list(exported.inputs)[:4] == ["view", "room", "age", "action_mask"]
    assert_replays(exported, loaded(exported), actor, env)
    (path,) = exported.files
    if format == "onnx":
        onnx = pytest.importorskip("onnx")
        graph, content = onnx.shape_inference.infer_shapes(onnx.load(path)).graph, path.read_bytes()
        kinds = {each.type.tensor_type.elem_type for each in graph.value_info}
        assert onnx.TensorProto.DOUBLE not in kinds | {x.data_type for x in graph.initializer}
    else:
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert torch.float64 not in {x.dtype for x in torch.export.load(path).state_dict.values()}
    assert b".py" not in content.replace(b"._pytree", b"")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("memory", [None, "lstm"])
def test_dead_units_and_inputs_go_and_the_interface_stays(tmp_path, format, memory):
    env = SpecEnv({"observation": Unbounded((2, 2))}, Unbounded((2,)))
    actor = networks(env, memory=memory)[0]
    actor.network.normalizer.update(env.reset()["observation"])
    first, *_, middle, last = (each.mask for each in masked_weights(actor))
    first[:, 1] = middle[:, 2] = middle[3] = last[:, 0] = False
    exported = export_policy(actor, tmp_path, format=format)
    assert exported.inputs["observation"] == (2, 2)
    assert_replays(exported, loaded(exported), actor, env)
    assert (first.shape[1], middle.shape) == (4, (5, 6))
    (path,) = exported.files
    if format == "torch":
        held = [x.shape for x in torch.export.load(path).state_dict.values() if x.ndim == 2]
        assert held == ([(24, 3), (24, 6), (3, 6), (2, 3)] if memory else [(5, 3), (3, 5), (2, 3)])


@pytest.mark.slow
@pytest.mark.parametrize("format", ["torch", "onnx"])
def test_ninety_percent_sparsity_makes_a_file_four_times_smaller(tmp_path, format):
    env, sizes = SpecEnv({"observation": Unbounded((17,))}, Unbounded((6,))), []
    for sparsity in 0.0, 0.9:
        actor = make_actor(env, hidden=(256, 256), sparsity=sparsity)
        (path,) = (exported := export_policy(actor, tmp_path, format=format)).files
        assert_replays(exported, loaded(exported), actor, env)
        sizes.append(path.stat().st_size)
    assert sizes[0] > 4 * sizes[1]
    if format == "onnx":  # and the runtime does no more work for it
        onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
        onnx.checker.check_model(path, full_check=True)
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded := tmp_path / "folded.onnx")
        runtime.InferenceSession(path, options)
        assert "ScatterElements" not in {node.op_type for node in onnx.load(folded).graph.node}

"""The C export, built strictly and run as a program, against the actor's own steps."""

import re
import shutil
import subprocess

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from spec_envs import ACTIONS, SpecEnv
from torch import nn
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from toys import Adapting, Toy, own_networks

from sparsefly.agents import apply_masks, lesion, make_actor, make_connectome_actor
from sparsefly.agents.connectome.layers import Roster
from sparsefly.agents.masks.layers import masked_weights
from sparsefly.agents.networks.cells import CELLS, UnitwiseCell
from sparsefly.agents.networks.heads import HEADS
from sparsefly.agents.networks.modules import Actor
from sparsefly.agents.networks.network import AppendLogStd, Network
from sparsefly.envs import make_env
from sparsefly.training import export_policy

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
CHECKED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
MAIN = """
#include <stdio.h>
#include "policy.h"

int main(void) {
    static float seen[POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE];
    static float state[POLICY_STATE_SIZE + 1];
    while (fread(seen, sizeof seen, 1, stdin)) {
        policy_step(seen, POLICY_STATE_SIZE ? state : NULL, action);
        fwrite(action, sizeof action, 1, stdout);
        fwrite(state, sizeof(float), POLICY_STATE_SIZE, stdout);
    }
    return 0;
}
"""


def run_c(folder, observations, flags=("-O1",), main="main.c"):
    """Each step's action and next state, side by side."""
    (folder / main).write_text(MAIN)
    build = ["gcc", "-std=c99", *STRICT, *flags, "-c", "policy.c"]
    linker = "gcc" if main == "main.c" else "g++"
    libraries = ["-lm"] if "math.h" in (folder / "policy.c").read_text() else []
    for command in build, [linker, *STRICT, *flags, main, "policy.o", *libraries]:
        subprocess.run(command, cwd=folder, check=True)
    given = observations.float().numpy().tobytes()
    output = subprocess.check_output(
        folder / "a.out", input=given, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    return torch.frombuffer(bytearray(output), dtype=torch.float32).view(len(observations), -1)


def side_by_side(data, keys):
    return torch.cat([data[key].reshape(len(data), -1).float() for key in keys], 1)


def assert_acts_alike(actor, env, folder, **build):
    """Over one sequence, with each side carrying its own state."""
    steps = torch.cat([env.reset() for _ in range(3)])
    keys = [entry.key for entry in actor.network.entries] + ["action_mask"] * actor.takes_mask
    state, actions, states = actor.initial_state(1), [], []
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        for now in steps.split(1):
            written = actor(now.select(*keys).update(state))
            state = {key: written["next", key] for key in state}
            actions.append(side_by_side(written, actor.head.action_keys))
            states.append(torch.cat([torch.empty(0), *map(torch.flatten, state.values())]))
    exported = export_policy(actor, folder, format="c")
    assert [path.name for path in exported.files] == ["policy.c", "policy.h"]
    actions, states = torch.cat(actions), torch.stack(states)
    found = run_c(folder, side_by_side(steps, keys), **build)
    acted, kept = found.split([actions.shape[1], states.shape[1]], 1)
    torch.testing.assert_close(acted, actions, atol=2e-4, rtol=2e-4)
    live = kept.any(0)
    torch.testing.assert_close(kept[:, live], states[:, live], atol=2e-4, rtol=2e-4)
    return live


@torch.no_grad()
def stirred(actor, env):
    """With biases, outputs and statistics that matter."""
    for parameter in actor.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.5 / parameter.shape[-1] ** 0.3)
    if actor.network.normalizer is not None:
        for _ in range(4):
            actor.network.normalizer.update(actor.network.read(env.reset()))
    return actor


def real_env(inputs=3, actions=2):
    return SpecEnv({"observation": Bounded(-3.0, 9.0, (inputs,))}, Unbounded((actions,)))


@pytest.mark.parametrize("memory", CELLS)
def test_every_cell_stacked(tmp_path, memory):
    actor = make_actor(env := real_env(), hidden=(11, 5), memory=memory, memory_layers=2)
    assert assert_acts_alike(stirred(actor, env), env, tmp_path).all()


@pytest.mark.slow
@given(
    st.integers(1, 40),
    st.lists(st.sampled_from([1, 3, 8, 19, 32, 70]), max_size=3),
    st.sampled_from([None, *CELLS]),
    st.sampled_from(["tanh", "relu"]),
    st.lists(st.sampled_from([0.0, 0.03, 0.1, 0.1, 0.3, 1.0]), min_size=7, max_size=7),
    st.sampled_from([["-O2"], ["-O3"], CHECKED]),
    st.integers(0, 2**16),
)
@settings(max_examples=25)
def test_any_shapes_and_masks(tmp_path, inputs, hidden, memory, activation, densities, flags, seed):
    torch.manual_seed(seed)
    env = real_env(inputs, 1 + seed % 9)
    options = {"memory": memory, "memory_layers": 1 + seed % 2} if hidden and memory else {}
    actor = make_actor(env, hidden=hidden, activation=activation, normalize=seed % 3 > 0, **options)
    for weight, density in zip(masked_weights(stirred(actor, env)), densities, strict=False):
        weight.write(torch.rand(weight.mask.shape) < density)
    assert_acts_alike(actor, env, tmp_path, flags=flags)


@pytest.mark.parametrize("name", ACTIONS)
def test_every_head(tmp_path, name):
    options = {"choice": [4], "one_hots": [3, 2], "mixture": [3, 2]}.get(name, ())
    env = SpecEnv(actions=ACTIONS[name](), options=options)
    extras = {"matrix": {"squash": True}, "box": {"state_dependent_std": True}}.get(name, {})
    assert_acts_alike(stirred(make_actor(env, hidden=(), **extras), env), env, tmp_path)


@pytest.mark.parametrize("head", HEADS)
def test_a_head_that_knows_no_env(tmp_path, head):
    last = [AppendLogStd(4)] if head == "gaussian" else []
    actor = Actor(Network((3,), [nn.Linear(3, 4, bias=False), *last]), HEADS[head])
    assert_acts_alike(actor, real_env(), tmp_path)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_dict_with_an_image_and_a_mask_from_cpp(tmp_path, normalize):
    seen = {
        "view": Bounded(0, 255, (9, 8, 3), dtype=torch.uint8),
        "room": Categorical(3),
        "body": Composite(age=Unbounded(()), joints=MultiCategorical([2, 4]), hurt=Binary(2)),
    }
    env = SpecEnv(seen, options=[4])
    options = {"convolutions": [[6, 3, 2], [4, 2, 1]], "memory": "gru", "normalize": normalize}
    actor = stirred(make_actor(env, hidden=(9,), sparsity=0.7, **options), env)
    assert_acts_alike(actor, env, tmp_path, main="main.cpp")
    header = (tmp_path / "policy.h").read_text()
    assert re.search(r'observation\[216\] +"room" \[\]: whole numbers, 0 to 2\n', header)
    assert re.search(r'observation\[222..225\] +"action_mask"', header)
    subprocess.run(["g++", *STRICT, "-fsyntax-only", "-xc++", tmp_path / "policy.c"], check=True)


def test_circular_convolutions(tmp_path):
    env = SpecEnv({"observation": Unbounded((2, 11))}, ACTIONS["box"]())
    actor = stirred(make_actor(env, hidden=(5,), channels=(4, 3), sparsity=0.5), env)
    actor.network.layers[0].weight_mask[1] = False  # a constant channel
    assert_acts_alike(actor, env, tmp_path)


class Offsets(gym.Env):
    observation_space = gym.spaces.Dict(
        floor=gym.spaces.Discrete(4, start=-2), x=gym.spaces.Box(1e4, 1e4 + 0.1)
    )
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}


def test_the_envs_own_numbering_and_a_large_offset(tmp_path):
    env = make_env(Offsets, num_envs=8, seed=0)
    assert_acts_alike(stirred(make_actor(env, hidden=(8,)), env), env, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"form": "recurrent", "weights": "gains", "leak": 0.6, "activation": "relu"},
        pytest.param({"weights": "dale"}, marks=pytest.mark.slow),
        pytest.param({"form": "recurrent", "steps": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_lesioned_connectome(tmp_path, options):
    actor = stirred(make_connectome_actor(env := real_env(), **options), env)
    roster = next(layer for layer in actor.modules() if isinstance(layer, Roster))
    assert_acts_alike(lesion(actor, roster.ids[::7].tolist()), env, tmp_path)


class Oscillator(UnitwiseCell):
    gates, state_names, unit_parameters = 2, ("x", "y"), ("rate",)

    @staticmethod
    def constants(rate):
        return (nn.functional.softplus(rate),)

    @staticmethod
    def update(push, _, rate, x, y):
        return (x - rate * y).sin() / 2 - -push.relu(), (-x * x).exp() + 1e-3 * y.cos()

    def set_span(self, span, **parameters):
        pass


def test_a_users_unitwise_cell(tmp_path):
    actor = make_actor(env := real_env(), hidden=(5,), memory=Oscillator, memory_layers=2)
    assert_acts_alike(stirred(actor, env), env, tmp_path)


def test_only_what_reaches_an_action_is_stored(tmp_path):
    actor = make_actor(env := real_env(3, 1), hidden=(3, 3), memory="rnn", normalize=False)
    memory, middle, _, last, _ = stirred(actor, env).network.layers
    # Memory 0 reads input 0 and memory 2. Memory 1, hidden 1 and input 1 lead nowhere, and hidden 2
    # is constant.
    apply_masks(
        memory, {"weight_ih_l0": torch.eye(3), "weight_hh_l0": [[0, 0, 1], [1, 1, 1], [0] * 3]}
    )
    apply_masks(middle, {"weight": [[1, 0, 0], [1, 1, 1], [0, 0, 0]]})
    apply_masks(last, {"weight": [[1, 0, 1]]})
    assert assert_acts_alike(actor, env, tmp_path).tolist() == [True, False, True]
    tables = re.findall(
        r"float weight_\w+\[\d+\][^{]*{([^}]*)}", (tmp_path / "policy.c").read_text()
    )
    stored = {np.float32(word.strip(" \nf")) for word in ",".join(tables).split(",")} - {0}
    weights = memory.weight_ih_l0.diag()[::2], memory.weight_hh_l0[0, 2:], middle.weight[0, :1]
    assert stored == set(torch.cat([*weights, last.weight[0, :1]]).detach().numpy())
    assert run_c(tmp_path, torch.tensor([[1, torch.nan, 1]])).isfinite().all()


@pytest.mark.slow
def test_ninety_percent_sparsity_makes_it_four_times_smaller(tmp_path):
    env, sizes = real_env(17, 6), []
    for sparsity in 0.0, 0.9:
        actor = make_actor(env, hidden=(256, 256), sparsity=sparsity)
        assert_acts_alike(stirred(actor, env), env, tmp_path, flags=["-O2"])
        sizes.append([(tmp_path / name).stat().st_size for name in ("policy.c", "policy.o")])
    assert np.divide(*sizes).min() > 4


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [256, 257, 2**16 + 1])
def test_columns_at_the_edge_of_an_index_type(tmp_path, inputs):
    mask = torch.arange(inputs) % 16 == torch.arange(16)[:, None]
    actor = make_actor(env := real_env(inputs, 16), hidden=(), masks=[mask], normalize=False)
    assert_acts_alike(stirred(actor, env), env, tmp_path, flags=CHECKED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "memory", "flags"),
    [((256, 250), None, ["-O3"]), ((61, 70), "lstm", ["-O1", *CHECKED])],
)
def test_this_cpus_own_instructions(tmp_path, hidden, memory, flags):
    """With AVX-512, the rows' inputs are shuffled in registers."""
    options = {"hidden": hidden, "memory": memory, "sparsity": 0.75, "allocation": "uniform"}
    actor = stirred(make_actor(env := real_env(9, 12), **options), env)
    assert_acts_alike(actor, env, tmp_path, flags=[*flags, "-march=native"])
    assert "    shuffled(" in (tmp_path / "policy.c").read_text()


def test_tanh_is_as_close_as_the_source_says(tmp_path):
    actor = Actor(
        Network((1,), [nn.Linear(1, 1), nn.Tanh(), AppendLogStd(1)], False), HEADS["gaussian"]
    )
    actor.network.layers[0].load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    export_policy(actor, tmp_path, format="c")
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.tensor([3e38, -torch.inf, torch.nan])])
    found = run_c(tmp_path, x[:, None])[:, 0].double()
    torch.testing.assert_close(found, x.double().tanh(), atol=1e-6, rtol=0, equal_nan=True)
    assert found[:-1].abs().max() <= 1


def test_names_stay_inside_their_comment(tmp_path):
    names = ["*/ int broken /*", "a\\\n#error b", "why??/\n", "größe {layout}\0"]
    env = SpecEnv({name: Unbounded((1,)) for name in names}, Composite({"*/": Unbounded((1,))}))
    assert_acts_alike(make_actor(env, hidden=()), env, tmp_path)
    assert '"%2A%2F int broken %2F%2A"' in (tmp_path / "policy.h").read_text()


class Cubed(Oscillator):
    @staticmethod
    def update(push, _, rate, x, y):
        return push.pow(3), x


def hooked(env):
    actor = make_actor(env)
    actor.network.layers[2].register_forward_hook(lambda *call: 2 * call[-1])
    return actor


def diverged(env):
    actor = make_actor(env)
    actor.network.layers[0].bias.data[0] = torch.nan
    return actor


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda env: own_networks(False)[0], "built-in actor, not a ProbabilisticActor"),
        (lambda env: make_actor(env, memory=Adapting), "layers.0 is a Adapting, which has a step"),
        (lambda env: make_actor(env, memory=Cubed), "Cubed, which has an update .*pow"),
        (lambda env: make_actor(env, body=nn.Sequential(nn.GELU())), "layers.0.0 is a GELU"),
        (lambda env: make_actor(env, body=nn.Tanh()), "layers.0 does not follow a linear"),
        (
            lambda env: make_actor(
                SpecEnv(actions=Bounded(2**25, 2**25 + 3, (1,), dtype=torch.int64))
            ),
            "no float holds",
        ),
        (hooked, "layers.2 has a hook"),
        (diverged, "not finite"),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, build, reason):
    with pytest.raises(ValueError, match=reason):
        export_policy(build(Toy()), tmp_path / "out", format="c")
    assert not (tmp_path / "out").exists()


def test_wrong_c_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsefly.training.export.c.lowering._ACTIVATIONS", {nn.Tanh: "relu"})
    with pytest.raises(ValueError, match=r"policy\.c was not written"):
        export_policy(stirred(make_actor(env := real_env()), env), tmp_path / "out", format="c")
    assert not (tmp_path / "out").exists()

"""The plain step defines an env, and a kernel serves only while it is proved to do the same."""

import copy
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import sparsefly.envs
from sparsefly.envs import FlyEnv, Start, Step, Task, backend, episodes, make_env
from sparsefly.envs.gym import cartpole
from sparsefly.envs.original import CHECKSUMS, checksum, plain_checksum
from sparsefly.envs.task import compiled
from sparsefly.envs.tasks import Fixation, Homing, Hover, Plume, PlumeMemory
from sparsefly.envs.tasks.fixation import task as fixation_task
from sparsefly.envs.tasks.homing import model as homing_model
from sparsefly.envs.tasks.hover import model as hover_model
from sparsefly.envs.tasks.plume import kernel as plume_kernel
from sparsefly.envs.tasks.plume import model as plume_model


@dataclass
class Listener:
    is_eager: bool = False
    heard: list = field(default_factory=list)

    def report(self, stage, reason):
        assert stage == "task"
        self.heard.append(reason)


@contextmanager
def listening(is_eager=False):
    token = backend.active.set(listener := Listener(is_eager))
    try:
        yield listener.heard
    finally:
        backend.active.reset(token)


def run(env, steps=1):
    """What the env returns under fixed random actions, as `[steps, envs, ...]`."""
    random, rows, spec = torch.Generator().manual_seed(1), [], env.action_spec
    for _ in range(steps):
        draw = 2 * torch.rand(spec.shape, generator=random, device="cpu") - 1
        action = (draw if spec.dtype.is_floating_point else (draw > 0).long()).to(env.device)
        rows.append(entries := env.raw_step(action))
        env.raw_reset(entries["terminated"] | entries["truncated"])
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


def reason(subject):
    with listening() as heard:
        run(FlyEnv(subject, num_envs=2, seed=0) if isinstance(subject, Task) else subject)
    (only,) = heard
    return only


def assert_next_steps_are_plain(env, because, steps=3):
    twin = copy.deepcopy(env)
    with listening() as heard:
        found = run(env, steps)
    with listening(is_eager=True):
        torch.testing.assert_close(found, run(twin, steps), rtol=0, atol=0)
    assert heard == [because] * steps
    return found


TASKS = Path(sparsefly.envs.__file__).parent / "tasks"


@pytest.mark.parametrize("name", CHECKSUMS)
def test_each_kernel_was_written_for_todays_source(name):
    assert (found := plain_checksum(TASKS / name)) == CHECKSUMS[name], (
        f"Make the kernel of {name} do what step now does, then enter 0x{found:08X} in CHECKSUMS"
    )


def test_the_checksum_sees_code_and_strings_but_not_comments_or_line_endings(tmp_path):
    def crc(text, encoding="utf-8"):
        (tmp_path / "a.py").write_bytes(text.encode(encoding))
        return checksum(tmp_path / "a.py")

    code = 'def f():\n    """It\'s # one."""\n    return "#a", 1\n'
    noted = '# "π\r\ndef f():  # it\'s\r\n\r\n    """It\'s # one."""\r\n    return "#a", 1  # "'
    assert crc(code) == crc(noted, "utf-8-sig")
    edits = code.replace("#a", "#b"), code.replace("1", "2"), code.replace("    r", "r")
    assert len({crc(text) for text in (code, *edits)}) == 4


def test_an_edit_to_a_rare_branch_of_the_source_takes_effect(tmp_path, monkeypatch):
    shutil.copytree(TASKS, tmp_path / "edited", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sparsefly.envs, "__path__", [*sparsefly.envs.__path__, str(tmp_path)])
    path = tmp_path / "edited/homing/task.py"
    rare = "reward + (state[:, m.STEPS] == 7777), home,"
    path.write_text(path.read_text("utf-8").replace("reward, home,", rare), "utf-8")
    env = FlyEnv(import_module("sparsefly.envs.edited").Homing(outbound_steps=9000), seed=0)
    env.state[:, homing_model.STEPS] = 7776
    because = "the source of Homing has been edited"
    assert assert_next_steps_are_plain(env, because)["reward"].flatten().tolist() == [0, 1, 0]


def varied(kind, seed):
    """Settings from all over their ranges, and at their ends."""
    pick = random.Random(seed).choice
    choices = {
        "wind": ["constant", "switch_once", "switch_many", "sparse", "sparser", "mixed"],
        "odour_scale": ["log", "linear"],
        "start": ["along", "quantile", "grid"],
        "max_speed": [0.01, 0.5, 2, 3.3, 10],
        "max_turn_rate": [0.01, 3, 10, 78],
        "min_puff_fraction": [0, 0.5, 1],
        "quantile_spread": [0, 0.5, 3],
        "outbound_steps": [1, 7, 50, 200, 1500],
        "min_outbound_fraction": [0, 0.2, 1],
        "inbound_steps": [1, 20, 150, 1500],
        "max_turn": [0.001, 0.5, 3.14],
        "home_radius": [0, 0.5, 3, 100],
        "sensor_noise": [0, 0.1, 5],
        "delay": [0, 1, 3, 20],
        "pulses": [0, 1, 2, 9],
        "pulse_strength": [0, 7000, 30000],
        "pulse_seconds": [0, 0.007, 0.1],
        "start_spin": [0, 10, 100],
        "max_control_degrees": [0.01, 15, 90],
        "episode_steps": [1, 5, 15, 109, 150, 5000],
        "max_yaw_degrees": [0.01, 500, 5000],
        "min_bar_degrees": [0, 15],
        "max_bar_degrees": [15, 30, 180],
        "drift_degrees": [0, 90, 2000],
        "drift_seconds": [0.001, 0.5, 100],
    }
    return kind(**{name: pick(choices[name]) for name in vars(kind()) if name in choices})


@pytest.mark.parametrize("kind", [Plume, PlumeMemory, Homing, Hover, Fixation])
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_true_kernels_raise_no_false_alarm(kind, seeds):
    tasks = [kind(), kind().for_evaluation(), *(varied(kind, seed) for seed in seeds)]
    assert [(task, why) for task in tasks if (why := reason(task))] == []


def test_a_subclass_that_changes_only_settings_starts_or_drawing_keeps_the_kernel():
    @dataclass(frozen=True, kw_only=True)
    class Slow(Plume):
        max_speed: float = 1.0
        colour: str = "red"

        def starts(self, uniform, count):
            return super().starts(uniform, count)

        def draw(self, axes, flights):
            axes.set_facecolor(self.colour)

    assert reason(Slow()) is None


class Bonus:
    def step(self, state, action, noise):
        step = super().step(state, action, noise)
        return step._replace(reward=step.reward + 1000 * step.success)


class Windy(Bonus, Plume):
    pass


class Blind(PlumeMemory):
    def _observe(self, state):
        return 0 * super()._observe(state)


class Narrow(Plume):
    observation_shape = (5,)


class Free(Homing):
    def forced(self, state):
        return super().forced(state) & (state[:, 0] < 1e9)


@pytest.mark.parametrize(
    ("kind", "because"),
    [
        (Windy, "Windy overrides step"),
        (Blind, "Blind overrides _observe"),
        (Narrow, "Narrow overrides observation_shape"),
        (Free, "Free overrides forced"),
    ],
)
def test_an_override_of_anything_that_step_uses_takes_effect(kind, because):
    assert_next_steps_are_plain(FlyEnv(kind(), num_envs=4, seed=0), because)


def test_a_reward_for_a_rare_event_is_paid():
    env = FlyEnv(Windy(), seed=0)
    env.state[:, [plume_model.X, plume_model.Y]] = 0.0
    assert run(env)["reward"].item() > 1100


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("kind", "holder", "name", "value"),
    [
        (Plume, plume_model, "HOME_REWARD", 5.0),
        (PlumeMemory, plume_model, "update_traces", lambda state: None),
        (PlumeMemory, Plume, "_observe", lambda self, state: state[:, :3]),
        (Hover, Hover, "_max_control", 0.1),
        (Fixation, fixation_task, "wrap_angle", lambda angle: angle),
        (Plume, plume_kernel, "step", None),
        (Hover, hover_model, "ACCELERATION", hover_model.ACCELERATION.copy()),
    ],
)
def test_a_patch_takes_effect_until_it_is_undone(kind, holder, name, value, steps_before):
    env = FlyEnv(kind(), num_envs=4, seed=0)
    assert [reason(env) for _ in range(steps_before)] == [None] * steps_before
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(holder, name, value)
        owner = kind if isinstance(holder, type) else holder
        assert_next_steps_are_plain(env, f"{owner.__name__}.{name} has been replaced")
    assert reason(env) is None


def test_a_method_added_to_a_subclass_or_an_instance_in_mid_run_takes_effect():
    class Mine(Homing):
        pass

    def paid(*args):
        return Homing().step(*args[-3:])._replace(reward=torch.ones(1))

    first, second = FlyEnv(Mine(), seed=0), FlyEnv(Homing(), seed=0)
    assert reason(first) is reason(second) is None
    Mine.step = paid
    object.__setattr__(second.task, "step", paid)
    reasons = "Mine overrides step", "step has been replaced on the instance"
    for env, because in zip((first, second), reasons, strict=True):
        assert assert_next_steps_are_plain(env, because)["reward"].eq(1).all()


@pytest.mark.parametrize(
    ("spoil", "because"),
    [
        (lambda seen, reward, flags: reward.__iadd__(0.3), "reward, by 0.3"),
        (lambda seen, reward, flags: reward.__isub__(2 * flags[0]), "reward, by 2"),
        (lambda seen, reward, flags: seen[:, 8].fill(np.nan), "observation, by nan"),
        (lambda seen, reward, flags: flags[0].fill(False), "terminated, by 1"),
    ],
)
def test_a_kernel_made_wrong_on_purpose_is_caught(spoil, because, monkeypatch, caplog):
    true_kernel = plume_kernel.step._dispatcher

    def wrong(*args):
        true_kernel(*args)
        spoil(*args[3:6])

    monkeypatch.setattr(plume_kernel.step, "_dispatcher", wrong)  # as from a stale cache
    monkeypatch.setattr(episodes, "_trials", {})
    env = make_env("plume", num_envs=4, seed=0)
    assert_next_steps_are_plain(env, f"its kernel differs from step in {because}", steps=70)
    assert not caplog.records


STRIDE = 2


@compiled
def _twice(value):
    return 2 * value


@compiled
def _walk(state, action, noise, observation, reward, flags, limit):
    for i in range(len(state)):
        state[i, 0] += _twice(action[i, 0])
        state[i, 1] += 1
        observation[i, 0], reward[i] = state[i, 0], -abs(state[i, 0])
        flags[0, i], flags[1, i], flags[2, i] = False, state[i, 1] >= limit, False


@dataclass(frozen=True, kw_only=True)
class Walk(Task):
    limits: list = field(default_factory=lambda: [40, 40])  # of step, and of the kernel
    action_size, observation_shape, step_seconds = 1, (1,), 0.1
    reference_controller = draw = None

    def starts(self, uniform, count):
        return Start(torch.cat([x := uniform(count, 1), 0 * x], 1), x)

    def step(self, state, action, noise):
        x, steps = state[:, 0] + STRIDE * action[:, 0], state[:, 1] + 1
        never, over = torch.zeros_like(x, dtype=torch.bool), steps >= self.limits[0]
        return Step(torch.stack([x, steps], 1), x[:, None], -x.abs(), never, over, never)


class FastWalk(Walk):
    def step_compiled(self, state, action, noise):
        return self.run_kernel(_walk, state, action, noise, self.limits[1])


def test_a_users_kernel_serves_only_where_it_is_right():
    assert reason(FastWalk()) is None
    assert reason(FastWalk(limits=[40, 41])) == "its kernel differs from step in truncated, by 1"
    assert reason(FastWalk(limits=[40])) == "the trial of its kernel raised IndexError"


def test_a_kernel_may_come_from_a_mixin():
    class Kernel:
        step_compiled = FastWalk.step_compiled

    class Mixed(Kernel, Walk):
        pass

    class Paid(Bonus, Mixed):
        pass

    assert (reason(Mixed()), reason(Paid())) == (None, "Paid overrides step")


def test_a_patch_to_a_constant_in_a_users_file_takes_effect(monkeypatch):
    env = FlyEnv(FastWalk(), seed=0)
    assert reason(env) is None
    monkeypatch.setitem(globals(), "STRIDE", 0)
    seen = assert_next_steps_are_plain(env, f"{__name__}.STRIDE has been replaced")["observation"]
    assert seen.unique().numel() == 1


def test_with_nobody_listening_a_failed_trial_warns_once(caplog):
    class Late(FastWalk):
        pass

    for _ in range(2):
        assert run(FlyEnv(Late(limits=[3, 4])), 4)["truncated"].flatten().tolist() == [0, 0, 1, 0]
    run(FlyEnv(Windy()))
    message = "Late takes plain steps, because its kernel differs from step in truncated, by 1"
    assert caplog.record_tuples == [("sparsefly", 30, message)]


def test_a_bad_action_is_named_and_costs_no_kernel():
    env = make_env("CartPole-v1", seed=0)
    env.raw_reset()
    with pytest.raises(ValueError, match=r"CartPole-v1's action must be in Discrete\(2\), not 2"):
        env.raw_step(torch.tensor([2]))
    assert reason(env) is None


def test_a_trial_runs_once_for_each_task_and_leaves_no_trace():
    sizes = []

    class Counted(Homing):
        def step_compiled(self, state, action, noise):
            sizes.append(len(state))
            torch.rand(len(state) // 8)
            return super().step_compiled(state, action, noise)

    before = torch.get_rng_state()
    tried = run(FlyEnv(Counted(), seed=0), 70)
    assert max(sizes) > 1
    sizes.clear()
    torch.testing.assert_close(run(FlyEnv(Counted(), seed=0), 70), tried, rtol=0, atol=0)
    assert sizes == [1] * 70
    assert torch.equal(torch.get_rng_state(), before)


def test_tasks_whose_settings_are_in_slots_get_a_trial_each():
    @dataclass(frozen=True, kw_only=True, slots=True)
    class Slotted(FastWalk):
        limits: list

    assert reason(Slotted(limits=[9, 9])) is None
    assert reason(Slotted(limits=[9, 8])) == "its kernel differs from step in truncated, by 1"


def test_starts_use_the_kernel_only_while_it_serves(monkeypatch):
    env = make_env("plume", num_envs=2, seed=0)
    run(env)  # compiles the step, which calls the true `sense`
    sizes, sense = [], plume_kernel.sense._dispatcher

    def spy(state, bank):
        sizes.append(len(state))
        sense(state, bank)

    monkeypatch.setattr(plume_kernel.sense, "_dispatcher", spy)
    env.reseed(0)
    with listening(is_eager=True):
        run(env, 64)
    run(FlyEnv(Windy(), seed=0), 64)
    assert sizes == []
    run(env, 64)
    assert sizes == [64]


def test_envs_without_a_fast_path_report_nothing():
    for env in FlyEnv(Walk()), make_env("hover", device="meta"), make_env("Pendulum-v1"):
        env.raw_reset()
        with listening() as heard:
            run(env)
        assert heard == []


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5"])
def test_a_rewritten_gymnasium_env_gives_way_in_mid_episode_with_no_change(name):
    if name != "CartPole-v1":
        pytest.importorskip("mujoco")
    fast, mixed = (make_env(name, num_envs=3, seed=0, max_episode_steps=24) for _ in range(2))
    fast.raw_reset(), mixed.raw_reset()
    for is_eager in (False, True, True, False):
        with listening(is_eager) as heard:
            found = run(mixed, 17)
        assert set(heard) == {"the backend is eager" if is_eager else None}
        torch.testing.assert_close(found, run(fast, 17))


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_a_patch_to_gymnasiums_own_step_takes_effect(name, monkeypatch):
    kind = CartPoleVectorEnv
    if name == "Hopper-v5":
        pytest.importorskip("mujoco")
        kind = import_module("gymnasium.envs.mujoco.hopper_v5").HopperEnv
    env, true_step = make_env(name, num_envs=2, seed=0), kind.step
    env.raw_reset()
    assert reason(env) is None

    def costly_fall(self, action):
        seen, reward, fallen, *rest = true_step(self, action)
        return seen, reward - 50 * np.float32(fallen), fallen, *rest

    monkeypatch.setattr(kind, "step", costly_fall)
    assert reason(env) == f"{kind.__name__}.step has been replaced"
    later = make_env(name, num_envs=2, seed=0)
    later.raw_reset()
    assert reason(later) == "its kernel differs from step in reward, by 50"
    for found in run(env, 60), run(later, 60):
        assert torch.equal(found["reward"] < -40, found["terminated"])
        assert found["terminated"].any()


@pytest.mark.parametrize(
    ("name", "first_wrong"), [("_step", "truncated, by 1"), ("_roll", "first observation")]
)
def test_a_wrong_cartpole_kernel_is_caught(name, first_wrong, monkeypatch):
    def one_step_late(*args):
        *constants, limit = args[-1]
        true_kernel(*args[:-1], (*constants, limit + 1))

    true_kernel = getattr(cartpole, name)
    monkeypatch.setattr(cartpole, name, one_step_late)
    env = make_env("CartPole-v1", seed=0)
    env.raw_reset()
    assert reason(env).startswith(f"its kernel differs from step in {first_wrong}")
    assert_next_steps_are_plain(env, reason(env))


def test_eager_never_imports_numba():
    program = """
import sys, types
from sparsefly.envs import FlyEnv, backend, make_env, record_flights
envs = [make_env(name, num_envs=2) for name in ("plume", "homing", "hover", "fixation")]
envs.append(make_env("CartPole-v1", num_envs=2))
heard = set()
backend.active.set(types.SimpleNamespace(is_eager=True, report=lambda *news: heard.add(news)))
for env in envs:
    env.rollout(70, break_when_any_done=False)
    if isinstance(env, FlyEnv):
        record_flights(env.for_evaluation(2))
print(heard, "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.splitlines()[-1] == "{('task', 'the backend is eager')} False"

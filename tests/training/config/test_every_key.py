"""Each key of the schema changes the run, or is named in an error or a notice where it can't."""

import json
import re
import shlex
from fnmatch import filter as matching
from functools import cache
from itertools import zip_longest
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from run_cases import skip_pictures

from sparsefly.training import build_trainer, main, read_metrics, resolve
from sparsefly.training.config.files import flatten, nest
from sparsefly.training.config.settings import all_variants, settings_for
from sparsefly.training.config.values import Typed, convert
from sparsefly.training.runs.folder import read_record

SMALL = "agent=ppo env=hover env.num_envs=4 frames_per_batch=16 total_frames=64 backend=eager"
WIRED = "agent=connectome_ppo connectome.file=edges.csv connectome.layers=[a*,b*,c*]"
WIRED += " connectome.synapses=all"
LOOPED = "agent=connectome_ppo connectome.file=edges.csv connectome.form=recurrent"
LOOPED += " connectome.synapses=all"
SPARSE = "sparsity=0.5 total_frames=96 pruning.method"

# Another value for each key, by its whole name or its last part.
VALUES = dict(
    each.split("=", 1)
    for each in shlex.split("""
    total_frames=48 seed=1 frames_per_batch=32 sparsity=0.3 num_envs=2
    agent.algorithm=trpo epochs=3 minibatch_size=2 learning_rate=0.01 decay=false weight_decay=0.5
    gamma=0.5 gae_lambda=0.5 clip=0.0001 entropy_weight=0.5 value_weight=5 max_grad_norm=0.001
    max_kl=1e-8 normalize_returns=false recompute_advantages=true agent.delay=1 lag=1 damping=1
    cg_steps=1 line_search=false backtracks=0 backtrack_ratio=0.3 fisher_fraction=0.5
    critic_epochs=1 encoder_rate=0.01 policy_rate=0.01 critic_rate=0.01
    hidden=[5,4] memory=lstm memory_layers=2 memory_span=50 channels=[2] activation=relu
    input_span=[9,9,9,9,9,9,9,9,9,9,9,9,9,9]
    allocation=uniform masks=[null,mask.csv,null] log_std=-1 state_dependent_std=true
    normalize=false squash=true scale_actions=false in_keys=[smell] convolutions=[[2,3,1]]
    pruning.method=set critic=true start=0.05 end=0.6 interval=0.45 scope=global pruning.by=fisher
    refit=true rate_exponent=0.5 fraction=0.9 shrink.hidden=[4,3] shrink.end=0.9 shrink.by=magnitude
    shrink.layers=[layers.2,layers.0] threshold=0.5 redo.layers=[layers.2]
    file=other.csv annotations=inhibitory.csv types=[a0,a1,b*,c*] regions=left min_count=2
    form=recurrent layers=[a*,b0,c*] inputs=a0 outputs=c0 weights=dale inhibitory=b0
    control=random control_seed=5 steps=2 synapses=chemical leak=0.5
    env.name=homing id=Acrobot-v1 wind=switch_many odour_scale=linear max_speed=1 max_turn_rate=1
    min_puff_fraction=0.1 env.start=grid min_quantile=0.7 quantile_spread=0.1 plume_seed=1
    outbound_steps=3 min_outbound_fraction=0.9 inbound_steps=2 max_turn=0.1 home_radius=50
    sensor_noise=0.5 env.delay=3 pulses=7 pulse_strength=10 pulse_seconds=0.02 start_spin=1
    max_control_degrees=5 episode_steps=3 max_yaw_degrees=50 min_bar_degrees=2 max_bar_degrees=90
    sensory_delay_seconds=0.05 motor_delay_seconds=0.05 protocol=singh2023 curriculum_frames=8
    drift_degrees=10 drift_seconds=0.01 workers=4
    """)
)

# Settings, the keys that are tried with them, and those that are refused or get a notice.
CONTEXTS = [
    ("", "total_frames seed frames_per_batch sparsity env.name agent.*", ""),
    ("agent.epochs=1", "agent.recompute*", "agent.recompute*"),
    ("agent=trpo agent.max_kl=0.5", "agent.[!a]*", "agent.delay"),
    ("agent=trpo agent.line_search=false", "agent.back*", "agent.back*"),
    ("agent=online_ac total_frames=32", "agent.[!a]*", ""),
    (
        "sparsity=0.5",
        "actor.* critic.*",
        "*.memory_* critic.allocation *.channels *.in_keys *.convolutions *.scale_actions",
    ),
    ("env=gym env.id=Senses-v0", "*.in_keys *.convolutions", ""),
    ("actor.memory=lstm critic.memory=lstm", "*.memory_*", ""),
    ("actor.memory=lstm actor.hidden=[6]", "actor.activation", "actor.activation"),
    ("env=fixation", "*.channels env.[!n]*", ""),
    ("env=fixation env.drift_degrees=0", "env.drift_seconds", "env.drift_seconds"),
    (f"{SPARSE}=none", "pruning.* *.allocation", "critic.allocation"),
    (f"{SPARSE}=none pruning.critic=true", "critic.allocation", ""),
    (f"{SPARSE}=none critic.sparsity=0.5", "critic.allocation pruning.critic", "pruning.critic"),
    (f"{SPARSE}=gradual sparsity=0 critic.sparsity=0.5", "critic.sparsity pruning.end", ""),
    (f"{SPARSE}=gradual", "sparsity pruning.* *.allocation", "*.allocation"),
    (f"{SPARSE}=gradual pruning.start=0.8", "pruning.interval", "pruning.interval"),
    (f"{SPARSE}=set", "sparsity pruning.[!m]* actor.allocation", ""),
    (f"{SPARSE}=rigl", "sparsity pruning.* actor.allocation", ""),
    ("", "shrink.* collector.workers", "shrink.[!h]* collector.workers"),
    ("shrink.hidden=[3,2]", "shrink.*", ""),
    ("", "redo.[!t]*", "redo.*"),
    ("redo.threshold=0.95 actor.activation=relu critic.activation=relu", "redo.*", ""),
    ("collector=sync", "collector.workers", "collector.workers"),
    (
        f"{WIRED} connectome.annotations=types.csv",
        "connectome.[!ai]* connectome.*puts actor.*",
        "*.steps *.leak *.control_seed *.inputs *.outputs",
    ),
    (f"{WIRED} connectome.annotations=types.csv connectome.weights=gains", "*.ann* *.inh*", ""),
    (f"{WIRED} connectome.control=random", "connectome.control_seed", ""),
    (f"{LOOPED} connectome.layers=[a*,c*]", "*.steps *.leak *.inputs *.outputs", ""),
    (f"{LOOPED} connectome.inputs=a* connectome.outputs=c*", "*.layers", "*.layers"),
    ("env.pulses=50 env.episode_steps=20", "env.[!n]* env.num_envs", ""),
    ("env.pulses=0", "env.pulse_*", "env.pulse_*"),
    ("env=homing env.outbound_steps=8 env.inbound_steps=4 env.home_radius=0", "env.[!n]*", ""),
    ("env=plume env.num_envs=16", "env.[!n]*", "*quantile* *.curriculum*"),
    ("env=plume_memory env.num_envs=16 env.start=quantile", "env.[!n]*", "*.curriculum*"),
    ("env=plume env.protocol=singh2023", "*.curriculum* *quantile* *puff*", "*quantile* *puff*"),
    ("env=plume env.start=grid", "env.min_puff_fraction", "env.min_puff_fraction"),
    ("env=gym env.id=Pendulum-v1", "actor.scale_actions", ""),
    ("env=gym env.id=CartPole-v1", "env.id actor.log_std actor.s*", "actor.*"),
]

# Keys that change how a run is made or kept, and not what it learns. Each has a test below.
OTHERS = {"agent.name", "actor.kind", "actor.execution", "backend", "threads", "device"}
OTHERS |= {"collector.kind", "collector.address", "collector.workers", "collector.timeout"}
OTHERS |= {"run_dir", "resume", "actor.body", "critic.body"}
OTHERS |= {
    "env.factory",
    "env.wrappers",
    "env.action_mask",
}  # in cli/test_own_code.py
OTHERS |= {"checkpoint_seconds", "keep_checkpoints", "eval_episodes", "diagnostics_every"}
OTHERS |= {"eval_every", "init.run", "init.weights"}  # the last two in runs/test_origin.py
OTHERS |= {"tracking.enabled", "tracking.uri", "tracking.experiment"}


class Senses(gymnasium.Env):
    observation_space = spaces.Dict(
        sight=spaces.Box(0, 255, (1, 8, 8), np.uint8), smell=spaces.Box(0, 1, (2,))
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("keys"), np.random.default_rng(0)
    np.savetxt(folder / "mask.csv", np.eye(6), delimiter=",")
    names = {group: [f"{group}{index}" for index in range(4)] for group in "abc"}
    for name in ("edges", "other"):
        rows = [
            f"{pre},{post},{chance.integers(1, 6)},{chance.choice(['left', 'left', 'right'])},"
            f"{'electrical' if pre[1] == post[1] else 'chemical'}\n"
            for senders, receivers in ("ab", "bc")
            for pre in names[senders]
            for post in names[receivers]
            if (int(pre[1]) + 1 + (name == "other")) % 4 != int(post[1])
        ]
        (folder / f"{name}.csv").write_text("pre,post,count,region,type\n" + "".join(rows))
    for name, transmitter in (("types", "acetylcholine"), ("inhibitory", "gaba")):
        rows = [f"{each},{each},{transmitter}\n" for group in names.values() for each in group]
        (folder / f"{name}.csv").write_text("id,type,transmitter\n" + "".join(rows))
    return folder


@pytest.fixture
def _among_files(files, monkeypatch):
    monkeypatch.chdir(files)
    spec = gymnasium.envs.registration.EnvSpec("Senses-v0", Senses)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def line_of(context):
    one_step = "" if re.search("agent=(trpo|online)", context) else "agent.minibatch_size=16"
    actor = "" if "connectome" in context else "actor.hidden=[6,6]"
    return f"{SMALL} {one_step} {actor} critic.hidden=[6,6] {context}".split()


def chosen(keys, patterns):
    return {key for pattern in patterns.split() for key in matching(keys, pattern)} - OTHERS


def value_for(key):
    return VALUES.get(key) or VALUES[key.rpartition(".")[2]]


def learnt(config):
    """The weights after each iteration."""
    trainer = build_trainer(config)
    for _ in trainer.iterate(config["total_frames"]):
        yield torch.cat([each.flatten() for each in trainer.agent.parameters()]).tolist()


@cache
def baseline(context):
    return list(learnt(resolve(line_of(context))))


def changes(config, context):
    return any(a != b for a, b in zip_longest(baseline(context), learnt(config)))


@pytest.mark.usefixtures("_among_files")
def test_every_key_of_every_variant_is_tried():
    variants, tried, followed = all_variants(), [], set()
    for context, patterns, refused in CONTEXTS:
        flat = flatten(resolve(line_of(context)))
        tried.append((flat, chosen(flat, patterns)))
        followed |= chosen(flat, patterns) - chosen(flat, refused)
    defaults = {selector: names[0] for selector, names in variants.items()}
    for selector, names in variants.items():
        each = {name: settings_for(defaults | {selector: name}).keys() - OTHERS for name in names}
        shared = set.intersection(*each.values())
        for name, keys in each.items():
            assert keys <= followed
            section = {key for key in keys if key.startswith("agent.")} - {selector}
            own = keys - shared | (section if selector == "agent.algorithm" else set())
            assert own <= {key for flat, ks in tried if flat[selector] == name for key in ks}, name


def slow_unless_typical(case):
    is_quick = case[0] in ("", "sparsity=0.5") or case[1] == case[2]
    is_quick &= "plume" not in case[0]
    return pytest.param(
        *case, id=f"{case[0]}:{case[1]}", marks=[] if is_quick else pytest.mark.slow
    )


@pytest.mark.usefixtures("_among_files")
@pytest.mark.parametrize(("context", "patterns", "refused"), [*map(slow_unless_typical, CONTEXTS)])
def test_a_key_changes_what_is_learnt_or_is_named(context, patterns, refused, caplog):
    flat, found = flatten(resolve(line_of(context))), {}
    keys = chosen(flat, patterns) | ({"collector.workers"} & set(patterns.split()))
    for key in keys:
        try:
            caplog.clear()
            config = resolve([*line_of(context), f"{key}={value_for(key)}"])
            found[key] = "followed" if changes(config, context) else "ignored"
            if f"{key} has no effect" in caplog.text:
                found[key] = "named" if found[key] == "ignored" else "wrongly called idle"
        except ValueError as error:
            is_named = key.rpartition(".")[2] in str(error)
            found[key] = "named" if is_named else str(error)
            if "has no effect" in str(error):  # and truly has none
                kind = settings_for({name: flat[name] for name in all_variants()})[key].kind
                forced = flat | {key: convert(key, Typed(value_for(key)), kind)}
                assert not changes(nest(forced), context), key
    barred = {key for pattern in refused.split() for key in matching(keys, pattern)}
    assert found == {key: "named" if key in barred else "followed" for key in keys}


@pytest.mark.usefixtures("_among_files")
def test_the_keys_that_say_how_to_compute():
    def built(line):
        return build_trainer(resolve([*line_of(""), *line.split()]))

    threads = torch.get_num_threads()
    try:
        built(f"threads={threads + 1}")
        assert torch.get_num_threads() == threads + 1
    finally:
        torch.set_num_threads(threads)
    assert [built(f"backend={name}")._backend.is_eager for name in ("auto", "eager")] == [0, 1]
    assert built("actor.execution=sparse").agent.actor.network.layers[0].execution == "sparse"
    assert "dormant/actor" not in next(built("diagnostics_every=0").iterate(16)).metrics
    assert type(built("collector=sync")._collector) is not type(built("backend=auto")._collector)
    assert type(built("agent.name=trpo").agent).__name__ == "TRPO"
    wired = build_trainer(resolve([*line_of(WIRED), "agent=ppo", "actor.kind=connectome"]))
    assert "a0" in wired.agent.actor.network.layers[0].ids
    for line, cause in {
        "device=cuda:99": "no CUDA device 'cuda:99'",
        "collector=multi_sync collector.workers=3": "among 3 workers",
        "collector.address=auto": "needs the ray collector",
        "collector.timeout=5": "timeout",
        "actor.body=absent": "body",
        "critic.body=absent": "body",
    }.items():
        with pytest.raises(ValueError, match=cause):
            built(line)


def test_the_keys_that_say_what_to_keep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)
    line = "run_dir=here checkpoint_seconds=0 keep_checkpoints=4 eval_episodes=3 eval_every=32 "
    line += "env.episode_steps=3 tracking.enabled=false tracking.experiment=mine tracking.tags.a=b"
    assert main(["train", *line_of(line)]) == 0
    assert [path.name for path in Path().iterdir()] == ["here"]
    assert len(list(Path("here").glob("checkpoints/0*"))) == 4
    assert json.loads(Path("here/summary.json").read_text())["eval_episodes"] == 3
    assert (read_record("here")["experiment"], read_record("here")["tags"]) == ("mine", {"a": "b"})
    assert main(["train", "resume=here", "total_frames=80"]) == 0
    assert ["eval/return" in row for row in read_metrics("here")] == [0, 1, 0, 1, 1]


def test_the_store_is_the_one_named(tmp_path, monkeypatch):
    tracker = Mock(**{"return_value.close.return_value": None})
    monkeypatch.setattr("sparsefly.training.runs.run.Tracker", tracker)
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)
    line = "run_dir=run eval_episodes=0 tracking.uri=sqlite:///mine.db"
    assert main(["train", *line_of(line)]) == 0
    assert tracker.call_args.args[0].endswith("/mine.db")


def test_a_key_that_is_idle_and_harmless_gets_a_notice(tmp_path, caplog):
    def notices(*line):
        caplog.clear()
        resolve(line)
        return caplog.messages

    assert "needs a sparsity above 0" in notices("sparsity=0", "pruning.start=0.1")[0]
    assert "needs collector=multi_sync" in notices("collector.workers=2")[0]
    assert not notices("actor.memory_span=null", "pruning.critic=false")
    # The tuned span stays in the saved config, which has to repeat the run.
    ablated = ["agent=lstm_ppo", "env=homing", "critic.memory=null", "env.num_envs=2"]
    assert not notices(*ablated)
    (saved := tmp_path / "config.yaml").write_text(json.dumps(resolve(ablated)))
    assert "critic.memory_span has no effect" in notices(f"config={saved}")[0]
    assert not build_trainer(resolve([f"config={saved}"])).agent.critic.initial_state(1)


@pytest.mark.parametrize(
    ("file", "line", "key"),
    [
        ("collector: {kind: multi_sync, workers: 4}", "collector=fast", "collector.workers"),
        ("{agent: lstm_ppo, actor: {memory_span: 9}}", "agent=ppo", "actor.memory_span"),
        ("", "agent=lstm_ppo critic.memory_layers=2 critic.memory=null", "critic.memory_layers"),
        ("shrink: {hidden: [8, 8], end: 0.9}", "shrink.hidden=null", "shrink.end"),
        ("", "collector=sync collector.workers=1", "collector.workers"),
        ("", "agent=lstm_ppo actor.activation=relu", "actor.activation"),
        ("", "agent=connectome_ppo connectome.control_seed=1", "connectome.control_seed"),
        ("", "agent.epochs=1 agent.recompute_advantages=true", "agent.recompute_advantages"),
    ],
)
def test_an_idle_key_that_was_always_accepted_gets_a_notice(tmp_path, caplog, file, line, key):
    (path := tmp_path / "mine.yaml").write_text(file)
    resolve([*line.split(), f"config={path}"])
    (notice,) = caplog.messages
    assert notice.startswith(f"{key} has no effect here, as it needs ")


def test_a_span_that_comes_after_the_memory_has_gone_is_refused():
    with pytest.raises(ValueError, match="needs a memory"):
        resolve(["agent=lstm_ppo", "actor.memory=null", "actor.memory_span=9"])


def test_a_run_keeps_the_notices_also_when_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)
    line = "env=gym env.id=CartPole-v1 actor.log_std=-1 collector.workers=4 total_frames=16"
    first = line_of(f"{line} run_dir=run eval_episodes=0 tracking.enabled=false")
    for overrides in (first, ["resume=run", "total_frames=32"]):
        assert main(["train", *overrides]) == 0
        found = json.loads(Path("run/summary.json").read_text())["warnings"]
        assert [each.split()[0] for each in found] == ["collector.workers", "actor.log_std"]


def test_a_sweep_needs_one_job_that_a_key_affects(capsys):
    assert main(["train", "-m", "-c", "agent=ppo,lstm_ppo", "actor.memory_span=9"]) == 0
    assert main(["train", "-m", "-c", "agent=ppo,trpo", "actor.memory_layers=1,2"]) == 1
    assert "actor.memory_layers has no effect here, as it needs a memory" in capsys.readouterr().err


def test_a_tuned_span_is_not_forced_on_a_users_cell():
    config = resolve(["agent=lstm_trpo", "env=plume_memory", "actor.memory=mine:Cell"])
    assert (config["actor"]["memory_span"], config["critic"]["memory_span"]) == (None, 32)


@pytest.mark.parametrize(
    "name", ["popgym:popgym-RepeatPreviousEasy-v0", "popgym-CountRecallEasy-v0"]
)
def test_all_of_popgym_shares_its_tuned_settings(name):
    pytest.importorskip("popgym")
    config = resolve(["agent=lstm_ppo", "env=gym", f"env.id={name}"])
    assert (config["env"]["num_envs"], config["actor"]["memory_span"]) == (64, 32)

import codecs
import inspect
import re
from itertools import product
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from sparsefly.agents import PPO, TRPO
from sparsefly.training.cli.sweep import expand
from sparsefly.training.config import presets
from sparsefly.training.config.files import flatten, parse_yaml
from sparsefly.training.config.resolve import resolve
from sparsefly.training.config.settings import all_variants, settings_for
from sparsefly.training.runs.folder import config_text

VARIANTS = all_variants()


def flat(line=""):
    return flatten(resolve(line.split()))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tuned(monkeypatch):
    """Replaces the packaged tuned files, which are empty to begin with."""
    texts, packaged = {}, presets._folder
    monkeypatch.setattr(presets, "_folder", lambda n: texts if n == "tuned" else packaged(n))
    return texts


@pytest.mark.parametrize(("name", "algorithm"), [("ppo", PPO), ("trpo", TRPO)])
def test_keys_and_defaults_are_those_of_the_signature(tuned, name, algorithm):
    parameters = list(inspect.signature(algorithm).parameters.values())[2:]
    expected = {"name": name, "algorithm": name} | {p.name: p.default for p in parameters}
    del expected["penalties"]  # functions, which a config cannot hold
    assert resolve([f"agent={name}"])["agent"] == expected


def test_the_presets_hold_their_structure():
    keys = ("agent.algorithm", "sparsity", "pruning.method", "critic.memory", "agent.delay")
    found = {name: flat(f"agent={name}") for name in presets.presets("agent")}
    assert {name: tuple(config[key] for key in keys) for name, config in found.items()} == {
        "ppo": ("ppo", 0, "none", None, 0),
        "trpo": ("trpo", 0, "none", None, 0),
        "sparse_ppo": ("ppo", 0.9, "gradual", None, 0),
        "sparse_trpo": ("trpo", 0.9, "gradual", None, 0),
        "lstm_ppo": ("ppo", 0, "none", "lstm", 0),
        "lstm_trpo": ("trpo", 0, "none", "lstm", 0),
        "sparse_lstm_trpo": ("trpo", 0.8, "gradual", "lstm", 0),
        "delayed_ppo": ("ppo", 0, "none", None, 4),
        "gpu_ppo": ("ppo", 0, "none", None, 0),
        "gpu_lstm_ppo": ("ppo", 0, "none", "lstm", 0),
        "online_ac": ("online_ac", 0, "none", None, 0),
        "connectome_ppo": ("ppo", 0, "none", None, 0),
    }
    assert found["sparse_ppo"] == flat()
    assert set(presets.presets("env")) == set(VARIANTS["env.name"])


def test_tuned_files_hold_only_known_sections_and_keys():
    keys = set()
    for choices in product(*VARIANTS.values()):
        keys |= settings_for(dict(zip(VARIANTS, choices, strict=True))).keys()
    prefixes = ("", "lstm_", "sparse_", "sparse_lstm_", "pruned_critic_")
    sections = {"all", "lstm", "connectome", "delayed"}
    sections |= {p + name for p, name in product(prefixes, VARIANTS["agent.algorithm"])}
    for name, text in presets._folder("tuned").items():
        for section, content in parse_yaml(text).items():
            assert section in sections, name
            assert not {k for k in flatten(content or {}) if "kwargs" not in k} - keys, name


def test_precedence_runs_from_python_to_the_command_line(tuned):
    tuned["plume"] = """
        all: {seed: 1, total_frames: 1, threads: 1, sparsity: 0.1, agent: {epochs: 9}}
        trpo: {seed: 2, eval_episodes: 2}
        lstm: {seed: 3}
        sparse_lstm_trpo: {seed: 4}
        ppo: {eval_episodes: 5}
    """
    Path("mine.yaml").write_text("total_frames: 10\nthreads: 10")
    config = flat("threads=20 agent=sparse_lstm_trpo config=mine.yaml")
    keys = ("keep_checkpoints", "eval_episodes", "seed", "sparsity", "total_frames", "threads")
    assert [config[key] for key in keys] == [3, 2, 4, 0.8, 10, 20]
    assert "agent.epochs" not in config
    # Sections follow the final settings, and not the preset's name.
    assert flat("agent=trpo actor.memory=lstm")["seed"] == 3
    assert flat("agent=sparse_lstm_trpo sparsity=0")["seed"] == 3


@pytest.mark.parametrize(
    ("line", "seed"),
    [
        ("agent=sparse_ppo", 1),
        ("agent=sparse_ppo pruning.critic=true", 2),
        ("agent=sparse_ppo sparsity=0 critic.sparsity=0.5", 2),
        ("agent=sparse_ppo pruning.critic=true pruning.method=rigl", 1),
        ("agent=sparse_ppo critic.sparsity=0", 1),
        ("agent=sparse_ppo pruning.critic=true sparsity=0", 0),
    ],
)
def test_a_pruned_critic_has_a_tuned_section(tuned, line, seed):
    tuned["plume"] = "{sparse_ppo: {seed: 1}, pruned_critic_ppo: {seed: 2}}"
    assert flat(line)["seed"] == seed


def test_a_gym_task_has_its_own_tuned_file_above_the_common_one(tuned):
    tuned |= {"gym": "all: {seed: 1, threads: 1}", "CartPole-v1": "all: {seed: 2}"}
    config = flat("env=gym env.id=CartPole-v1")
    assert (config["seed"], config["threads"]) == (2, 1)
    assert flat("env=gym env.id=../agent/ppo")["seed"] == 1


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("total_frames=1e6", 1_000_000),
        ("total_frames=2_000", 2000),
        ("+agent.gamma=1", 1.0),
        ("++agent.max_kl=null", None),
        ("actor.hidden=[8, 4]", [8, 4]),
        ("actor.hidden=8", [8]),
        ("actor.memory=none", None),
        ("agent.decay=False", False),
        ("run_dir=007", "007"),
        ("run_dir=1e6", "1e6"),
        ("run_dir=[old] été (2), b=c", "[old] été (2), b=c"),
        ("run_dir=[a]", "[a]"),
        ("run_dir='null'", "null"),
        ("run_dir=r/${agent.name}-${seed}", "r/sparse_ppo-0"),
        (r"run_dir=\${seed}", "${seed}"),
        ("tracking.tags.paper.figure=3", "3"),
    ],
)
def test_a_value_takes_the_type_of_its_key(override, value):
    found = flatten(resolve([override]))[override.lstrip("+").partition("=")[0]]
    assert (found, type(found)) == (value, type(value))


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="'\"$"), min_size=1))
def test_any_text_stays_text(text):
    assert resolve([f"tracking.tags.note={text}"])["tracking"]["tags"] == {"note": text}


def test_open_sections_lists_and_paths():
    config = resolve(["env=gym", "env.id=a:B-v0", "env.kwargs={g:9.8}", "env.kwargs.map=[é,b]"])
    assert config["env"]["kwargs"] == {"g": 9.8, "map": ["é", "b"]}
    assert flat("actor.masks=[null,é.csv]")["actor.masks"] == [None, str(Path.cwd() / "é.csv")]
    layers = flat("agent=connectome_ppo connectome.layers=[PN*,[720575940612345678,KC]]")
    assert layers["connectome.layers"] == ["PN*", [720575940612345678, "KC"]]


YAML = "# @package _global_\nagent: trpo\ntotal_frames: 1e5\nrun_dir: été\nenv:\n  wind: sparse\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.yml", YAML.encode()),
        ("ppo.yaml", codecs.BOM_UTF8 + YAML.encode()),
        ("config.yaml", YAML.replace("\n", "\r\n").encode()),
        ("wide.yaml", YAML.encode("utf-16")),
        ("dotted.yaml", YAML.replace("env:\n  ", "critic:\nenv.").encode()),
        (
            "hydra.yaml",
            YAML.replace("agent: trpo", "defaults: [config, override /agent: trpo]").encode(),
        ),
    ],
)
def test_yaml_as_editors_save_it(name, data):
    Path(name).write_bytes(data)
    expected = flat("agent=trpo total_frames=100000 run_dir=été env.wind=sparse")
    assert flat(f"config={name}") == flat(f"config={Path(name).stem}") == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"env:\n\twind: sparse", "line 2: YAML allows no tab"),
        (b"seed: 1\nthreads: 1\nseed: 2", "line 3: found duplicate key seed"),
        (b"env:\n  kwargs: {pay: {1: a, 1: b}}", "line 2: found duplicate key 1"),
        (b"env.wind: sparse\nenv: {wind: mixed}", "env.wind is set twice"),
        (b"seed=1", "key: value"),
        (b"run_dir: \xe9t\xe9", "not UTF-8"),
        (b"\x00\x01", "not YAML"),
        (b"seed: [1", "line 1"),
        (b"seed: !!python/name:os.getcwd", "constructor"),
        (b"env: &a {b: *a}", "contains itself"),
        (b"defaults: [mine]", "includes itself"),
        (b"agent: {learning_rate: .nan}", "finite"),
        (b"sede: 1", "Did you mean seed"),
    ],
)
def test_bad_yaml_names_the_cause(data, cause):
    Path("mine.yaml").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        resolve(["config=mine.yaml"])


@pytest.mark.parametrize("text", ["5e-1", ".5e0", "5.e-1", "0.05E1"])
def test_yaml_reads_any_exponent_as_a_number(text):
    Path("mine.yaml").write_text(f"sparsity: {text}")
    assert flat("config=mine.yaml")["sparsity"] == 0.5


@pytest.mark.parametrize("text", ["007", "010", "12:30", "1:30.5", "2024-01-01", "="])
def test_yaml_leaves_names_times_and_dates_as_text(text):
    Path("mine.yaml").write_text(f"run_dir: {text}")
    assert flat("config=mine.yaml")["run_dir"] == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=true", "seed must be a whole number from 0 to 2**63 - 1, not 'true'"),
        ("total_frames=-1e6", "total_frames must be a whole number of at least 1, not '-1e6'"),
        ("threads=2000", "threads must be a whole number of at least 1 and at most 1024, or null"),
        ("device=cpu0", "device must be auto, cpu, cuda or cuda:N, not 'cpu0'"),
        ("agent.decay=1", "agent.decay must be true or false, not '1'"),
        ("actor.log_std=inf", "actor.log_std must be a finite number"),
        ("actor.activation=relo", "actor.activation must be one of tanh, relu"),
        ("agent=connectome_ppo connectome.steps=1e9", "connectome.steps must be a whole number of"),
        ("agent=connectome_ppo connectome.types={a:1}", "connectome.types must be"),
    ],
)
def test_a_refusal_names_the_key_and_what_it_takes(line, message):
    with pytest.raises(ValueError, match=rf"\A{re.escape(message)}.*\Z"):
        flat(line)


def test_hydra_composes_the_presets_to_the_same_settings():
    with initialize_config_module("sparsefly.configs", version_base="1.3"):
        for agent in presets.presets("agent"):
            line = f"agent={agent} env=hover collector=sync"
            composed = flatten(OmegaConf.to_container(compose("config", line.split())))
            assert composed.keys() >= {"agent.algorithm", "env.name", "collector.kind"}
            assert composed.items() <= flat(line).items()


def test_a_sweep_is_the_product_of_its_lists():
    jobs = expand(["seed=range(2)", "actor.hidden=[8,8]", "tracking.experiment=é,b"])
    assert list(jobs)[1] == "1 seed=0 tracking.experiment=b"
    assert list(jobs.values()) == [
        [f"seed={seed}", "actor.hidden=[8,8]", f"tracking.experiment={name}"]
        for seed in (0, 1)
        for name in "éb"
    ]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("tracking.tags.trial", "3", "3"),
        ("tracking.tags.version", "1.10", "1.10"),
        ("tracking.tags.no", "no", "no"),
        ("tracking.tags.2024", "1e-3", "1e-3"),
        ("tracking.tags.memory", "None", "None"),
        ("tracking.tags.memory", "null", "null"),
        ("tracking.experiment", "2024", "2024"),
        ("run_dir", "20240305", "20240305"),
        ("run_dir", "2024_03_05", "2024_03_05"),
        ("run_dir", "'None'", "None"),
        *((key, text, None) for key in ("run_dir", "threads") for text in ("None", "none", "null")),
        ("pruning.method", "None", "none"),
        ("actor.masks", "[None, null]", [None, None]),
        ("env.kwargs.limit", "None", None),
        ("env.kwargs.limit", "'None'", "None"),
        ("env.kwargs.reduction", "none", "none"),
        ("env.kwargs.pay", "{a: [1.10, None]}", {"a": [1.1, None]}),
    ],
)
def test_a_file_and_the_command_line_read_a_value_alike(key, text, value):
    *sections, name = key.split(".")
    lines = [f"{'  ' * depth}{part}:" for depth, part in enumerate([*sections, name])]
    Path("mine.yaml").write_text("\n".join(lines) + f" {text}\n")
    task = ["env=gym", "env.id=A-v0"]
    config = resolve([*task, "config=mine.yaml"])
    assert config == resolve([*task, f"{key}={text}"])
    assert flatten(config)[key] == value
    Path("saved.yaml").write_text(config_text(config))
    assert resolve(["config=saved.yaml"]) == config


def test_tags_in_braces_may_be_whole_numbers():
    assert resolve(["tracking.tags={trial:3}"])["tracking"]["tags"] == {"trial": "3"}


@pytest.mark.parametrize("text", ["seed: 4\n---\n", "---\nseed: 4\n---\n# end", "seed: 4\n...\n"])
def test_yaml_may_be_framed_by_markers(text):
    Path("mine.yaml").write_text(text + "\n")
    assert flat("config=mine.yaml")["seed"] == 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("total_frames: 1,000,000", "no separators: write 1000000$"),
        ("total_frames: 1 000 000", "no separators: write 1000000$"),
        ("sparsity: 0,5", r"not a comma: write 0\.5$"),
        ("agent: {gamma: 0,9}", "line 1: a number has no commas"),
        ("sparsity: '0.5'", "Leave out the quotes"),
        ("actor.hidden: 128,128", "Put a list in brackets$"),
        ("seed: 1\n---\nseed: 2", "line 3: more settings follow a ---"),
        ("seed:\xa01\nthreads: 1", "no-break spaces"),
        ("seed: !!bool x", "seed must be a whole number"),
        ("seed: 1\n  threads: 1", "line 2: a colon is out of place"),
        ("seed: 1\nthreads:1\nsparsity: 0", "line 2: write each setting as 'key: value'"),
        ("env:\n    wind: sparse\n  num_envs: 1", "line 3: it is indented unlike"),
        ('run_dir: "C:\\Users"', "line 1: a backslash"),
        ('run_dir: "a\nseed: 1\n', "line 1: .* quoted"),
    ],
)
def test_a_slip_in_yaml_gets_its_true_cause(text, cause):
    Path("mine.yaml").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=cause):
        resolve(["config=mine.yaml"])


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_are_followed_up_to_a_limit(form):
    def nested(depth):
        levels = [f"a{i + 1}: &a{i + 1} " + form.format(f"*a{i}," * 9) for i in range(depth)]
        return "\n  ".join(["env.kwargs:", "a0: &a0 {x: 1}", *levels])

    Path("mine.yaml").write_text(nested(1))
    found = flat("env=gym env.id=A-v0 config=mine.yaml")["env.kwargs.a1"]
    assert found in ([{"x": 1}] * 9, {"x": 1})
    Path("config.yaml").write_text(nested(10))
    Path("run.json").write_text('{"format": 1}')
    for line in ("config=config.yaml", "resume=."):
        with pytest.raises(ValueError, match=r"aliases .* more than 100,000 values"):
            flat(line)

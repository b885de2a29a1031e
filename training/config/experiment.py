"""Builds a trainer from a resolved config, by the calls that a user would make in Python."""

import inspect
import logging
from contextlib import closing
from functools import partial
from typing import Any

import torch

from ...agents import Agent, ReDo, UnitPruning, count_weights, make_actor, make_critic
from ...agents.connectome import make_connectome_actor
from ...agents.masks.files import load_masks
from ...agents.masks.layers import set_execution
from ...agents.networks.modules import Actor, Critic
from ...agents.networks.specs import action_head
from ...agents.schedules import Schedule
from ...envs.gym.adapter import GymEnv
from ...envs.recipe import Recipe
from ...envs.registry import MadeEnv, make_from
from ..runs.folder import saved_nothing
from ..runs.origin import fresh_seed, init_from
from ..trainer import Trainer
from .device import chosen_device
from .files import flatten, user_path
from .imports import allow_import, load
from .memory import check_memory, estimate_bytes, least_weights
from .resolve import Config, resolve
from .settings import ALGORITHMS, PRUNING, USER_ENVS, keywords
from .unused import SPARSITY_ROUNDING, critic_sparsity, has_weights_to_change, unused_keys

__all__ = ["build_env", "build_trainer", "resolve"]

_TOO_MANY_TO_BUILD_TWICE = 20_000_000


def build_trainer(config: Config) -> Trainer:
    if config["threads"] is not None:
        torch.set_num_threads(config["threads"])
    config = config | {"device": chosen_device(config, partial(_measured, config))}
    with closing(build_env(config, num_envs=1)) as example:
        check_memory(estimate_bytes(config, example), example)
    torch.manual_seed(config["seed"])
    env = build_env(config)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or the orthogonal weights would round by the number of cores
    try:
        agent = _build_agent(config, env)
    finally:
        torch.set_num_threads(threads)
    for notice in unused_on(env, agent, config):
        logging.getLogger("sparsefly").warning(notice)
    return Trainer(
        agent,
        env,
        frames_per_batch=config["frames_per_batch"],
        collector=config["collector"]["kind"],
        workers=config["collector"]["workers"],
        ray_address=config["collector"]["address"],
        worker_timeout=config["collector"]["timeout"],
        schedules=_build_schedules(config),
        backend=config["backend"],
        diagnostics_every=config["diagnostics_every"],
    )


def _build_agent(config: Config, env: MadeEnv) -> Agent:
    origin, weights, resumed = (
        config["init"]["run"],
        config["init"]["weights"],
        config.get("resume"),
    )
    if origin and resumed and not saved_nothing(user_path(resumed)):  # the origin may be gone
        origin, weights = resumed, "final"
    if origin and weights == "random":
        torch.manual_seed(fresh_seed(config["seed"], origin))
    starts_dense = origin or config["pruning"]["method"] == "gradual"
    actor = _build_actor(config, env, 0.0 if starts_dense else config["sparsity"])
    critic = _build_critic(config, env, 0.0 if starts_dense else critic_sparsity(flatten(config)))
    algorithm = ALGORITHMS[config["agent"]["algorithm"]]
    agent = algorithm(actor, critic, **without(config["agent"], "name", "algorithm"))
    if origin:
        init_from(agent, origin, weights=weights)
    return agent


def _measured(config: Config) -> tuple[MadeEnv, int]:
    """One copy of the env, and how many parameters the networks have."""
    config = config | {"device": "cpu"}
    with closing(build_env(config, num_envs=1)) as example:
        weights = least_weights(config, example)
        if weights < _TOO_MANY_TO_BUILD_TWICE:
            pair = _build_actor(config, example, 0.0), _build_critic(config, example, 0.0)
            weights = sum(p.numel() for network in pair for p in network.parameters())
    return example, weights


def unused_on(env: Any, agent: Agent, config: Config) -> list[str]:
    """Notices of the keys that have no effect on this env, or on the new agent's masks."""
    notices, flat = [], flatten(config)
    is_set = config["actor"]["log_std"] != keywords(make_actor)["log_std"].default
    if is_set and not action_head(env)[0].low:
        notices.append("actor.log_std has no effect here, as it needs continuous actions")
    for key, role in ("sparsity", "actor"), ("critic.sparsity", "critic"):
        # A sparsity of 0 adds no mask to a file's or a connectome's, but an origin's it would undo.
        if flat[key] is None or not (flat[key] or flat["init.run"]) or key in unused_keys(flat):
            continue
        if (start := count_weights(getattr(agent, role)).sparsity) > flat[key] + SPARSITY_ROUNDING:
            notices.append(
                f"{key}={flat[key]:g} has no effect here, as the {role} starts with {start:.1%} of "
                "its weights masked, and none comes back"
            )
    return notices


def build_env(config: Config, num_envs: int | None = None) -> MadeEnv:
    count = num_envs or config["env"]["num_envs"]
    return make_from(env_recipe(config), count, config["seed"], config["device"])


def env_recipe(config: Config) -> Recipe:
    env = config["env"]
    if env["name"] not in USER_ENVS:
        return Recipe(env["name"], without(env, "name", "num_envs"))
    source = env["id"] if env["name"] == "gym" else load("env.factory", env["factory"])
    if isinstance(source, str) and ":" in source:
        allow_import(source)
    wrappers = tuple(load("env.wrappers", name) for name in env["wrappers"])
    return Recipe(source, env.get("kwargs", {}), wrappers, env["action_mask"])


def network_options(config: Config, part: str, env: MadeEnv) -> Config:
    """The keywords for the "actor" or the "critic", but for masks."""
    options = without(config[part], "kind", "execution", "masks", "sparsity")
    if not options.get("memory"):  # a tuned or saved span may outlast it
        options = without(options, "memory_span", "memory_layers")
    elif ":" in options["memory"]:
        options["memory"] = load(f"{part}.memory", options["memory"])
    if options.get("in_keys"):
        options["in_keys"] = list(map(str, options["in_keys"]))
    if options.get("body"):
        options["body"] = _build_body(f"{part}.body", options["body"], env)
    elif options.get("convolutions") == [] and options["in_keys"] is None and _is_flat(config, env):
        options["in_keys"] = ["observation"]
    return options


def _is_flat(config: Config, env: MadeEnv) -> bool:
    """Whether to read a Dict or Tuple as one vector, as runs from before `in_keys` do."""
    if not isinstance(env, GymEnv) or config["env"]["action_mask"]:
        return False
    names = {key if isinstance(key, str) else key[0] for key in env.observation_entries}
    return "observation" in env.observation_spec and "observation" not in names


def _build_body(key: str, name: str, env: MadeEnv) -> Any:
    make = load(key, name)
    needed = [
        each
        for each in inspect.signature(make).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        and (each.default is each.empty or each.name == "env")
    ]
    if len(needed) > 1:
        names = " and ".join(each.name for each in needed)
        raise ValueError(f"{key}={name} must take the env or nothing, and it needs {names}")
    return make(**{each.name: env for each in needed})


def _build_actor(config: Config, env: MadeEnv, sparsity: float) -> Actor:
    options = network_options(config, "actor", env)
    if config["actor"]["kind"] == "connectome":
        wiring = config["connectome"]
        actor = make_connectome_actor(env, wiring["file"], **without(wiring, "file"), **options)
    else:
        actor = make_actor(env, sparsity=sparsity, masks=_read_masks(config, "actor"), **options)
    set_execution(actor, config["actor"]["execution"])
    return actor


def _build_critic(config: Config, env: MadeEnv, sparsity: float) -> Critic:
    options = network_options(config, "critic", env)
    return make_critic(env, sparsity=sparsity, masks=_read_masks(config, "critic"), **options)


def _read_masks(config: Config, part: Any) -> Any:
    """Masks by name from one file, or one for each weight matrix from a list of files."""
    if config["init"]["run"]:
        return None
    if isinstance(paths := config[part]["masks"], str):
        if not isinstance(masks := load_masks(paths, network=part), dict):
            raise ValueError(
                f"{paths} holds one mask and doesn't name its layer. List a file or null for each "
                f"weight matrix, as in {part}.masks=[null,mask.csv,null]"
            )
        return masks
    masks = [path and load_masks(path) for path in paths or ()]
    if any(isinstance(mask, dict) for mask in masks):
        raise ValueError(f"a file of named masks goes in {part}.masks by itself, not in a list")
    return masks or None


def _build_schedules(config: Config) -> list[Schedule]:
    method, options = config["pruning"]["method"], without(config["pruning"], "method")
    own = config["critic"]["sparsity"]
    if method == "gradual":
        options |= {"sparsity": config["sparsity"], "critic_sparsity": own}
    elif own is not None:
        options["critic"] = own > 0
    # SET and RigL refuse a dense actor, which has no weight to move.
    stays_dense = method != "gradual" and not has_weights_to_change(flatten(config))
    schedules = [] if method == "none" or stays_dense else [PRUNING[method](**options)]
    if config["shrink"]["hidden"] is not None:
        schedules.append(UnitPruning(**config["shrink"]))
    if config["redo"]["threshold"] is not None:  # last, or pruning would take its zeros at once
        schedules.append(ReDo(**config["redo"]))
    return schedules


def without(section: Config, *names: str) -> Config:
    return {name: value for name, value in section.items() if name not in names}

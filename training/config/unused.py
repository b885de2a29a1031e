"""Which keys have no effect, given the other settings."""

from fnmatch import filter as matching

from .files import Flat

SPARSITY_ROUNDING = 0.02  # in a network of a few dozen weights

_DENSE = "a sparsity above 0"
_OWN_MASKS = "init.run=null: the masks are that run's"


def critic_sparsity(flat: Flat) -> float:
    """Without one of its own, the critic has the actor's or none."""
    own = flat["critic.sparsity"]
    return flat["sparsity"] * flat["pruning.critic"] if own is None else own


def has_weights_to_change(flat: Flat) -> bool:
    """SET and RigL also move the weights of a mask file, a connectome or an earlier run."""
    is_wired = "connectome.form" in flat or flat["actor.masks"] is not None
    is_wired |= flat["init.run"] is not None
    is_wired |= flat["pruning.critic"] and flat["critic.masks"] is not None
    is_rewired = is_wired and flat["pruning.method"] in ("set", "rigl")
    return bool(flat["sparsity"] or flat["critic.sparsity"] or is_rewired)


def unused_keys(flat: Flat) -> dict[str, str]:
    """For each such key, what it needs. A key of another variant is not in `flat` at all."""
    method, form = flat["pruning.method"], flat.get("connectome.form")
    is_new = flat["init.run"] is None
    draws_weights = is_new or flat["init.weights"] == "random"
    rules = [
        ("init.weights", not is_new, "a run to start from: init.run=RUN_DIR"),
        ("*.masks", is_new, _OWN_MASKS),
        ("*.allocation", is_new, _OWN_MASKS),
        ("sparsity", is_new or method == "gradual", f"pruning.method=gradual, or {_OWN_MASKS}"),
        ("critic.sparsity", is_new or method != "none", f"a pruning.method, or {_OWN_MASKS}"),
        *((key, draws_weights, "init.weights=random") for key in ("*.log_std", "*.*_span")),
        ("*.allocation", method != "gradual", "a random mask: gradual pruning takes pruning.scope"),
        ("critic.allocation", critic_sparsity(flat), "a critic.sparsity above 0"),
        ("actor.allocation", flat["sparsity"], _DENSE),
        ("pruning.*", has_weights_to_change(flat), _DENSE),
        ("pruning.critic", flat["critic.sparsity"] is None, "critic.sparsity=null"),
        (
            "pruning.interval",
            method != "gradual" or flat["pruning.start"] < flat["pruning.end"],
            "a pruning.end after pruning.start",
        ),
        ("shrink.*", flat["shrink.hidden"], "the final widths, such as shrink.hidden=[32,32]"),
        ("redo.*", flat["redo.threshold"] is not None, "a threshold, such as redo.threshold=0.1"),
        ("agent.backtrack*", flat.get("agent.line_search"), "agent.line_search=true"),
        ("agent.backtrack_ratio", flat.get("agent.backtracks"), "agent.backtracks above 0"),
        ("agent.recompute_advantages", flat.get("agent.epochs") != 1, "agent.epochs above 1"),
        ("actor.scale_actions", flat["env.name"] in ("gym", "custom"), "env=gym or env=custom"),
        ("connectome.steps", form == "recurrent", "connectome.form=recurrent"),
        ("connectome.leak", form == "recurrent", "connectome.form=recurrent"),
        (
            "connectome.layers",
            None in (flat.get("connectome.inputs"), flat.get("connectome.outputs")),
            "connectome.inputs or connectome.outputs left out",
        ),
        ("connectome.control_seed", flat.get("connectome.control") != "none", "connectome.control"),
        (
            "collector.workers",
            flat["collector.kind"] not in ("fast", "sync"),
            "collector=multi_sync or collector=ray",
        ),
    ]
    for part in ("actor", "critic"):
        if (hidden := flat.get(f"{part}.hidden")) is not None:
            memory = flat[f"{part}.memory"]
            has_activation = flat[f"{part}.channels"] or len(hidden) > bool(memory)
            rules += [
                (f"{part}.memory_*", memory, f"a memory: {part}.memory=lstm"),
                (f"{part}.activation", has_activation, "a hidden layer that is not the memory"),
            ]
    if flat["env.name"] in ("plume", "plume_memory"):
        start, is_ours = flat["env.start"], flat["env.protocol"] == "none"
        start = "quantile" if start == "along" and not is_ours else start
        is_linear = flat["env.odour_scale"] == "linear"
        rules += [
            ("env.*quantile*", start == "quantile", "env.start=quantile"),
            ("env.min_puff_fraction", start != "grid", "another env.start"),
            ("env.curriculum_frames", not is_ours, "env.protocol=singh2023"),
            ("env.curriculum_frames", start != "grid", "another env.start"),
            ("env.start", start == flat["env.start"], "env.protocol=none"),
            ("env.odour_scale", is_ours or is_linear, "env.protocol=none"),
        ]
    elif flat["env.name"] == "hover":
        rules.append(("env.pulse_*", flat["env.pulses"], "env.pulses above 0"))
    elif flat["env.name"] == "fixation":
        rules.append(("env.drift_seconds", flat["env.drift_degrees"], "env.drift_degrees above 0"))
    return {
        key: need
        for pattern, is_used, need in reversed(rules)
        if not is_used
        for key in matching(flat, pattern)
        if key != "pruning.method"
    }

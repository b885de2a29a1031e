"""Trains agents with their presets, and prints the final evaluation of each seed.

    python benchmarks/learning.py memory sparsity

Finished runs are kept in the output folder, so an interrupted study goes on where it stopped.
Delete the folder after changing the code.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from studies import Case, studies
from study_plots import PLOTS

Result = dict[str, Any]


def train(case: Case, seed: int, alone: bool) -> Result:
    started = time.perf_counter()
    from sparsefly.agents import DelayedOptimizer
    from sparsefly.envs import make_env
    from sparsefly.training import evaluate
    from sparsefly.training.config.experiment import build_trainer, resolve

    config = resolve([*case.arguments.split(), f"seed={seed}", *([] if alone else ["threads=1"])])
    if case.peer:
        from peer_returns import peer_result

        return {"arguments": case.key, "seed": seed, "seconds": None, **peer_result(config)}
    trainer = build_trainer(config)
    if case.compensation:
        agent: Any = trainer.agent
        adam, delay = agent.optimizer.optimizer, agent.optimizer.delay
        agent.optimizer = DelayedOptimizer(adam, delay, compensation=case.compensation)
    curve = []
    for stats in trainer.iterate(config["total_frames"]):
        last = stats
        if case.curve and stats.frames >= 100_000 * (len(curve) + 1):
            paused = time.perf_counter()
            curve.append((stats.frames, paused - started, trainer.evaluate().success_rate))
            started += time.perf_counter() - paused
    score = trainer.evaluate(episodes=config["eval_episodes"])
    result = {
        "arguments": case.key,
        "seed": seed,
        "frames": last.frames,
        "sparsity": last.actor_sparsity,
        "weights": last.actor_active_weights + last.critic_active_weights,
        "flops": trainer.flops["training"],
        "return": score.mean_return,
        "success": score.success_rate,
        "seconds": time.perf_counter() - started if alone else None,
        "curve": curve,
    }
    for wind in case.winds:
        env = make_env(config["env"]["name"], wind=wind)
        result[wind] = evaluate(trainer.agent.actor, env).success_rate
    return result


def run_missing(cases: dict[str, Case], store: Path, jobs: int, timed: bool) -> None:
    """Train either the timed runs, each in a new process by itself, or all the others."""
    done = {(result["arguments"], result["seed"]) for result in read(store)}
    wanted = [
        (case, seed)
        for case in dict.fromkeys(cases.values())
        for seed in case.seeds
        if (case.timed and seed == case.seeds[0]) == timed and (case.key, seed) not in done
    ]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        1 if timed else jobs, context, max_tasks_per_child=timed or None
    ) as pool:
        for finished in as_completed([pool.submit(train, *run, timed) for run in wanted]):
            with store.open("a") as file:
                print(json.dumps(finished.result()), file=file)


def read(store: Path) -> list[Result]:
    return [json.loads(line) for line in store.read_text().splitlines()] if store.exists() else []


def describe(label: str, case: Case, results: list[Result]) -> str:
    parts = [label, f"{results[0]['frames']:,} frames", f"sparsity {results[0]['sparsity']:.2f}"]
    for key in ("return", "success", *case.winds):
        if results[0][key] is not None:
            scores = [result[key] for result in results]
            each = " ".join(f"{score:.4g}" for score in scores)
            parts.append(f"{key} {statistics.median(scores):.4g} ({each})")
    if results[0]["success"] is None and len(results) > 1:
        returns = [result["return"] for result in results]
        parts.append(f"mean {statistics.mean(returns):.4g} ± {statistics.stdev(returns):.2g}")
    if results[0].get("curve"):
        firsts = [next((n for n, _, s in r["curve"] if s >= 0.9), None) for r in results]
        parts.append(f"frames to 90%: {firsts}")
    parts += [f"{result['seconds']:.0f} s" for result in results if result["seconds"]]
    return " | ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="+", choices=list(studies("")))
    parser.add_argument("--jobs", type=int, default=2, help="untimed runs at once")
    parser.add_argument("--only", choices=["timed", "untimed"])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--mushroom-body", default="larval_mb", help="see docs/connectomes.md")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.study:
        cases, store = studies(options.mushroom_body)[name], options.out / f"{name}.jsonl"
        for kind in [options.only] if options.only else ["timed", "untimed"]:
            run_missing(cases, store, options.jobs, kind == "timed")
        stored = sorted(read(store), key=lambda result: result["seed"])
        results = {
            label: [result for result in stored if result["arguments"] == case.key]
            for label, case in cases.items()
        }
        print(f"{name}: median (each seed)")
        for label, case in cases.items():
            if results[label]:
                print(describe(label, case, results[label]), flush=True)
        if name in ("both_sparse", "pruning_rules") and all(results.values()):
            from study_shares import shares  # not above, or a timed run would skip its imports

            print(shares(results))
        if name in PLOTS and all(results.values()):
            PLOTS[name](results).savefig(options.out / f"{name}.png", dpi=130)


if __name__ == "__main__":
    main()

"""A table for `learning.py`: each method on MuJoCo as a share of its algorithm's dense runs."""

import numpy as np
from studies import MUJOCO
from study_plots import Results

from sparsefly.training.intervals import share_of_baseline


def shares(results: Results) -> str:
    def by_task(method: str, key: str) -> list[np.ndarray]:
        return [np.array([run[key] for run in results[f"{method}, {task}"]]) for task in MUJOCO]

    methods = dict.fromkeys(label.rpartition(", ")[0] for label in results)
    returns = {method: by_task(method, "return") for method in methods}
    lines = ["method | share of dense return | mean returns | active weights | training FLOPs"]
    for method in methods:
        dense = f"{method.partition(', ')[0]}, dense"
        share = share_of_baseline(list(zip(returns[method], returns[dense], strict=True)))
        means = " ".join(f"{each.mean():.0f}" for each in returns[method])
        weights = " ".join(str(each.max()) for each in by_task(method, "weights"))
        flops = np.mean(by_task(method, "flops"))
        lines.append(f"{method} | {share:.1%} | {means} | {weights} | {flops:.2g}")
    for method in ("ppo, 90%", "ppo, 95%") if "ppo, unpruned" in methods else ():
        pairs = list(zip(returns[method], returns["ppo, unpruned"], strict=True))
        lines.append(f"{method} | {share_of_baseline(pairs):.1%} of the unpruned runs' return")
    return "\n".join(lines)

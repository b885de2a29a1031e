"""The size of each export, and the C export's time for one observation, by sparsity.

    python benchmarks/export_size.py [--build DIR]

The actors have HalfCheetah's 17 inputs and 6 actions, 256 × 256 tanh units and random masks. Times
are the least CPU time of rounds in which the actors take turns. `--build` keeps the files, so that
a second call only times them.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

ACTORS = {
    "dense": {},
    "50%": {"sparsity": 0.5},
    "70%": {"sparsity": 0.7},
    "80%": {"sparsity": 0.8},
    "90%": {"sparsity": 0.9},
    "90%, uniform": {"sparsity": 0.9, "allocation": "uniform"},
    "95%": {"sparsity": 0.95},
    "98%": {"sparsity": 0.98},
}
FLAGS = ["-O2", "-O3 -march=native", "-O2 -fno-tree-vectorize"]
INPUTS, ACTIONS, ROUNDS = 17, 6, 40

TIMER = f"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "policy.h"

int main(void) {{
    static float seen[1024][{INPUTS}], action[{ACTIONS}];
    for (int row = 0; row < 1024; row++)
        for (int i = 0; i < {INPUTS}; i++) seen[row][i] = 4.0f * rand() / RAND_MAX - 2;
    for (int row = 0; row < 256; row++) policy_step(seen[row], NULL, action);
    struct timespec start, end;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &start);
    for (int row = 0; row < 1024; row++) policy_step(seen[row], NULL, action);
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &end);
    printf("%f", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / 1024);
}}
"""


def export(folder: Path, options: dict[str, object]) -> None:
    import gymnasium as gym
    import torch

    from sparsefly.agents import make_actor
    from sparsefly.envs import make_env
    from sparsefly.training import export_policy

    class Shapes(gym.Env):
        observation_space = gym.spaces.Box(-2, 2, (INPUTS,))
        action_space = gym.spaces.Box(-1, 1, (ACTIONS,))

    torch.manual_seed(0)
    actor = make_actor(make_env(Shapes), hidden=(256, 256), **options)
    export_policy(actor, folder)
    export_policy(actor, folder, format="c")


def build(folder: Path) -> None:
    (folder / "timer.c").write_text(TIMER)
    for index, flags in enumerate(FLAGS):
        for line in (
            f"cc -std=c99 {flags} -c policy.c -o policy{index}.o",
            f"cc -O2 timer.c policy{index}.o -o timer{index}",
        ):
            subprocess.run(line.split(), cwd=folder, check=True)


def report(root: Path) -> None:
    folders = {name: root / str(index) for index, name in enumerate(ACTORS)}
    for name, folder in folders.items():
        if not (folder / f"timer{len(FLAGS) - 1}").exists():
            export(folder, ACTORS[name])
            build(folder)
    files = "policy.pt2", "policy.onnx", "policy.c", "policy0.o"
    sizes = {n: [(f / file).stat().st_size / 1e3 for file in files] for n, f in folders.items()}
    table("kB", [*files[:3], "policy.o at -O2"], sizes, "{:.0f}")
    times = {name: [float("inf")] * len(FLAGS) for name in ACTORS}
    for _ in range(ROUNDS):
        for index in range(len(FLAGS)):
            for name, folder in folders.items():
                taken = float(subprocess.check_output(folder / f"timer{index}"))
                times[name][index] = min(times[name][index], taken)
    table("µs", FLAGS, times, "{:.2f}")


def table(unit: str, columns: list[str], rows: dict[str, list[float]], form: str) -> None:
    print(f"\n| {unit} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, row in rows.items():
        pairs = zip(row, rows["dense"], strict=True)
        cells = [form.format(x) + f" ({dense / x:.1f}×)" * (name != "dense") for x, dense in pairs]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, metavar="DIR")
    with TemporaryDirectory() as scratch:
        report((parser.parse_args().build or Path(scratch)).resolve())

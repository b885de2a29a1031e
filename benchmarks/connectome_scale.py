"""Loads a generated whole-brain table, and gives a recurrent actor on it one PPO update.

The table has FlyWire's layout and size, but its wiring is random. Peak memory is that of the whole
process, so it covers the imports, the loading, the rollout and the update.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from sparsefly.agents import PPO, make_critic
from sparsefly.agents.connectome import load_connectome, make_connectome_actor
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env


def write_tables(folder: Path, neurons: int, connections: int) -> tuple[Path, Path]:
    rng = np.random.default_rng(0)
    ids = 720575940600000000 + rng.choice(10**8, neurons, replace=False)
    pre, post = np.divmod(rng.choice(neurons**2, connections, replace=False), neurons)
    transmitters = pa.array(rng.choice(["ACH", "GABA", "GLUT"], neurons, p=[0.6, 0.2, 0.2]))
    edges = {
        "pre_root_id": ids[pre],
        "post_root_id": ids[post],
        "neuropil": pa.array(["ME_R", "LO_R", "EB"]).take(rng.integers(3, size=connections)),
        "syn_count": 4 + rng.geometric(0.15, connections),
        "nt_type": transmitters.take(pre),
    }
    flow = rng.choice(["afferent", "intrinsic", "efferent"], neurons, p=[0.14, 0.85, 0.01])
    paths = folder / "connections.csv.gz", folder / "classification.csv.gz"
    for path, columns in zip(paths, (edges, {"root_id": ids, "flow": flow}), strict=True):
        text = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns), text, csv.WriteOptions(quoting_style="none"))
        path.write_bytes(pa.Codec("gzip", 1).compress(text.getvalue()))
    return paths


def report(step: str, start: float) -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
    print(f"{step:<12}{time.perf_counter() - start:7.1f} s   peak so far {gigabytes:5.2f} GB")
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=140_000)
    parser.add_argument("--connections", type=int, default=3_000_000)
    parser.add_argument("--envs", type=int, default=32)
    parser.add_argument("--steps", type=int, default=16, help="rollout length")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--weights", default="dale", choices=["free", "dale", "gains"])
    args = parser.parse_args()
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as folder:
        edges, annotations = write_tables(Path(folder), args.neurons, args.connections)
        start = time.perf_counter()
        connectome = load_connectome(edges, annotations=annotations)
        start = report("load", start)

    env = make_env("plume", num_envs=args.envs, seed=0)
    actor = make_connectome_actor(
        env,
        connectome,
        form="recurrent",
        inputs="afferent",
        outputs="efferent",
        weights=args.weights,
    )
    start = report("build", start)
    batch = make_collector(env, actor, frames_per_batch=args.envs * args.steps).collect()
    start = report("rollout", start)
    metrics = PPO(actor, make_critic(env), epochs=args.epochs).update(batch)
    report("PPO update", start)
    print(f"{connectome}, {batch.numel()} frames, {metrics['gradient_steps']} gradient steps")


if __name__ == "__main__":
    main()

"""Runs the CUDA tests and measures every figure of docs/gpu.md, within 8 minutes.

    python benchmarks/gpu.py [SECTION ...] [--output gpu.jsonl]
    python benchmarks/gpu.py --rehearse      # tiny, on the CPU: it only shows that this runs

Each result is appended as a line of JSON as soon as it is known. Each section has a process and a
time limit of its own, so a crash or a hang costs only what that section had left.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, nullcontext, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
Rows = Iterator[dict[str, Any]]


class Scale(NamedTuple):
    device: str = "cuda"
    envs: tuple[int, ...] = (128, 1024, 8192)
    steps: int = 64
    timed: int = 10  # iterations
    long_run: int = 100
    sequences: tuple[tuple[int, int], ...] = ((64, 64), (128, 16), (64, 4096))
    overrides: tuple[str, ...] = ()

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    def context(self) -> Any:
        from sparsefly.agents.backends.cuda.rehearsal import Rehearsal

        return Rehearsal() if self.is_rehearsal else nullcontext()


_TINY = "env.num_envs=4 frames_per_batch=16 total_frames=96 agent.minibatch_size=16 eval_episodes=2"
REHEARSAL = Scale("cpu", (4,), 4, 2, 8, ((3, 2),), tuple(_TINY.split()))
_START = 5  # iterations, by which the graphs serve


def plume_trainer(recurrent: bool, envs: int, steps: int, device: str, backend: str) -> Any:
    import torch

    from sparsefly.agents import PPO, TRPO, make_actor, make_critic
    from sparsefly.envs import make_env
    from sparsefly.training import Trainer

    torch.manual_seed(0)
    env = make_env("plume_memory" if recurrent else "plume", num_envs=envs, seed=0, device=device)
    options = {"hidden": (64,), "memory": "lstm"} if recurrent else {}
    pair = make_actor(env, sparsity=0.8, **options), make_critic(env, **options)
    agent = TRPO(*pair, critic_epochs=2) if recurrent else PPO(*pair, epochs=2)
    return Trainer(agent, env, frames_per_batch=envs * steps, backend=backend, diagnostics_every=0)


def served(trainer: Any) -> dict[str, Any]:
    stages = trainer._backend.graphs.stages
    graphs = {
        name: {"captures": s.captures, "replays": s.replays, "operators": s.operators}
        for name, s in stages.items()
    }
    return {"backend": trainer.backend, "notes": trainer.backend_notes, "graphs": graphs}


def throughput(trainer: Any, start: int, timed: int) -> dict[str, Any]:
    stats = list(trainer.iterate((start + timed) * trainer.frames_per_iteration))
    return {
        "algorithm": type(trainer.agent).__name__,
        "envs": trainer.env.num_envs,
        "device": trainer.agent.device.type,
        "frames_per_second": round(statistics.median(s.frames_per_second for s in stats[start:])),
        "start_seconds": round(stats[start - 1].seconds, 2),
        "backtracks": sum(s.metrics.get("agent/backtracks", 0) for s in stats[start:]),
    } | served(trainer)


def speed(scale: Scale) -> Rows:
    """Frames a second on the plume, for PPO and for TRPO with LSTMs."""
    for envs, recurrent in product(scale.envs, (False, True)):
        with scale.context():
            trainer = plume_trainer(recurrent, envs, scale.steps, scale.device, "auto")
            yield throughput(trainer, _START, scale.timed)


def baselines(scale: Scale) -> Rows:
    """The same on the GPU's plain code, and on two threads of the CPU, for `device=auto`'s rule."""
    import torch

    torch.set_num_threads(2)
    for (device, backend), envs, recurrent in product(
        ((scale.device, "eager"), ("cpu", "auto")), scale.envs[:2], (False, True)
    ):
        yield throughput(plume_trainer(recurrent, envs, scale.steps, device, backend), 1, 2)


def learning(scale: Scale) -> Rows:
    """Seconds of training, start-up included, until an evaluation first has 95% success."""
    from sparsefly.training import build_trainer, resolve

    for preset, task in (("gpu_ppo", "plume"), ("gpu_lstm_ppo", "plume_memory")):
        line = [f"agent={preset}", f"env={task}", "seed=40", f"device={scale.device}"]
        config, found = resolve([*line, *scale.overrides]), {"seconds_to_95": None}
        with scale.context():
            trainer = build_trainer(config)
            for stats in trainer.iterate(config["total_frames"]):
                # An evaluation is 300 plain steps, so it waits until training suggests it.
                is_last = stats.frames >= config["total_frames"]
                if is_last or (stats.iteration % 4 == 0 and (stats.success or 0) > 0.85):
                    success = trainer.evaluate(episodes=config["eval_episodes"]).success_rate
                    found |= {"success": success, "frames": stats.frames}
                    if success >= 0.95:
                        found["seconds_to_95"] = round(stats.seconds, 1)
                        break
        yield {"preset": preset, "task": task} | found | served(trainer)


def products(scale: Scale) -> Rows:
    """Milliseconds for a product through an LSTM, at first and once an operator is replayed."""
    import torch
    from fisher import StockPolicy, double_backward, milliseconds, workload

    from sparsefly.agents import Fisher

    for steps, envs in scale.sequences:
        actor, batch, vector = workload("lstm", steps, envs, scale.device)
        model = StockPolicy("lstm", actor, batch["observation"].transpose(0, 1).contiguous())
        with torch.backends.cudnn.flags(enabled=False):
            stock = double_backward(model)
        with scale.context():
            own, built_in = Fisher(model, model), Fisher.of_actor(actor, batch)
            times = milliseconds([stock, built_in.__matmul__, own.__matmul__], vector, 5)
            milliseconds([own.__matmul__], vector, 30)  # past its capture
            times += milliseconds([own.__matmul__], vector, 11)
            error = ((own @ vector - stock(vector)).norm() / stock(vector).norm()).item()
        names = "double_backward_ms", "built_in_ms", "nn_lstm_first_ms", "nn_lstm_replayed_ms"
        rounded = {name: round(ms, 2) for name, ms in zip(names, times, strict=True)}
        yield {"steps": steps, "envs": envs, **rounded, "relative_difference": error}


def lifecycle(scale: Scale) -> Rows:
    """Pruning by Fisher with refitting, resuming and export; and the memory of a long run."""
    import torch

    from sparsefly.training import cli, export_policy

    small = "env=hover total_frames=131072 frames_per_batch=8192 env.num_envs=128 eval_episodes=16"
    pruned = "agent=sparse_ppo pruning.by=fisher pruning.refit=true pruning.interval=0.25"
    settings = [*f"{small} {pruned} device={scale.device}".split(), *scale.overrides]
    more = f"total_frames={192 if scale.is_rehearsal else 196608}"
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        for step, line in {
            "prune": ["train", *settings, "tracking.enabled=false", f"run_dir={run}"],
            "resume": ["train", f"resume={run}", more],
            "export": ["export", str(run), "--format", "torch"],
        }.items():
            with nullcontext() if step == "export" else scale.context():
                status = cli.main(line)
            summary = json.loads((run / "summary.json").read_text("utf-8"))
            shown = "frames", "actor_sparsity", "eval_return", "device", "backend", "backend_notes"
            yield {"step": step, "passed": status == 0} | {key: summary[key] for key in shown}

    with scale.context():
        trainer = plume_trainer(False, scale.envs[0], scale.steps, scale.device, "auto")
        held = psutil.Process().memory_info if scale.is_rehearsal else None
        sizes = [
            held().rss if held else torch.cuda.memory_reserved()
            for _ in trainer.iterate(scale.long_run * trainer.frames_per_iteration)
        ]
    megabytes = {n + 1: round(sizes[n] / 1e6) for n in (_START, len(sizes) - 1)}
    yield {"step": "memory", "reserved_megabytes_by_iteration": megabytes} | served(trainer)
    with tempfile.TemporaryDirectory() as folder:
        export_policy(trainer.agent.actor, folder, format="torch")
        yield {"step": "export from the device", "files": os.listdir(folder)}


def tests(scale: Scale) -> Rows:
    """`pytest -m cuda`. A failure is written at once, in case the time runs out."""
    chosen = ["-m", "cuda", "-n", str(min(os.cpu_count() or 1, 8)), "tests"]
    if scale.is_rehearsal:
        chosen = ["-k", "replays_go_on", "tests/agents/backends/cuda/test_tape.py"]
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--disable-warnings", *chosen]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        passed, lines = 0, []
        for line in process.stdout or ():
            lines.append(line)
            passed += " PASSED " in line
            if " FAILED " in line or " ERROR " in line:
                yield {"passed": False, "test": line.strip()}
            elif " PASSED " in line and passed % 20 == 0:
                yield {"passed_so_far": passed}
    report = "".join(lines).partition("= FAILURES =")[2][-20_000:]
    yield {"passed": process.returncode == 0, "summary": lines[-1].strip("= \n"), "report": report}


def machine(scale: Scale) -> Rows:
    import torch

    from sparsefly.training.runs.provenance import provenance

    with chdir(ROOT):
        made_with = provenance()
    yield {
        "card": "none: a rehearsal" if scale.is_rehearsal else torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        **made_with["versions"],
        "git": made_with["git"],
    }


# With the seconds that each is sure to get, 460 in all. What one leaves over goes to the next.
SECTIONS: dict[str, tuple[Callable[[Scale], Rows], int]] = {
    "machine": (machine, 45),  # the first import of torch with CUDA reads gigabytes
    "speed": (speed, 100),
    "learning": (learning, 70),
    "fisher": (products, 30),
    "lifecycle": (lifecycle, 55),
    "tests": (tests, 120),
    "baselines": (baselines, 40),
}


def write(path: Path, section: str, row: dict[str, Any]) -> None:
    line = json.dumps({"section": section} | row)
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
    print(line, flush=True)


def run_here(section: str, scale: Scale, output: Path) -> bool:
    if scale.is_rehearsal:
        from sparsefly.envs import episodes

        episodes._STEPS_PER_POOL = scale.steps  # so that such short rollouts are all alike
    has_passed = True
    for row in SECTIONS[section][0](scale):
        write(output, section, row)
        has_passed &= row.get("passed", True)
    return has_passed


def run_apart(section: str, flags: list[str], seconds: float | None) -> str | None:
    """What went wrong, if anything."""
    command = [sys.executable, __file__, section, "--here", *flags]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        process = psutil.Popen(command, stderr=errors)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            return f"it ran out of its {seconds:.0f} s"
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in (*process.children(recursive=True), process):
                    each.kill()
        errors.seek(0)
        return f"it ended with status {status}: {errors.read()[-4000:]}" if status else None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--output", type=Path, help="by default gpu.jsonl, or rehearsal.jsonl")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--here", action="store_true", help="in this process, with no time limit")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"unknown section {min(unknown)!r}: choose from {', '.join(SECTIONS)}")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    options.output = options.output or Path("rehearsal.jsonl" if options.rehearse else "gpu.jsonl")
    if options.here:
        run = partial(
            run_here, scale=REHEARSAL if options.rehearse else Scale(), output=options.output
        )
        return int(not all([*map(run, options.sections or SECTIONS)]))

    names = list(dict.fromkeys(["machine", *(options.sections or SECTIONS)]))
    flags = ["--output", str(options.output), *["--rehearse"] * options.rehearse]
    end, failures = time.monotonic() + sum(seconds for _, seconds in SECTIONS.values()), 0
    for index, name in enumerate(names):
        left = end - time.monotonic() - sum(SECTIONS[later][1] for later in names[index + 1 :])
        if problem := run_apart(name, flags, None if options.rehearse else max(left, 1)):
            write(options.output, name, {"passed": False, "problem": problem})
            failures += 1
            if name == "machine" and "ran out" not in problem:
                print("This needs a GPU. Without one, try --rehearse", file=sys.stderr)
                break
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

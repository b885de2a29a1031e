"""What delay costs: time added to a 64 x 64 network's training step, and memory over a long run.

python benchmarks/delay_overhead.py time
python benchmarks/delay_overhead.py memory [--tool DelayedOptimizer] [--steps 100000]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, Adam, Optimizer

from sparsefly.agents import DelayedOptimizer, LateFeedback, StepLearner

DELAY = 4
TIMED_BATCH, LONG_RUN_BATCH = 64, 4  # a small batch keeps the long run short
Step = Callable[[], object]
MakeOptimizer = Callable[[Iterable[Tensor]], Optimizer]
FUSED_ADAM = partial(Adam, fused=True)


def task(batch: int) -> tuple[nn.Sequential, Tensor, Tensor]:
    torch.manual_seed(0)
    layers = nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
    return nn.Sequential(*layers), torch.randn(batch, 17), torch.randn(batch, 6)


def training_step(
    batch: int, make: MakeOptimizer, delay: int | None, compensation: float = 0.0
) -> Step:
    model, x, target = task(batch)
    optimizer = make(model.parameters())
    if delay is not None:
        optimizer = DelayedOptimizer(optimizer, delay, compensation=compensation)

    def step() -> None:
        optimizer.zero_grad()
        mse_loss(model(x), target).backward()
        optimizer.step()

    return step


def late_feedback_step() -> Step:
    model, x, target = task(LONG_RUN_BATCH)
    optimizer, feedback = FUSED_ADAM(model.parameters()), LateFeedback(model)

    def step() -> None:
        _, ticket = feedback.predict(x)
        if ticket >= DELAY:
            optimizer.zero_grad()
            feedback.settle(ticket - DELAY, partial(mse_loss, target=target))
            optimizer.step()

    return step


def step_learner_step() -> Step:
    model, x, _ = task(LONG_RUN_BATCH)
    parts = model[:4], model[4:]
    learner = StepLearner(
        lambda previous, current: (model(previous["x"]) - model(current["x"]) - 1).square().sum(1),
        [DelayedOptimizer(FUSED_ADAM(part.parameters()), DELAY) for part in parts],
        max_grad_norm=1.0,
    )
    learner.start({"x": x})
    return lambda: learner.step({"x": torch.randn_like(x)}, done=torch.rand(len(x)) < 0.1)


TOOLS = {
    "DelayedOptimizer": partial(training_step, LONG_RUN_BATCH, FUSED_ADAM, DELAY),
    "LateFeedback": late_feedback_step,
    "StepLearner": step_learner_step,
}


def seconds_per_step(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - start) / repeats


def report_time() -> None:
    print(f"| Optimiser | Plain step | Delay 0 | Delay {DELAY} | Delay 64 | Compensated |")
    print("|---" * 6 + "|")
    for name, make in {"Adam": Adam, "fused Adam": FUSED_ADAM, "SGD": SGD}.items():
        variants = (None, 0.0), (0, 0.0), (DELAY, 0.0), (64, 0.0), (DELAY, 1.0)
        steps = [training_step(TIMED_BATCH, make, *variant) for variant in variants]
        for step in steps:
            seconds_per_step(step, 100)  # also fills the queue
        # Short interleaved rounds, so that a slow spell of the machine hits all variants alike.
        rounds = [[seconds_per_step(step, 40) for step in steps] for _ in range(40)]
        plain = statistics.median(times[0] for times in rounds)
        added = [statistics.median(t[i] / t[0] - 1 for t in rounds) for i in range(1, len(steps))]
        print(f"| {name} | {plain * 1e6:.0f} µs | {' | '.join(f'{a:+.1%}' for a in added)} |")


def report_memory(tool: str, steps: int) -> None:
    step, process, resident = TOOLS[tool](), psutil.Process(), []
    for _ in range(10):
        seconds_per_step(step, max(steps // 10, 1))
        resident.append(process.memory_info().rss / 2**20)
    print(f"{tool}, MiB after each tenth of {steps:,} steps:", *(f"{r:.1f}" for r in resident))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--tool", choices=TOOLS, help="for memory; all three if left out")
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if arguments.measure == "time":
        report_time()
    else:
        for tool in [arguments.tool] if arguments.tool else TOOLS:
            report_memory(tool, arguments.steps)

"""Times forward plus backward of sparse networks and layers against masked dense ones.

python benchmarks/sparse_layer.py [--threads 1 2] [--parts network grid] [--seconds 3]
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from sparsefly.agents import SparseLinear, SparseSequential, apply_masks, set_execution

WIDTH = 1024
SHAPES = [(64, 64), (192, 192), (256, 256), (512, 512), (1024, 1024), (32, 1024), (1024, 32)]
SPARSITIES = [0.5, 0.7, 0.8, 0.9, 0.99]
BATCHES = [1, 16, 256, 1024]


def masked_pair(outputs: int, inputs: int, sparsity: float) -> tuple[nn.Module, nn.Module]:
    """One masked layer twice: forced to run dense, and left to choose."""
    mask = torch.randperm(outputs * inputs) >= round(sparsity * outputs * inputs)
    chain = nn.Sequential(nn.Linear(inputs, outputs))  # as it lies in a network
    auto = apply_masks(chain, {"0.weight": mask.view(outputs, inputs)})[0]
    dense = copy.deepcopy(auto)
    set_execution(dense, "dense")
    return dense, auto


def training_step(layer: nn.Module, batch: int, shape: tuple[int, int]) -> Callable[[], None]:
    """Finds the gradients of the weights, the bias and the input."""
    x = torch.randn(batch, shape[1], requires_grad=True)
    grad = torch.randn(batch, shape[0])
    leaves = [x, *layer.parameters()]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        layer(x).backward(grad)

    return step


def seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def timings(
    layers: list[nn.Module], batch: int, shape: tuple[int, int], *, burst: int, span: float
) -> np.ndarray:
    """Seconds a step, as [round, layer]. Layers take turns, to share the machine's noise."""
    steps = [training_step(layer, batch, shape) for layer in layers]
    for step in steps:
        step()
    rounds, end = [], time.perf_counter() + span
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append([np.median([seconds(step) for _ in range(burst)]) for step in steps])
    return np.array(rounds)


def networks(sparsity: float, activation: type[nn.Module]) -> list[nn.Module]:
    """Masked dense, then masks and edge lists in a `Sequential`, then in a `SparseSequential`."""
    dense, masked = zip(*(masked_pair(WIDTH, WIDTH, sparsity) for _ in range(3)), strict=True)
    listed = []
    for layer in masked:
        outputs, inputs = layer.weight_mask.nonzero(as_tuple=True)
        listed.append(SparseLinear(WIDTH, WIDTH, inputs=inputs, outputs=outputs))
    own = [
        nn.Sequential(a, activation(), b, activation(), c) for a, b, c in (dense, masked, listed)
    ]
    return own + [SparseSequential(*copy.deepcopy(layers)) for layers in own[1:]]


def show_network(span: float) -> None:
    print(f"Three layers of {WIDTH} × {WIDTH}, batch 256")
    print(f"{'':32}{'nn.Sequential':^36}{'SparseSequential':^36}")
    print(f"{'sparsity':>14}{'masked dense':>18}" + f"{'masks':>18}{'edge lists':>18}" * 2)
    for activation, sparsity in itertools.product((nn.ReLU, nn.Tanh), (0.9, 0.99)):
        times = timings(networks(sparsity, activation), 256, (WIDTH, WIDTH), burst=5, span=span)
        base, *others = np.median(times, axis=0)
        gains = np.median(times[:, :1] / times[:, 1:], axis=0)
        cells = "".join(f"{1e3 * t:9.2f} ms{g:5.1f}×" for t, g in zip(others, gains, strict=True))
        print(f"{activation.__name__:6}{sparsity:8.0%}{1e3 * base:15.2f} ms{cells}", flush=True)


def show_grid() -> None:
    print("Time of the automatic choice over that of masked dense (* ran sparse; target 1.10)")
    print(f"{'layer':>11} {'batch':>5}" + "".join(f"{s:7.0%} " for s in SPARSITIES))
    worst = 0.0
    for shape, batch in itertools.product(SHAPES, BATCHES):
        cells = ""
        for sparsity in SPARSITIES:
            dense, auto = masked_pair(*shape, sparsity)
            base, chosen = timings([dense, auto], batch, shape, burst=1, span=0.08).T
            ratio = np.median(chosen / base)
            worst = max(worst, ratio)
            cells += f"{ratio:7.2f}{' ' if auto.sparse_pattern(batch) is None else '*'}"
        print(f"{shape[0]:4} × {shape[1]:4} {batch:5}{cells}")
    print(f"worst: {worst:.2f}")


def main() -> None:
    parts = {"network": lambda: show_network(options.seconds), "grid": show_grid}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--parts", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--seconds", type=float, default=3, help="for each row of the networks")
    options = parser.parse_args()
    for threads, part in itertools.product(options.threads, options.parts):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        print(f"\nThreads: {threads}")
        parts[part]()


if __name__ == "__main__":
    main()

"""The settings on which training speed is compared."""

from typing import NamedTuple


class Workload(NamedTuple):
    env: str
    envs: int
    steps: int
    minibatch: int
    epochs: int
    algorithm: str = "ppo"  # or "trpo", "lstm_ppo" or "lstm_trpo"
    width: int = 64
    sparsity: float = 0.0

    @property
    def frames(self) -> int:
        return self.envs * self.steps


WORKLOADS = {
    "plume": Workload("plume", 16, 512, 2048, 2),
    "wide": Workload("plume", 256, 32, 2048, 2, width=1024, sparsity=0.95),
    "A": Workload("HalfCheetah-v5", 1, 2048, 64, 10),
    "B": Workload("HalfCheetah-v5", 16, 128, 512, 10),
    "C": Workload("CartPole-v1", 64, 64, 1024, 4),
    "D": Workload("HalfCheetah-v5", 16, 128, 128, 10, "trpo"),
    "E": Workload("CartPole-v1", 64, 64, 1024, 4, "lstm_ppo"),
    "F": Workload("CartPole-v1", 4, 128, 128, 4),
    "G": Workload("CartPole-v1", 1024, 64, 8192, 2),
    "memory": Workload("plume_memory", 128, 64, 2048, 2, "lstm_trpo"),
}
_SIZES = {"plume": (9, 2), "CartPole-v1": (4, 2), "HalfCheetah-v5": (17, 6)}  # inputs, outputs


def multiply_adds(load: Workload) -> float:
    """Of PPO's matrix products for one frame: a pass to act or to value it, and three an epoch."""
    (inputs, outputs), width = _SIZES[load.env], load.width
    hidden = inputs * width + width**2
    if load.algorithm.startswith("lstm"):
        hidden = 4 * hidden + 2 * width**2
    return (2 * hidden + width * (outputs + 1)) * (1 + 3 * load.epochs) * (1 - load.sparsity)

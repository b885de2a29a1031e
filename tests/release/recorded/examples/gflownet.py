"""A GFlowNet on a grid, whose representation and policy optimisers step inside the rollout."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sparsefly.agents import StepLearner

SIZE, STOP = 6, 2  # a walk starts at (0, 0), and goes down, goes right or stops
MOVES = torch.tensor([[1, 0], [0, 1], [0, 0]])
EDGE = torch.linspace(-1, 1, SIZE).square()
REWARD = 0.1 + 2 * EDGE.outer(EDGE)  # a peak in each corner; walks should stop in proportion


class GFlowNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.representation = nn.Sequential(nn.Linear(2 * SIZE, 64), nn.ReLU())
        self.policy = nn.Linear(64, 4)

    def forward(self, cell: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities of the three actions, and the log of the flow through the cell."""
        output = self.policy(self.representation(torch.eye(SIZE)[cell].flatten(1)))
        off_grid = (cell[:, None] + MOVES >= SIZE).any(-1)
        return output[:, :3].masked_fill(off_grid, -torch.inf).log_softmax(-1), output[:, 3]

    def detailed_balance(self, previous: dict[str, Tensor], current: dict[str, Tensor]) -> Tensor:
        """F(s) P(s'|s) = F(s') / parents(s') for a move, and F(s) P(stop|s) = R(s) for a stop."""
        cell, action = current["cell"], current["action"]
        log_probs, log_flow = self(previous["cell"])  # the previous step, with its gradient
        sent = log_flow + log_probs.gather(1, action[:, None])[:, 0]
        received = self(cell)[1] - (cell > 0).sum(-1).clamp(min=1).log()
        return (sent - torch.where(action == STOP, REWARD[cell.unbind(1)].log(), received)) ** 2


def walk(model: GFlowNet, cell: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields cells and the actions that led there. A walk that has stopped stays stopped."""
    stopped = torch.zeros(len(cell), dtype=torch.bool)
    while not stopped.all():
        with torch.no_grad():
            action = model(cell)[0].exp().multinomial(1)[:, 0].masked_fill(stopped, STOP)
        cell, stopped = cell + MOVES[action], action == STOP
        yield cell, action


def main(seed: int = 0, rollouts: int = 150, samples: int = 20_000) -> Tensor:
    torch.manual_seed(seed)
    model = GFlowNet()
    optimizers = [torch.optim.Adam(part.parameters(), lr=5e-3) for part in model.children()]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, rollouts) for o in optimizers]
    learner = StepLearner(model.detailed_balance, optimizers, max_grad_norm=1.0)
    origin = torch.zeros(64, 2, dtype=torch.long)
    for _ in range(rollouts):
        learner.start({"cell": origin})
        for cell, action in walk(model, origin):
            learner.step({"cell": cell, "action": action}, done=action == STOP)
        for schedule in schedules:
            schedule.step()

    *_, (ends, _) = walk(model, torch.zeros(samples, 2, dtype=torch.long))
    shares = (ends[:, 0] * SIZE + ends[:, 1]).bincount(minlength=SIZE**2).view(SIZE, SIZE) / samples
    print(
        f"total variation from the target: {(shares - REWARD / REWARD.sum()).abs().sum() / 2:.3f}"
    )
    return shares


if __name__ == "__main__":
    main()

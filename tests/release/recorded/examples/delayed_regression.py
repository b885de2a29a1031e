"""Online regression with a stochastic model that answers at once but learns DELAY steps late."""

from collections import deque
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from sparsefly.agents import DelayedOptimizer, LateFeedback

DELAY, STEPS, BATCH = 5, 600, 32


class NoisyRegressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
        self.log_std = nn.Parameter(torch.tensor(-1.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(x) + self.log_std.exp() * torch.randn_like(x)


def observe() -> tuple[Tensor, Tensor]:
    x = 6 * torch.rand(BATCH, 1) - 3
    return x, x.sin()


def late_updates(model: nn.Module) -> list[float]:
    """The target is known at once, but its gradient may be applied only DELAY steps later."""
    optimizer = DelayedOptimizer(torch.optim.Adam(model.parameters(), lr=5e-3), delay=DELAY)
    errors = []
    for _ in range(STEPS):
        x, target = observe()
        loss = mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors.append(loss.item())
    optimizer.flush()
    return errors


def late_targets(model: nn.Module) -> list[float]:
    """The target itself arrives DELAY steps after the answer."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    feedback = LateFeedback(model, max_open=DELAY + 1)
    in_transit, errors = deque(), []
    for _ in range(STEPS):
        x, target = observe()
        answer, ticket = feedback.predict(x)
        in_transit.append((ticket, target))
        errors.append(mse_loss(answer, target).item())
        if len(in_transit) > DELAY:
            ticket, target = in_transit.popleft()
            optimizer.zero_grad()
            feedback.settle(ticket, partial(mse_loss, target=target))
            optimizer.step()
    return errors


def main() -> list[list[float]]:
    """Both loops follow w[t+1] = update(w[t], g[t - DELAY]), so their errors are the same."""
    curves = []
    for train in (late_updates, late_targets):
        torch.manual_seed(0)
        errors = train(NoisyRegressor())
        print(f"{train.__name__}: squared error {errors[0]:.3f} -> {sum(errors[-50:]) / 50:.3f}")
        curves.append(errors)
    return curves


if __name__ == "__main__":
    main()

"""A natural gradient through an unmodified `nn.LSTM` with a state-dependent σ, on any device.

The policy sees a cue on the first of eight steps, and is rewarded for repeating it on the last.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from sparsefly.agents import TrustRegion


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 16), nn.Linear(16, 2)

    def forward(self, sequences: Tensor) -> Normal:
        mean, log_std = self.head(self.lstm(sequences)[0][-1]).unbind(-1)
        return Normal(mean, log_std.exp(), validate_args=False)  # validation would wait for a GPU


def improve(policy: Policy, region: TrustRegion, device: str) -> float:
    """Take one step on fresh episodes, and return their mean reward."""
    sequences = torch.zeros(8, 256, 1, device=device)
    cue = sequences[0, :, 0].normal_()
    with torch.no_grad():
        old = policy(sequences)
        action = old.sample()
        reward = -(action - cue).square()
    advantage = (reward - reward.mean()) / reward.std()

    def surrogate(new: Distribution) -> Tensor:
        return ((new.log_prob(action) - old.log_prob(action)).exp() * advantage).mean()

    step = region.step(policy, lambda: policy(sequences), surrogate)
    if not step.accepted:
        print(f"step refused: {step.reason}")
    return reward.mean().item()


def main() -> list[float]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy, region = Policy().to(device), TrustRegion(max_kl=0.05, damping=1e-4)
    rewards = [improve(policy, region, device) for _ in range(40)]
    print(f"on {device}, the mean reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}")
    return rewards


if __name__ == "__main__":
    main()

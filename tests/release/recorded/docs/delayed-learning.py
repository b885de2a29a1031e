import torch
from torch import nn

from sparsefly.agents import DelayedOptimizer, LateFeedback, StepLearner

model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))
optimizer = DelayedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01), delay=3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
for _ in range(10):
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
assert optimizer.pending == 3
optimizer.flush()  # applies the three waiting gradients, oldest first

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
feedback = LateFeedback(model, max_open=8)
answers = [feedback.predict(torch.randn(8, 4)) for _ in range(3)]
for answer, ticket in reversed(answers):
    target = torch.zeros(8, 1)  # known only now
    optimizer.zero_grad()
    feedback.settle(ticket, lambda output: (output - target).square().mean())
    optimizer.step()
assert feedback.open_tickets == []

encoder, head = nn.Sequential(nn.Linear(4, 16), nn.Tanh()), nn.Linear(16, 1)


def bellman_residual(previous, current):
    before, after = (head(encoder(step["observation"]))[:, 0] for step in (previous, current))
    return (current["reward"] + 0.99 * after * ~current["terminated"] - before).square()


optimizers = [
    DelayedOptimizer(torch.optim.Adam(encoder.parameters()), delay=2),
    torch.optim.Adam(head.parameters()),
]
learner = StepLearner(bellman_residual, optimizers, max_grad_norm=[1.0, 0.5])
learner.start({"observation": torch.randn(8, 4)})
for _ in range(10):
    terminated, truncated = torch.rand(2, 8) < 0.1  # random stand-ins for an env's outputs
    stats = learner.step(
        {"observation": torch.randn(8, 4), "reward": torch.ones(8), "terminated": terminated},
        done=terminated | truncated,
        restart={"observation": torch.randn(8, 4)},
    )
print(stats.losses, stats.grad_norms)

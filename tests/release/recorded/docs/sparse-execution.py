import torch
from torch import nn

from sparsefly.agents import SparseLinear, apply_masks, load_masks, set_execution

model = nn.Sequential(nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4))
apply_masks(model, {"0.weight": torch.rand(512, 512) < 0.05})
x = torch.randn(64, 512)
sparse = model(x)

set_execution(model, "dense")
assert torch.allclose(model(x), sparse, atol=1e-5)

layer = SparseLinear(140_000, 140_000, inputs=[5, 70_000, 9], outputs=[0, 0, 139_999])
optimizer = torch.optim.Adam(layer.parameters())
layer(torch.randn(2, 140_000)).square().sum().backward()
optimizer.step()
assert layer.values.grad.shape == (3,)

import numpy as np

np.savez("masks.npz", **{"2.weight": np.eye(4, 512)})
apply_masks(model, load_masks("masks.npz"))

np.savetxt("head.csv", np.eye(4, 512), delimiter=",")
apply_masks(model, {"2.weight": load_masks("head.csv")})

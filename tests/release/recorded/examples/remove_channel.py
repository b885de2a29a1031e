"""Removes channels from a U-Net in the middle of training, and goes on with the same optimiser."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparsefly.agents import remove_units


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x)))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enc = Block(1, 8)
        self.middle = Block(8, 16)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.dec = Block(16, 8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.enc(x)
        up = self.up(self.middle(F.max_pool2d(skip, 2)))
        return self.head(self.dec(torch.cat([up, skip], dim=1)))


torch.manual_seed(0)
images = torch.randn(8, 1, 16, 16)
blurred = F.avg_pool2d(images, 3, stride=1, padding=1)
model = UNet()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

losses = []
for step in range(40):
    if step == 20:
        remove_units(model, "enc.conv", [3, 7], example_inputs=images[:1], optimizers=[optimizer])
    loss = F.mse_loss(model(images), blurred)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

print(model.enc.conv, model.enc.norm, model.middle.conv, model.dec.conv, sep="\n")
print(f"loss: {losses[19]:.4f} before the cut, {losses[20]:.4f} after, {losses[-1]:.4f} at the end")

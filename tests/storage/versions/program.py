"""The program whose reports are kept in each version of the format. Do not edit it."""

import torch
from torch import nn


class Distance(nn.Module):
    def forward(self, a, b):
        return torch.sqrt(((a - b) ** 2).sum())


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 2))
distance = Distance()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    x = torch.tensor([[1.0, float(step)]])
    y = torch.tensor([[1.0, 3.0]]) if step == 3 else -x
    optimizer.zero_grad()
    distance(model(x), model(y)).backward()
    optimizer.step()

"""A short training program, for any way to make weights and inputs."""

import torch
from torch import nn


def train(make, trains=True, steps=3, wraps_inputs=False):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
    for linear in (layer.linear1, layer.linear2):
        linear.weight = nn.Parameter(make(linear.weight.detach()), trains)
    optimizer = torch.optim.AdamW([p for p in layer.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(steps):
        inputs = torch.randn(2, 5, 16)
        loss = layer(make(inputs) if wraps_inputs else inputs).sin().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.item())
    return losses


def edit(make):
    """Views, writes and everyday operators."""
    torch.manual_seed(0)
    x, y, p = make(torch.randn(4, 8)), make(torch.randn(4, 8)), torch.randn(4, 8)
    results = [torch.add(x, y, alpha=2), x @ p.T, torch.cat([x, y]).sum(0), x.max(1).values]
    x.mul_(2).sub_(p, alpha=0.5)
    x[1] = 0.5
    x[2, 3] = 1e-3
    x.t()[0].add_(1)
    x[:2].copy_(y[2:])
    x[:2].add_(x[2:])
    p.add_(x)
    with torch.inference_mode():
        results += [x @ p.T, x.reshape(-1).softmax(0)]
    with torch.autocast("cpu"):
        results += [nn.functional.linear(p, x)]
    return [result.tolist() for result in (*results, x, p, x.double().sort().values)]

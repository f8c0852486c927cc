"""What the trainers share."""

import torch


def descend(network: torch.nn.Module, batch: torch.Tensor) -> None:
    """One step of an autoencoder. torch.optim takes the emulator minutes to import."""
    network.zero_grad()
    (network(batch) - batch).square().mean().backward()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter -= 0.01 * parameter.grad

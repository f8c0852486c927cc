"""Trains a small convolutional network on CPUs, for ever, alone or as a rank of torchrun.

Usage: cpu_trainer.py THREADS
"""

import os
import sys

import torch
import torch.distributed

import progress
from training import descend

CHANNELS = 8


def main() -> None:
    threads = int(sys.argv[1])
    torch.set_num_threads(threads)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
    )
    batch = torch.rand(2 * threads, CHANNELS, 12, 12)
    rank = os.environ.get("RANK")
    if rank:
        torch.distributed.init_process_group("gloo")

    def step() -> float:
        descend(network, batch)
        if rank:
            weights = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
            torch.distributed.all_reduce(weights)
            weights /= torch.distributed.get_world_size()
            torch.nn.utils.vector_to_parameters(weights, network.parameters())
        return 0

    progress.repeat(step, logs=rank in (None, "0"))


if __name__ == "__main__":
    main()

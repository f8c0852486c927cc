"""A PyTorch trainer fed by DataLoader workers, for ever."""

import argparse
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import progress
from training import descend

FEATURES = 64
PIXELS = 1 << 16
PASSES = 8
BATCH = 4


class Noise(Dataset[torch.Tensor]):
    """Each sample costs some milliseconds, as decoding an image would.

    The work is floating point, since that takes the most guest time for the least of the host's.
    """

    def __init__(self) -> None:
        self.image = torch.rand(PIXELS)

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> torch.Tensor:
        pixels = self.image.clone()
        for _ in range(PASSES):
            pixels.mul_(0.5).add_(self.image)
        return pixels[:FEATURES]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--accelerator-ms", type=float, help="step on CUDA, or without it wait this long"
    )
    options = parser.parse_args()
    on_cuda = bool(options.accelerator_ms) and torch.cuda.is_available()
    is_modelled = bool(options.accelerator_ms) and not on_cuda
    if is_modelled:
        Path("/run/load/modelled").touch()

    torch.set_num_threads(1)
    # Forking spares the emulator a second import of torch.
    batches = iter(
        DataLoader(Noise(), BATCH, num_workers=options.workers, multiprocessing_context="fork")
    )
    device = "cuda" if on_cuda else "cpu"
    network = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 256), torch.nn.ReLU(), torch.nn.Linear(256, FEATURES)
    ).to(device)

    def step() -> float:
        batch = next(batches)
        if is_modelled:
            time.sleep(options.accelerator_ms / 1000)
            return float(options.accelerator_ms / 1000)
        began = time.monotonic()
        descend(network, batch.to(device))
        if not on_cuda:
            return 0
        torch.cuda.synchronize()
        return time.monotonic() - began

    progress.repeat(step)


if __name__ == "__main__":
    main()

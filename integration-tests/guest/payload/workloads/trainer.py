"""A PyTorch trainer with two DataLoader workers, for ever.

The number of steps so far is the size of /run/load/progress.
"""

import torch
from torch.utils.data import DataLoader, Dataset

FEATURES = 64


class Noise(Dataset[torch.Tensor]):
    """Each sample costs some milliseconds, as decoding an image would."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.rand(FEATURES * 64).sort().values[::64]


def main() -> None:
    torch.set_num_threads(1)
    network = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 256), torch.nn.ReLU(), torch.nn.Linear(256, FEATURES)
    )
    with open("/run/load/progress", "wb", buffering=0) as progress:
        # Forking spares the emulator a second import of torch.
        loader = DataLoader(Noise(), 16, num_workers=2, multiprocessing_context="fork")
        for batch in loader:
            network.zero_grad()
            (network(batch) - batch).square().mean().backward()
            with torch.no_grad():
                for parameter in network.parameters():
                    parameter -= 0.01 * parameter.grad
            progress.write(b".")


if __name__ == "__main__":
    main()

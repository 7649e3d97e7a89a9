"""Seeded randomness that preserves the caller's generator states."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive_seed(seed: int, *purpose: object) -> int:
    """An independent seed for each `purpose`. Stored runs resume only while the arguments stay the same."""
    return random.Random(repr((seed, *purpose))).getrandbits(63)


def make_permutation(count: int, seed: int) -> np.ndarray:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


@contextlib.contextmanager
def fork_seeded_rng(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators, which user models and datasets draw from, and restore them on exit."""
    gpus = [torch.device(device)] if torch.device(device).type == "cuda" else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

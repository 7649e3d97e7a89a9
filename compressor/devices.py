"""Resolves the `--device` option."""

import torch


def resolve_device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    available = [
        "cpu",
        *(["cuda"] * torch.cuda.is_available()),
        *(f"cuda:{i}" for i in range(torch.cuda.device_count())),
    ]
    if str(name) not in available:
        raise ValueError(f"there is no device {name} here; use one of auto, {', '.join(available)}")
    return str(name)

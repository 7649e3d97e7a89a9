"""Lottery tickets by iterative magnitude pruning (Frankle and Carbin, 2019).

Rewinding follows Frankle et al. (2019) and Renda et al. (2020).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

StateDict = dict[str, Tensor]
Masks = dict[str, Tensor]
"""True at the unpruned weights, by weight name."""

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MIN_RELATIVE_DENSITY = 0.1  # Against layer collapse: no layer falls below this fraction of the model's density.


@dataclass(frozen=True)
class PruningConfig:
    """The pruning target and rate. The field names are stored in `run.json`.

    Attributes:
        sparsity: The final fraction of prunable weights that are zero.
        rate: The fraction of a linear layer's remaining weights that a round removes.
        conv_rate, output_rate: The rates of convolutions and of the last layer, as multiples of `rate`. Under a global
            scope all layers share one threshold, and only a rate of zero has an effect.
        scope: `global` or `layer`.
    """

    sparsity: float
    one_shot: bool = False
    scope: str = "global"
    rate: float = 0.2
    conv_rate: float = 1.0
    output_rate: float = 1.0


class MagnitudePruner:
    """Prunes and rewinds `model` in place, round by round. The caller trains it.

    Args:
        rewind_step: The step of round 0 whose state each later round starts from, or None to keep the trained weights.
        masks: The model's existing masks.
    """

    def __init__(
        self, model: nn.Module, config: PruningConfig, rewind_step: int | None, masks: Mapping[str, Tensor]
    ) -> None:
        self.model, self._config, self._rewind_step = model, config, rewind_step
        self._weights, convolutions = find_prunable_weights(model)
        if not self._weights:
            raise ValueError("the model has no trainable Linear or convolution weight to prune")
        self._rates = {name: config.conv_rate if name in convolutions else 1.0 for name in self._weights}
        self._rates[next(reversed(self._rates))] = config.output_rate
        multipliers = {
            name: float(bool(rate)) if config.scope == "global" else rate for name, rate in self._rates.items()
        }
        self._keep_rates = {name: 1 - config.rate * multiplier for name, multiplier in multipliers.items()}
        self.round, self.step = 0, 0
        self.rewind_state: StateDict | None = copy_state_dict(model) if rewind_step == 0 else None
        self.set_masks({n: masks.get(n, torch.ones(w.shape, dtype=torch.bool)) for n, w in self._weights.items()})
        self._initial_depth = self._find_depth(self.remaining)
        self._final_depth = self._find_depth(1 - config.sparsity)
        if self._final_depth <= self._initial_depth:
            raise ValueError(f"{1 - self.remaining:.1%} of the weights are zero already; ask for a higher sparsity")
        self.rounds = 1 if config.one_shot else math.ceil(self._final_depth - self._initial_depth - 1e-2) or 1
        """The number of rounds after round 0."""

    @property
    def remaining(self) -> float:
        return sum(int(mask.sum()) for mask in self.masks.values()) / sum(map(torch.numel, self.masks.values()))

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        self.masks = {name: mask.cpu() for name, mask in masks.items()}
        self._enforce_masks = MaskEnforcer(self.model, masks)
        self._enforce_masks()

    def after_step(self) -> None:
        """Reapply the masks. Call it after each optimizer step, since momentum would revive pruned weights."""
        self._enforce_masks()
        self.step += 1
        if self.round == 0 and self.step == self._rewind_step:
            self.rewind_state = copy_state_dict(self.model)

    def next_round(self) -> None:
        """Prune by the magnitudes of the trained weights, then rewind."""
        if self._rewind_step is not None and self.rewind_state is None:
            raise ValueError(f"round 0 took {self.step} steps, so there is no step {self._rewind_step} to rewind to")
        self.round += 1
        masks = self._compute_masks(
            self._initial_depth + (self._final_depth - self._initial_depth) * self.round / self.rounds
        )
        if self.rewind_state is not None:
            self.model.load_state_dict(self.rewind_state)
        self.step = self._rewind_step or 0
        self.set_masks(masks)

    def _count_remaining(self, depth: float) -> dict[str, float]:
        """Each layer's remaining weight count after `depth` rounds at its full rate."""
        return {name: self._weights[name].numel() * kept**depth for name, kept in self._keep_rates.items()}

    def _find_depth(self, remaining: float) -> float:
        total = sum(self._count_remaining(0).values())
        low = 0.0
        high = 1e4
        if (min_remaining := sum(self._count_remaining(high).values()) / total) >= remaining:
            raise ValueError(
                f"{min_remaining:.2%} of the weights are in layers that are never pruned; lower the sparsity"
            )
        for _ in range(60):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if sum(self._count_remaining(middle).values()) > remaining * total else (low, middle)
            )
        return high

    def _compute_masks(self, depth: float) -> Masks:
        counts = {name: count for name, count in self._count_remaining(depth).items() if self._rates[name]}
        scores = {
            name: self._weights[name].detach().cpu().abs().where(self.masks[name], -1.0).flatten() for name in counts
        }
        scopes = [list(counts)] if self._config.scope == "global" else [[name] for name in counts]
        masks = dict(self.masks)
        for scope in scopes:
            for name in scope:
                scores[name][compute_top_k_mask(scores[name], math.ceil(_MIN_RELATIVE_DENSITY * counts[name]))] = (
                    math.inf
                )
            kept = compute_top_k_mask(
                torch.cat([scores[name] for name in scope]), int(sum(counts[name] for name in scope) + 1e-6) or 1
            )
            for name, part in zip(scope, kept.split([len(scores[name]) for name in scope]), strict=True):
                masks[name] = part.view(masks[name].shape) & masks[name]
        return masks


class MaskEnforcer:
    """A callable that zeroes the model's pruned weights."""

    def __init__(self, model: nn.Module, masks: Mapping[str, Tensor]) -> None:
        self._pairs = [(model.get_parameter(name), mask) for name, mask in masks.items() if not mask.all()]

    def __call__(self) -> None:
        for i, (weight, mask) in enumerate(self._pairs):
            if (mask.dtype, mask.device, mask.stride()) != (weight.dtype, weight.device, weight.stride()):
                self._pairs[i] = weight, mask = weight, torch.empty_like(weight).copy_(mask)
            weight.data.mul_(mask)


def find_prunable_weights(model: nn.Module) -> tuple[dict[str, nn.Parameter], set[str]]:
    """The prunable weights by name, and the names of those in convolutions. A tied weight counts once."""
    weights = {}
    convolutions = set()
    for name, parameter in model.named_parameters():
        path, _, role = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(owner, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS)) and role.endswith("weight"):
            if parameter.requires_grad:
                weights[name] = parameter
            if isinstance(owner, _CONVOLUTIONS):
                convolutions.add(name)
    return weights, convolutions


def compute_top_k_mask(scores: Tensor, count: int) -> Tensor:
    """A mask of exactly the `count` largest scores. Ties go to the lower index."""
    threshold = scores.kthvalue(max(len(scores) - count + 1, 1)).values
    above, equal = scores > threshold, scores == threshold
    return above | (equal & (equal.cumsum(0) <= count - above.sum()))


def copy_state_dict(model: nn.Module) -> StateDict:
    """A CPU copy of the whole state dict, including biases and BatchNorm statistics."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}


def permute_parameters(tensors: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Each tensor with its entries randomly permuted.

    For initial weights this is a fresh draw from the model's own initialization distribution, whatever that is.
    """
    generator = torch.Generator().manual_seed(seed)
    return {n: t.flatten()[torch.randperm(t.numel(), generator=generator)].view(t.shape) for n, t in tensors.items()}

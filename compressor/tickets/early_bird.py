"""Early-Bird tickets (You et al., 2020): BatchNorm scales reveal the important channels early in training."""

import torch
from torch import Tensor, nn

from onnxpress.compressor.tickets.module_pruning import (
    ExampleRunner,
    ModuleChannelGroup,
    find_module_groups,
    remove_channels,
)
from onnxpress.compressor.training.options import Scope

STABLE_MASK_COUNT = 5  # The paper's queue length.
_MAX_MASK_DISTANCE = 0.1  # The paper's threshold on the normalized Hamming distance.


class EarlyBirdPruner:
    """Monitors a model in training until its channel mask is stable, then returns a pruned copy.

    Args:
        sparsity: The fraction of BatchNorm channels to remove.
        l1: The coefficient of the L1 penalty on the scales.
        scope: `global` is the paper's rule: one threshold on all scales. With `layer`, a scale is relative to its
            layer's mean, since the next BatchNorm cancels any common factor, and widths stay aligned.

    Attributes:
        history: For each check, the mask over all BatchNorm channels that `draw` would have applied.
        unprunable_layers: The layers whose channels the model's structure does not allow to be removed.
    """

    def __init__(self, model: nn.Module, run_example: ExampleRunner, sparsity: float, l1: float, scope: Scope) -> None:
        self._is_global = scope == "global"
        self.model, self._run_example, self._sparsity, self._l1 = model, run_example, sparsity, l1
        self._groups, self.unprunable_layers = find_module_groups(model, run_example)
        if not self._groups:
            cause = (
                f"those of {self.unprunable_layers[0]} cannot be pruned"
                if self.unprunable_layers
                else "this model has none"
            )
            raise ValueError(f"Early-Bird removes channels that BatchNorm scales, and {cause}; use --method imp")
        names = dict.fromkeys(name for group in self._groups for name, _, _ in group.norms)
        self._scales = {name: model.get_parameter(f"{name}.weight") for name in names}
        self.history: list[Tensor] = []

    def before_step(self) -> None:
        """Add the L1 penalty's gradient. Call it between the backward pass and the optimizer step."""
        for scale in self._scales.values():
            if scale.grad is not None:
                scale.grad.add_(scale.detach().sign(), alpha=self._l1)

    def check(self) -> bool:
        """Record the current mask, and return whether it is close to each of the preceding ones."""
        kept = self.select_units()
        self.history.append(torch.cat([kept[group.root][units] for group in self._groups for *_, units in group.norms]))
        return self.is_stable

    @property
    def is_stable(self) -> bool:
        # Independent masks differ by 2p(1 - p), so at extreme sparsity the paper's threshold would accept any.
        bound = min(_MAX_MASK_DISTANCE, 0.8 * self._sparsity * (1 - self._sparsity))
        return (
            len(self.history) >= STABLE_MASK_COUNT
            and float(compute_mask_distances(self.history[-STABLE_MASK_COUNT:])[-1].max()) <= bound
        )

    def select_units(self) -> dict[str, Tensor]:
        """A mask of the units to keep in each group.

        Units compete in blocks of their group's alignment, or singly if global. Each group keeps its best block.
        """
        blocks: list[tuple[bool, float, int, ModuleChannelGroup, Tensor]] = []
        kept = {}
        for group in self._groups:
            scores = self._compute_scores(group)
            kept[group.root] = torch.zeros(group.unit_count, dtype=torch.bool)
            ranking = scores.argsort(descending=True, stable=True)
            for rank, units in enumerate(ranking.split(1 if self._is_global else group.alignment)):
                blocks.append((rank > 0, -float(scores[units].mean()), len(blocks), group, units))
        remaining_channels = (1 - self._sparsity) * sum(map(_count_channels, self._groups))
        for is_optional, _, _, group, units in sorted(blocks):
            cost = _count_channels(group) * len(units) / group.unit_count
            if not is_optional or cost / 2 <= remaining_channels:
                kept[group.root][units] = True
                remaining_channels -= cost
        return kept

    def draw(self, kept: dict[str, Tensor] | None = None, model: nn.Module | None = None) -> nn.Module:
        """A pruned CPU copy of the monitored model, or of `model`, which has the same structure."""
        return remove_channels(model or self.model, self._run_example, self._groups, kept or self.select_units())

    def _compute_scores(self, group: ModuleChannelGroup) -> Tensor:
        """Each unit's mean scale, over all BatchNorm layers of the group."""
        magnitudes = [(self._scales[name].detach().cpu().abs(), channels) for name, channels, _ in group.norms]
        scales = torch.cat(
            [x[channels] / (1.0 if self._is_global else x.mean().clamp(min=1e-30)) for x, channels in magnitudes]
        )
        units = torch.cat([units for _, _, units in group.norms])
        return torch.zeros(group.unit_count).scatter_reduce_(0, units, scales, "mean", include_self=False)


def compute_mask_distances(masks: list[Tensor]) -> Tensor:
    """The normalized Hamming distance between each pair of masks."""
    stacked = torch.stack(masks).float()
    return torch.cdist(stacked, stacked, p=1) / stacked.shape[1]


def _count_channels(group: ModuleChannelGroup) -> int:
    return sum(len(units) for _, _, units in group.norms)

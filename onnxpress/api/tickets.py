"""Lottery tickets for a user's own training loop. `ticket` drives the same base classes."""

from collections.abc import Iterator

from torch import Tensor, nn

from onnxpress.compressor.graph.flat_model import copy_model
from onnxpress.compressor.tickets import early_bird
from onnxpress.compressor.tickets.magnitude_pruning import MagnitudePruner, PruningConfig
from onnxpress.compressor.training.options import Scope
from onnxpress.runtime.validation import check_between, check_choice


class Tickets(MagnitudePruner):
    """Magnitude pruning of a copy of `model`. Iterating gives that copy once for each round, ready to be trained.

    Use a new optimizer in each round, start its schedule at `step`, and call `after_step` after each of its steps.

    Args:
        rewind: The step whose weights each round starts from, or `lr` to go on from the trained weights.

    Attributes:
        model: The copy; in the end, the trained ticket.
        masks: True where a weight survives.
    """

    def __init__(
        self,
        model: nn.Module,
        sparsity: float = 0.9,
        *,
        rewind: int | str = 0,
        one_shot: bool = False,
        scope: Scope = "global",
        rate: float = 0.2,
    ) -> None:
        check_between("sparsity", sparsity, 0, 1)
        check_between("rate", rate, 0, 1)
        check_choice("scope", scope, Scope)
        if rewind != "lr" and not (isinstance(rewind, int) and rewind >= 0):
            raise ValueError(f"rewind is a number of steps, or 'lr'; got {rewind!r}")
        step = rewind if isinstance(rewind, int) else None
        super().__init__(copy_model(model), PruningConfig(sparsity, one_shot, scope, rate), step, {})

    def __iter__(self) -> Iterator[nn.Module]:
        while True:
            first_step = self.step
            yield self.model
            if self.step == first_step:
                raise RuntimeError("call after_step() after each step of the optimizer, or pruned weights grow back")
            if self.round == self.rounds:
                return
            self.next_round()


class EarlyBird(early_bird.EarlyBirdPruner):
    """Channel pruning of a copy of `model`, early in training.

    Train `model`, calling `before_step` after each backward pass, until `check` is true at the end of an epoch.
    `draw` then gives the smaller network to finish the schedule with.

    Args:
        example: A small batch of the model's input, or a tuple of them.
        sparsity: The fraction of BatchNorm channels to remove.
        scope: `layer` ranks each scale relative to its layer's mean; `global` uses one threshold, as the paper does.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor | tuple[Tensor, ...],
        sparsity: float = 0.5,
        l1: float = 1e-4,
        scope: Scope = "layer",
    ) -> None:
        check_choice("scope", scope, Scope)
        check_between("sparsity", sparsity, 0, 1)
        inputs = [x.cpu() for x in (example if isinstance(example, tuple) else (example,))]
        super().__init__(copy_model(model), lambda model: model(*inputs), sparsity, l1, scope)

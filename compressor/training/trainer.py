"""The trainer behind `train`, `ticket` and distillation."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.compressor.seeding import derive_seed, fork_seeded_rng, make_permutation
from onnxpress.compressor.training.augmentation import augment_images
from onnxpress.compressor.training.distributed import DistributedContext
from onnxpress.compressor.training.mixed_precision import PrecisionPolicy
from onnxpress.runtime.data.dataset import Batch, Dataset, split_indices

StepHook = Callable[[], None]
_LOSS_CHECK_INTERVAL = 16  # In steps. Reading the loss synchronizes with the GPU.


class Diverged(RuntimeError):
    """The loss or the weights became NaN or infinite."""


@dataclass(frozen=True)
class TrainingConfig:
    """The optimizer and schedule. The field names are stored in `run.json`.

    Attributes:
        milestones: The fractions of the schedule at which a `step` schedule divides the learning rate by ten.
        warmup: The number of steps over which the learning rate rises from zero.
        weight_decay: For matrices and kernels only. With Adam it is decoupled.
        augment: `none`, `shift` or `shift-flip`.
    """

    steps: int
    batch_size: int
    optimizer: str = "adam"
    lr: float = 1e-3
    schedule: str = "cosine"
    milestones: tuple[float, ...] = (0.5, 0.75)
    warmup: int = 0
    momentum: float = 0.9
    weight_decay: float = 0.0
    augment: str = "none"
    precision: str = "auto"

    def get_learning_rate(self, step: int) -> float:
        """The learning rate at the zero-based `step`."""
        rate = self.lr * min((step + 1) / (self.warmup + 1), 1.0)
        if self.schedule == "cosine":
            return rate * (1 + math.cos(math.pi * step / self.steps)) / 2
        if self.schedule == "step":
            return rate * 0.1 ** sum(step >= milestone * self.steps for milestone in self.milestones)
        return rate


@dataclass(frozen=True)
class TrainingTask:
    """How to call the model, and how to score its output against the labels.

    Attributes:
        is_correct: For a classifier, whether each prediction is correct.
    """

    forward: Callable[[nn.Module, Inputs], Any]
    loss: Callable[[Any, Any], Tensor]
    is_correct: Callable[[Any, Any], Tensor] | None = None


class Trainer:
    """Trains `model` in place. A range of steps depends only on the weights, the optimizer state and the seed.

    In distributed training each rank takes a shard of every batch, and all end each range with identical weights.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Dataset,
        task: TrainingTask,
        config: TrainingConfig,
        seed: int,
        device: str,
        distributed: DistributedContext | None = None,
    ) -> None:
        self._distributed = distributed or DistributedContext()
        if config.batch_size < self._distributed.world_size:
            raise ValueError(
                f"{self._distributed.world_size} processes cannot share a batch of {config.batch_size}; "
                "raise --batch-size"
            )
        self.model = model.to(device)
        self._dataset = dataset
        self._task = task
        self._config = config
        self._seed, self._device = seed, device
        with fork_seeded_rng(seed, device):
            inputs, _ = self._read_batch(dataset, np.arange(config.batch_size))
            self._precision = PrecisionPolicy.choose(
                model, lambda: task.forward(model, inputs), device, config.precision
            )
        self._precision.apply_memory_format(model)

        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters:
            raise ValueError("the model has no parameter that requires a gradient, so there is nothing to train")
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        groups = (
            [group for group in groups if group["params"]]
            if config.weight_decay
            else [groups[1] | {"params": parameters}]
        )
        self._parameters = parameters
        self._parallel_model = self._distributed.wrap_model(self.model)
        self._optimizer: torch.optim.Optimizer
        if config.optimizer == "adam":
            self._optimizer = torch.optim.AdamW(groups, fused=True)
        else:
            self._optimizer = torch.optim.SGD(groups, momentum=config.momentum, foreach=True)

    def run_steps(
        self,
        start: int,
        stop: int,
        before_step: StepHook | None = None,
        after_step: StepHook | None = None,
        report_progress: Callable[[int], None] | None = None,
    ) -> float:
        """Run the schedule's steps from `start` to `stop`, and return their mean loss.

        Args:
            before_step: Called between the backward pass and the optimizer step.
            after_step: Called after the optimizer step.

        Raises:
            Diverged: The loss or a weight is NaN or infinite.
        """
        model = self.model.train()
        config = self._config
        total_loss = torch.zeros((), device=self._device)
        distributed = self._distributed
        seed = derive_seed(self._seed, "steps", start, *([distributed.rank] if distributed.rank else []))
        with fork_seeded_rng(seed, self._device), _flush_denormals(), torch.enable_grad():
            for step, indices in enumerate(self._iterate_batch_indices(start, stop), start):
                shard = indices[distributed.rank :: distributed.world_size]
                inputs, labels = self._read_batch(self._dataset, shard, config.augment)
                output = self._precision.call_model(self._task.forward, self._parallel_model, inputs)
                loss = self._task.loss(output, labels)
                if (
                    distributed.world_size > 1
                ):  # Gradients are averaged over the ranks, whose shards may differ in size.
                    loss = loss * (len(shard) * distributed.world_size / len(indices))
                for parameter in self._parameters:
                    parameter.grad = None
                loss.backward()
                if before_step:
                    before_step()
                for group in self._optimizer.param_groups:
                    group["lr"] = config.get_learning_rate(step)
                self._optimizer.step()
                if after_step:
                    after_step()
                total_loss += distributed.average(loss.detach())
                if step % _LOSS_CHECK_INTERVAL == 0 or step == stop - 1:
                    if not total_loss.isfinite():
                        break
                    if report_progress:
                        report_progress(step)
        distributed.broadcast(model.buffers())  # Each rank has updated its own BatchNorm statistics.
        if not (total_loss.isfinite() and all(parameter.isfinite().all() for parameter in self._parameters)):
            raise Diverged(
                f"the loss became NaN or infinite by step {step + 1:,}, "
                f"at a learning rate of {config.get_learning_rate(step):.3g}"
            )
        return float(total_loss) / max(stop - start, 1)

    def evaluate(self, dataset: Dataset, in_float32: bool = True) -> tuple[float, Tensor | None]:
        """The mean loss in eval mode, and per-sample correctness. Unless `in_float32`, in the training precision."""
        self.model.eval()
        total_loss, is_correct = 0.0, []
        with fork_seeded_rng(self._seed, self._device), _flush_denormals(), torch.no_grad():
            for indices in split_indices(np.arange(dataset.sample_count), self._config.batch_size):
                inputs, labels = self._read_batch(dataset, indices)
                output = self._precision.call_model(self._task.forward, self.model, inputs, in_float32)
                total_loss += float(self._task.loss(output, labels)) * len(indices)
                if self._task.is_correct:
                    is_correct.append(self._task.is_correct(output, labels).cpu())
        return total_loss / dataset.sample_count, torch.cat(is_correct) if is_correct else None

    def get_optimizer_state(self) -> dict[str, Tensor]:
        state = self._optimizer.state_dict()["state"]
        return {f"{i}.{key}": value for i, entry in state.items() for key, value in entry.items() if value is not None}

    def load_optimizer_state(self, tensors: Mapping[str, Tensor]) -> None:
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for name, value in tensors.items():
            index, key = name.split(".")
            # A fused optimizer requires its state in the parameter's memory format.
            state_tensor = torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
            state.setdefault(int(index), {})[key] = state_tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _iterate_batch_indices(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """Each epoch has its own permutation, and drops the last incomplete batch."""
        batch_size, sample_count = self._config.batch_size, self._dataset.sample_count
        steps_per_epoch = sample_count // batch_size
        for epoch in range(start // steps_per_epoch, math.ceil(stop / steps_per_epoch)):
            order = make_permutation(sample_count, derive_seed(self._seed, "order", epoch))
            first_step = epoch * steps_per_epoch
            yield from split_indices(order, batch_size)[
                max(start - first_step, 0) : min(stop - first_step, steps_per_epoch)
            ]

    def _read_batch(self, dataset: Dataset, indices: np.ndarray, augmentation: str = "none") -> Batch:
        inputs, labels = dataset.read(indices)
        inputs = tuple(x.to(self._device) for x in inputs)
        if augmentation != "none":
            inputs = (augment_images(inputs[0], flip=augmentation == "shift-flip"), *inputs[1:])
        return Batch(inputs, tree_map_only(Tensor, lambda y: y.to(self._device), labels))


@contextlib.contextmanager
def _flush_denormals() -> Iterator[None]:
    """Adam's moments for pruned weights decay into denormal numbers, which are very slow on a CPU."""
    was_enabled = float(torch.tensor(1e-30) * 1e-10) == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_enabled)

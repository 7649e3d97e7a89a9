"""Selects the standard loss for a model's output and the data's labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from onnxpress.compressor.graph.flat_model import flatten_outputs
from onnxpress.compressor.graph.model_graph import Inputs
from onnxpress.compressor.training.trainer import TrainingTask
from onnxpress.runtime.data.labels import check_class_indices

Criterion = Callable[[Tensor, Tensor], Tensor]


def make_training_task(
    forward: Callable[[nn.Module, Inputs], Any], output: Any, labels: Tensor, loss: Callable[[Any, Any], Tensor] | None
) -> TrainingTask:
    """The task for the first output whose shape matches the labels.

    Args:
        output: The model's result on a few samples, in eval mode.
        labels: All available labels, from which their kind is inferred.
        loss: The user's own loss, which receives the model's whole result.
    """
    tensors = [tensor for _, tensor in flatten_outputs(output)]
    for index, tensor in enumerate(tensors):
        if (
            tensor.is_floating_point()
            and tensor.ndim
            and (criteria := _select_criteria(tensor, labels, strict=loss is None))
        ):

            def apply_to_output(criterion: Criterion, index: int = index) -> Callable[[Any, Any], Tensor]:
                return lambda y, target: criterion(
                    y if isinstance(y, Tensor) else list(flatten_outputs(y))[index][1], target
                )

            return TrainingTask(
                forward, loss or apply_to_output(criteria[0]), criteria[1] and apply_to_output(criteria[1])
            )
    if loss:
        return TrainingTask(forward, loss)
    shapes = ", ".join(str(tuple(tensor.shape[1:])) for tensor in tensors)
    raise ValueError(
        f"each label has shape {tuple(labels.shape[1:])}, which fits none of the model's outputs ({shapes}); "
        "give class indices or values of an output's shape, or a loss of your own in Python"
    )


def _select_criteria(output: Tensor, labels: Tensor, strict: bool) -> tuple[Criterion, Criterion | None] | None:
    """The loss function and, for a classifier, the correctness function. None if `labels` do not match `output`."""
    label_size = labels[0].numel()
    are_integers = bool((labels == labels.long()).all())
    in_unit_range = bool(((output >= 0) & (output <= 1)).all())
    are_scores = output.ndim > 1 and output.shape[1] > 1
    are_probabilities = are_scores and in_unit_range and torch.allclose(output.sum(1), output.new_ones(()), atol=1e-3)

    def to_logits(y: Tensor) -> Tensor:
        return y.clamp(min=1e-30).log() if are_probabilities else y

    if are_scores and are_integers and label_size * output.shape[1] == output[0].numel():
        try:
            check_class_indices(int(labels.min()), int(labels.max()), output.shape[1])
        except ValueError:
            if strict:
                raise
            return None

        def to_classes(y: Tensor, target: Tensor) -> Tensor:
            return target.long().reshape(len(y), *y.shape[2:])

        return (
            lambda y, target: functional.cross_entropy(to_logits(y), to_classes(y, target)),
            lambda y, target: (y.argmax(1) == to_classes(y, target)).flatten(),
        )
    if label_size != output[0].numel():
        return None

    def match_output(y: Tensor, target: Tensor) -> Tensor:
        return target.to(y.dtype).reshape(y.shape)

    if not are_integers or labels.min() < 0 or labels.max() > 1:
        return lambda y, target: functional.mse_loss(y, match_output(y, target)), None
    if are_scores and (labels.reshape(-1, *output.shape[1:]).sum(1) == 1).all():  # One-hot.
        return (
            lambda y, target: functional.cross_entropy(to_logits(y), match_output(y, target)),
            lambda y, target: (y.argmax(1) == match_output(y, target).argmax(1)).flatten(),
        )
    has_sigmoid = type(output.grad_fn).__name__.startswith("Sigmoid")
    cross_entropy = functional.binary_cross_entropy if has_sigmoid else functional.binary_cross_entropy_with_logits
    return (
        lambda y, target: cross_entropy(y, match_output(y, target)),
        lambda y, target: ((y > 0.5 * has_sigmoid) == match_output(y, target)).flatten(),
    )

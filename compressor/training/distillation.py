"""Knowledge distillation of a compressed graph from the original. It needs no labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from onnxpress.compressor.calibration.proxy_losses import DistillationLoss
from onnxpress.compressor.cost_model import ONNXRUNTIME_CPU_COSTS
from onnxpress.compressor.data.batching import has_uniform_batches, iterate_inputs, split_batches
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.layers import count_macs, find_layers
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph
from onnxpress.compressor.quantization.encodings import CompressedWeights, dequantize_weights
from onnxpress.compressor.training.augmentation import augment_strongly, can_augment
from onnxpress.compressor.training.student import Student, run_with_features
from onnxpress.compressor.training.trainer import Trainer, TrainingConfig, TrainingTask
from onnxpress.runtime.data.dataset import Batch, Dataset
from onnxpress.runtime.progress import Progress

_LEARNING_RATE = 0.01  # Adam's, relative to each parameter's step size.
_FULL_RATE_LOSS = 0.3  # Below this initial loss, the learning rate is reduced.
_MACS_PER_BATCH = 3e10  # Sets the batch size, so that a large model still gets many steps.
_BUCKET_SIZE = 64  # That of the distillation split.
_MAX_EPOCHS, _MAX_AUGMENTED_EPOCHS = 8, 200  # More would overfit.
_MIN_TRAINED_SAMPLES, _MIN_AUGMENTED_SAMPLES = 512, 4096  # A shorter schedule only adds noise.
_FEATURE_DEPTHS = (0.5, 0.75, 1.0)  # The inputs of the layers at these fractions of the depth are targets too.
_FEATURE_WEIGHT = 1.0  # Of their mean relative squared error.


@dataclass(frozen=True)
class Distiller:
    """Fine-tunes the continuous parameters of student graphs toward the outputs of `teacher` on `dataset`.

    Attributes:
        held_out: Samples that nothing was fitted to. A result is kept only if it is better on them.
        augments_images: Whether a small dataset is augmented. Inner features are then targets too.
    """

    teacher: ModelGraph
    dataset: Dataset
    held_out: Dataset
    augments_images: bool
    loss: DistillationLoss
    seed: int
    progress: Progress

    def count_epochs(self, graph: ModelGraph, mac_budget: float) -> float:
        """The epochs for which `graph` can be fine-tuned in about `mac_budget` MACs; zero if they are too few."""
        sample_count = self.dataset.sample_count
        affordable = mac_budget / (sample_count * (_estimate_work(self.teacher) + 3 * _estimate_work(graph)))
        epochs = min(affordable, _MAX_AUGMENTED_EPOCHS if self._augments else _MAX_EPOCHS)
        min_count = _MIN_AUGMENTED_SAMPLES if self._augments else _MIN_TRAINED_SAMPLES
        return epochs if epochs * sample_count >= min_count else 0.0

    def finetune(
        self, graph: ModelGraph, tensors: CompressedWeights, epochs: float, min_loss: float = 0.0
    ) -> CompressedWeights:
        """Fine-tune `tensors`, which replace those of `graph`, with their codes and masks frozen.

        They are returned unchanged if their held-out loss is within `min_loss`, or if training does not lower it.
        """
        graph = graph.with_tensors(dequantize_weights(tensors))
        feature_names = self._select_features(graph)
        student = Student(graph, tensors, feature_names)
        if (
            not (epochs and student.weights and self._held_out_batches)
            or (initial_loss := self._measure_loss(graph)) <= min_loss
        ):
            return tensors
        dataset, batch_size = self._make_training_data(feature_names)
        steps = math.ceil(epochs * dataset.sample_count / batch_size)
        # A student that is already close needs smaller steps, since larger ones only add noise.
        learning_rate = _LEARNING_RATE * min(initial_loss / _FULL_RATE_LOSS, 1.0) ** 0.5
        config = TrainingConfig(steps, batch_size, lr=learning_rate, warmup=steps // 10)
        trainer = Trainer(
            student, dataset, TrainingTask(_call_model, self._compute_loss), config, self.seed, graph.device
        )
        trainer.run_steps(0, steps, report_progress=lambda completed: self.progress("Distilling", completed, steps))
        tuned = tensors | student.encode()
        return tuned if self._measure_loss(graph.with_tensors(dequantize_weights(tuned))) < initial_loss else tensors

    @property
    def _augments(self) -> bool:
        return self.augments_images and can_augment(self.teacher, self.dataset)

    def _select_features(self, graph: ModelGraph) -> list[str]:
        """The names of inner nodes that have the same shape in `graph` and in the teacher."""
        if not self._augments:
            return []
        shapes = {node.name: shape for node, shape in self.teacher.shapes.items() if node.op == "call_function"}
        nodes = [layer.input_node for layer in find_layers(graph)[0] if layer.has_input_hessian]
        names = [node.name for node in nodes if shapes.get(node.name, ()) == graph.shapes.get(node)]
        return list(dict.fromkeys(names[math.ceil(depth * len(names)) - 1] for depth in _FEATURE_DEPTHS if names))

    def _compute_loss(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        count = len(self.teacher.outputs)
        errors = [
            nn.functional.mse_loss(feature.float(), target) / target.var().clamp(min=1e-20)
            for feature, target in zip(outputs[count:], targets[count:], strict=True)
        ]
        return self.loss(outputs[:count], targets[:count]) + _FEATURE_WEIGHT * sum(errors) / max(len(errors), 1)

    @torch.no_grad()
    def _measure_loss(self, graph: ModelGraph) -> float:
        losses = [float(self.loss(graph(*inputs), targets)) for inputs, targets in self._held_out_batches]
        return float(np.average(losses, weights=[inputs[0].numel() for inputs, _ in self._held_out_batches]))

    @cached_property
    def _held_out_batches(self) -> list[tuple[Inputs, tuple[Tensor, ...]]]:
        return [(inputs, self._run_teacher(inputs)) for inputs in iterate_inputs(self.held_out, self.teacher)]

    @cached_property
    def _cached_targets(self) -> Dataset:
        """The inputs, all of one shape, with the teacher's outputs as labels."""
        inputs, outputs = [], []
        batches = split_batches(self.dataset, self.teacher)
        for completed, indices in enumerate(batches):
            self.progress("Computing teacher outputs", completed, len(batches))
            inputs.append(self.dataset.read(indices).inputs)
            outputs.append(self._run_teacher(inputs[-1]))

        return make_tensor_dataset(*(tuple(map(torch.cat, zip(*parts, strict=True))) for parts in (inputs, outputs)))

    def _make_training_data(self, feature_names: Sequence[str]) -> tuple[Dataset, int]:
        """The training data and its batch size. If shapes differ, one item is a whole batch of one shape."""
        teacher, dataset = self.teacher, self.dataset
        if not has_uniform_batches(dataset, teacher):
            buckets = split_batches(dataset, teacher, _BUCKET_SIZE)

            @cache
            def read_bucket(index: int) -> Batch:
                inputs = dataset.read(buckets[index]).inputs
                return Batch(inputs, self._run_teacher(inputs))

            return Dataset(len(buckets), lambda indices: read_bucket(int(indices[0]))), 1

        def read_augmented(indices: np.ndarray) -> Batch:
            images, *others = dataset.read(indices).inputs
            inputs = (augment_strongly(teacher.move_to_device(images)), *others)
            return Batch(inputs, self._run_teacher(inputs, feature_names))

        batch_size = int(min(max(_MACS_PER_BATCH / _estimate_work(teacher), 16), 128, dataset.sample_count))
        batch_size = teacher.limit_batch_size(batch_size)
        return Dataset(dataset.sample_count, read_augmented) if self._augments else self._cached_targets, batch_size

    @torch.no_grad()
    def _run_teacher(self, inputs: Inputs, feature_names: Sequence[str] = ()) -> tuple[Tensor, ...]:
        return run_with_features(self.teacher, inputs, feature_names)


def _estimate_work(graph: ModelGraph) -> float:
    """The time of one sample's forward pass, in MACs. A mobile network spends most of it on writing activations."""
    element_count = sum(map(graph.count_elements, graph.nodes))
    return max(count_macs(graph) + ONNXRUNTIME_CPU_COSTS.per_element * element_count, 1.0)


def _call_model(model: nn.Module, inputs: Inputs) -> tuple[Tensor, ...]:
    return model(*inputs)

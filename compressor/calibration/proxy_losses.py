"""Applies each output's metric to PyTorch tensors: as a Fisher probe, a distillation loss and a measured loss."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.gradients import FisherProbe
from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.equivalence import TorchFunction
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.metrics.evaluation import MetricAccumulator
from onnxpress.runtime.metrics.output_kinds import OutputKind, create_metric, merge_detections
from onnxpress.runtime.metrics.output_metric import OutputMetric
from onnxpress.runtime.metrics.values import ValueMetric

DistillationLoss = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]
"""Maps a batch of the student's outputs and of the teacher's to a scalar."""
_PROBE_SAMPLE_COUNT = 64  # Enough to estimate each output channel's variance and the mean confidence.


def make_fisher_probe(
    kinds: Collection[OutputKind], graph: ModelGraph, calibration: CalibrationContext, softens_scores: bool = False
) -> FisherProbe:
    """A probe for the outputs of `graph`, which are of these `kinds`."""
    generator = np.random.default_rng(calibration.seed)
    metrics = [create_metric(kind) for kind in kinds]
    observes_data = softens_scores or any(isinstance(metric, ValueMetric) for metric in metrics)
    dataset = calibration.dataset.select_first(_PROBE_SAMPLE_COUNT * observes_data)
    for inputs in iterate_inputs(dataset, graph):
        with torch.no_grad():
            outputs = merge_detections(kinds, graph(*inputs), torch.cat)
        for metric, output in zip(metrics, outputs, strict=True):
            metric.observe_probe_data(metric.to_rows(output).cpu().numpy(), softens_scores)

    def project_output(metric: OutputMetric, output: Tensor) -> Tensor:
        rows = metric.to_rows(output)
        direction = metric.scale_probe(generator.choice([-1.0, 1.0], rows.shape), rows.numpy(force=True))
        token_count = output.shape[1] if metric.is_per_token else 1
        return (rows * torch.as_tensor(direction / np.sqrt(token_count)).to(rows).reshape(rows.shape)).sum()

    def probe(outputs: Sequence[Tensor]) -> Tensor | None:
        pairs = zip(metrics, merge_detections(kinds, outputs, torch.cat), strict=True)
        projections = [project_output(metric, y) for metric, y in pairs if y.requires_grad and y.numel()]
        return torch.stack(projections).sum() if projections else None

    return probe


def make_distillation_loss(kinds: Collection[OutputKind], temperature: float = 1.0) -> DistillationLoss:
    """The sum of the losses of outputs of these `kinds`. A `temperature` above 1 makes confident samples count too."""
    metrics = [create_metric(kind) for kind in kinds]

    def compute_loss(outputs: Sequence[Tensor], references: Sequence[Tensor]) -> Tensor:
        outputs, references = (merge_detections(kinds, batch, torch.cat) for batch in (outputs, references))
        losses = (
            metric.compute_distillation_loss(metric.to_rows(output), metric.to_rows(reference), temperature)
            for metric, output, reference in zip(metrics, outputs, references, strict=True)
        )
        return torch.stack([loss for loss in losses if loss is not None]).sum()

    return compute_loss


def make_loss_function(
    graph: ModelGraph, dataset: Dataset, kinds: Sequence[OutputKind]
) -> Callable[[TorchFunction], float]:
    """A function from a modified `graph` to the mean loss of its worst float output on `dataset`."""

    @torch.no_grad()
    def run_batches(model: TorchFunction) -> list[list[np.ndarray]]:
        batches = (merge_detections(kinds, model(*inputs), torch.cat) for inputs in iterate_inputs(dataset, graph))
        return [[y.cpu().numpy() for y in outputs] for outputs in batches]

    run_reference = cache(partial(run_batches, graph))

    def measure_loss(model: TorchFunction) -> float:
        accumulators = {index: MetricAccumulator(kind) for index, kind in enumerate(kinds) if kind != "integers"}
        for outputs, references in zip(run_batches(model), run_reference(), strict=True) if accumulators else ():
            for index, accumulator in accumulators.items():
                accumulator.add(outputs[index], references[index], None)
        estimates = ((create_metric(kinds[index]), x.compute_metrics()) for index, x in accumulators.items())
        return max((metric.compute_mean_loss(x) for metric, x in estimates if x), default=0.0)

    return measure_loss

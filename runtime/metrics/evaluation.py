"""Running a file over a dataset, and scoring it against labels and a reference file."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metrics.confidence_intervals import Estimate, estimate_paired_drop
from onnxpress.runtime.metrics.kind_inference import infer_output_kinds, refine_kind
from onnxpress.runtime.metrics.output_kinds import OutputKind, create_metric, merge_detections
from onnxpress.runtime.metrics.user_metric import MetricFunction, UserMetricAccumulator
from onnxpress.runtime.tensor_spec import AxisKind, TensorSpec

_BATCH_BYTES = 4e6  # Input bytes per evaluation batch, which keeps the activations near the CPU cache.


@dataclass(frozen=True)
class Accuracy:
    """The metrics of each output by name, measured on `samples` samples.

    Attributes:
        metric: For the user's own metric: the file's `value` and, against another file, `reference` and `drop`.
        notes: The data's files and columns that were left out.
    """

    samples: int
    outputs: dict[str, dict[str, Estimate]]
    metric: dict[str, Estimate] | None = None
    notes: tuple[str, ...] = ()


class MetricAccumulator:
    """Collects one output's per-sample measurements a batch at a time, and reduces them to estimates."""

    def __init__(self, kind: OutputKind) -> None:
        self._metric = create_metric(kind)
        self._batches: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, output: np.ndarray, reference: np.ndarray | None, labels: np.ndarray | None) -> None:
        metric = self._metric
        if reference is not None and reference.shape != output.shape and metric.has_fixed_shape:
            raise ValueError(f"the two files' outputs have shapes {output.shape} and {reference.shape}")
        if metric.is_per_token:
            labels = labels.ravel() if labels is not None and labels.shape == output.shape[:2] else None
            # Tokens with a negative class label, such as padding, are not scored.
            scored = labels >= 0 if labels is not None and metric.is_classification else slice(None)
            output = metric.to_rows(output)[scored]
            labels = None if labels is None else labels[scored]
            reference = None if reference is None else metric.to_rows(reference)[scored]
        else:
            output, reference = metric.to_rows(output), None if reference is None else metric.to_rows(reference)
        measurements = {} if labels is None else metric.compare_to_labels(output, labels)
        if reference is not None:
            baseline = {} if labels is None else metric.compare_to_labels(reference, labels)
            measurements |= {f"reference_{key}": values for key, values in baseline.items()}
            measurements |= metric.compare_to_reference(output, reference)
        for key, values in measurements.items():
            self._batches[key].append(values)

    def compute_metrics(self) -> dict[str, Estimate]:
        """Every statistic that the labels and the reference allow."""
        measurements = {key: np.concatenate(batches) for key, batches in self._batches.items()}
        estimates = {}
        for key, values in measurements.items():
            estimates[key] = self._metric.estimate(key, values)
            if key == "reference_top1":
                estimates["drop"] = estimate_paired_drop(values, measurements["top1"])
        if self._metric.identifying_key in measurements:
            estimates |= self._metric.estimate_extremes(measurements)
        return estimates


def measure_accuracy(
    session: Session,
    dataset: Dataset,
    declared_kinds: Mapping[str, OutputKind],
    reference: Session | None = None,
    report_progress: Callable[[int, int], None] = lambda completed, total: None,
    metric: MetricFunction | None = None,
) -> Accuracy:
    """Score a file on a dataset that matches its input shapes.

    Args:
        declared_kinds: The output kinds that are known; the others are inferred.
        reference: A file with the same inputs. Outputs are paired by position.
    """
    names = [spec.name for spec in session.outputs]
    if reference and len(reference.outputs) != len(names):
        raise ValueError(f"the two files have {len(names)} and {len(reference.outputs)} outputs")
    batch_size = int(np.clip(_BATCH_BYTES // sum(x.nbytes for x in dataset.read_head(1).inputs), 1, 64))
    batch_size = session.fixed_batch_size or batch_size
    accumulators: list[MetricAccumulator] = []
    user_metric = UserMetricAccumulator(metric, names) if metric else None
    completed = 0
    for indices in dataset.split_by_shape(batch_size):
        report_progress(completed, dataset.sample_count)
        completed += len(indices)
        inputs, labels = dataset.match_labels(dataset.read(indices))
        outputs = run_batch(session, inputs)
        reference_outputs = run_batch(reference, inputs) if reference else []
        if not accumulators:
            named_outputs = dict(zip(names, outputs, strict=True))
            kinds = infer_output_kinds(named_outputs, labels, declared_kinds, dataset.has_binary_labels)
            if not declared_kinds:
                kinds = {spec.name: refine_kind(kinds[spec.name], _classify_axes(spec)) for spec in session.outputs}
            accumulators = [MetricAccumulator(kind) for kind in kinds.values()]
        references = merge_detections(kinds.values(), reference_outputs, np.concatenate) if reference else []
        merged = merge_detections(kinds.values(), outputs, np.concatenate)
        for index, (name, output) in enumerate(zip(names, merged, strict=True)):
            if np.isnan(output).any():
                raise ValueError(f"{session.path.name} gives NaN in {name} on this data")
            accumulators[index].add(output, references[index] if reference else None, labels)
        if user_metric:
            user_metric.add(indices, labels, outputs, reference_outputs)
    return Accuracy(
        dataset.sample_count,
        {name: accumulator.compute_metrics() for name, accumulator in zip(names, accumulators, strict=True)},
        user_metric.compute_estimates() if user_metric else None,
        dataset.notes,
    )


def _classify_axes(spec: TensorSpec) -> list[AxisKind]:
    return ["dynamic" if size is None else "static" for size in spec.shape]


def run_batch(session: Session, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a batch of any size and dtype. It is cast, split and padded as the file requires."""
    inputs = [np.asarray(x, spec.dtype) for x, spec in zip(inputs, session.inputs, strict=True)]
    sample_count = len(inputs[0])
    batch_size = session.fixed_batch_size or min(session.max_batch_size or sample_count, sample_count)
    if batch_size == sample_count:
        return session(inputs)
    starts = range(0, sample_count, batch_size)
    chunks = [session([x.take(range(start, start + batch_size), 0, mode="clip") for x in inputs]) for start in starts]
    return [
        np.concatenate([np.atleast_1d(part) for part in parts])[:sample_count] for parts in zip(*chunks, strict=True)
    ]

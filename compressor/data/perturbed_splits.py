"""The perturbed copies of the calibration and validation data that a model can take."""

from dataclasses import dataclass

import numpy as np

from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.data.splits import DataSplits
from onnxpress.compressor.data.torch_datasets import convert_inputs_to_tensors
from onnxpress.compressor.graph.equivalence import runs_without_nan
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.data.perturbation import (
    Perturbation,
    create_perturbations,
    find_pixel_range,
    list_mixed_indices,
    perturb_dataset,
)


@dataclass(frozen=True)
class PerturbedSplits:
    """Scaled and shifted data.

    Attributes:
        pixel_range: A black and a white input, if the inputs are images.
        validation: A part of the validation split, under each perturbation.
    """

    pixel_range: np.ndarray | None
    perturbations: list[Perturbation]
    validation: list[Dataset]


def perturb_splits(
    splits: DataSplits, graph: ModelGraph, black_and_white: np.ndarray | None, validation_count: int
) -> PerturbedSplits:
    """A perturbation on which the float `graph` fails, as a logarithm may, is left out."""
    calibration, validation = splits.calibration, splits.validation.select_first(validation_count)
    pixel_range = find_pixel_range(calibration, black_and_white)

    def is_supported(perturbation: Perturbation) -> bool:
        mixed_samples = perturb_dataset(calibration, perturbation).select(list_mixed_indices(calibration))
        datasets = map(convert_inputs_to_tensors, (mixed_samples, perturb_dataset(validation, perturbation)))
        return all(runs_without_nan(graph, inputs) for x in datasets for inputs in iterate_inputs(x, graph))

    perturbations = [
        x
        for x in create_perturbations(calibration, pixel_range, graph.dynamic_axes)
        if pixel_range is not None or is_supported(x)
    ]
    return PerturbedSplits(pixel_range, perturbations, [perturb_dataset(validation, x) for x in perturbations])

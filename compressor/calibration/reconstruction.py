"""Least-squares reconstruction of a modified graph's layers, toward the outputs of the float reference."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, fx

from onnxpress.compressor.calibration.activation_cache import ActivationCache
from onnxpress.compressor.calibration.context import CalibrationContext
from onnxpress.compressor.calibration.hessian import count_patches_per_batch, sample_patches
from onnxpress.compressor.calibration.regression import reconstruct_layer
from onnxpress.compressor.graph.layers import Layer, find_layers
from onnxpress.compressor.graph.model_graph import ModelGraph, get_arguments
from onnxpress.compressor.graph.selections import find_selection_dependents
from onnxpress.compressor.seeding import derive_seed

PATCHES_PER_COLUMN = 24  # Oversampling of the regression, against overfitting the calibration data.


def is_regression_underdetermined(graph: ModelGraph, calibration: CalibrationContext) -> bool:
    """Whether some layer has more columns than there are samples.

    The positions of one sample share much of their error. A regression then fits that, and adds error on other samples.
    """
    layers = (layer for layer in find_layers(graph)[0] if layer.has_input_hessian)
    original_count = calibration.dataset.sample_count // calibration.augmentation_factor
    return any(layer.column_count > original_count for layer in layers)


def reconstruct_layers(
    reference: ModelGraph,
    pruned: ModelGraph,
    kept_rows: Mapping[str, Tensor],
    calibration: CalibrationContext,
    names: Container[str] | None = None,
) -> ModelGraph:
    """Reconstruct each layer of `pruned`, or of `names`, in turn. `kept_rows` are the narrowed layers' channels."""
    sampler = RegressionSampler(reference, calibration)
    layers = [x for x in find_layers(pruned)[0] if x.has_input_hessian and (names is None or x.name in names)]
    for index, layer in enumerate(layers):
        calibration.progress("Reconstructing layers", index, len(layers))
        pairs = sampler.sample_pairs(pruned, layer, kept_rows.get(layer.name))
        reconstruction = reconstruct_layer(layer, pruned.tensors[layer.name], pairs, updates_weights=True)
        tensors = {layer.name: layer.from_matrix(reconstruction.matrix)}
        if layer.bias and reconstruction.means:
            tensors[layer.bias] = reconstruction.compute_bias(reconstruction.matrix)
        pruned = pruned.with_tensors(tensors)
    return pruned


class RegressionSampler:
    """Samples regression data for the layers of a modified graph, which must be requested in execution order."""

    def __init__(self, reference: ModelGraph, calibration: CalibrationContext) -> None:
        self._reference = reference
        self._cache = ActivationCache(reference, calibration.dataset, graph_count=2)
        self._selection_dependents = find_selection_dependents(reference)
        self._seed = calibration.seed
        self._patches_per_column = PATCHES_PER_COLUMN * calibration.sample_fraction * calibration.augmentation_factor

    def sample_pairs(
        self, modified: ModelGraph, layer: Layer, kept_rows: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Input patches of `layer` in the `modified` graph, with the reference's outputs at the same positions.

        Where positions may differ between the graphs, the targets are the layer's own outputs.
        """
        node = self._reference.nodes_by_name[layer.node.name]
        skip, modified_skip = _find_skip_connection(node), _find_skip_connection(layer.node)
        bias = get_arguments(node)["bias"]
        fixed_bias = {bias: None} if bias and not layer.adjustable_bias else {}  # The weights must not absorb it.
        generator = torch.Generator().manual_seed(derive_seed(self._seed, layer.name))  # Layers may be skipped.
        patch_count = count_patches_per_batch(layer, self._patches_per_column, self._cache.count_batches(node))

        def select_rows(y: Tensor) -> Tensor:
            return y if kept_rows is None else y.index_select(layer.channel_axis, kept_rows.to(y.device))

        for reference_values, values in self._cache.advance_to(node, self._reference, modified):
            target = reference_values[node]
            if fixed_bias:
                target = self._reference.evaluate_node(node, reference_values | fixed_bias)
            has_skip = skip in reference_values and modified_skip in values
            if node in self._selection_dependents:
                own_bias = dict.fromkeys(modified.nodes_by_name[x.name] for x in fixed_bias)
                target = modified.evaluate_node(layer.node, values | own_bias)
            elif skip and modified_skip and has_skip and getattr(reference_values[skip], "shape", None) == target.shape:
                # The layer also corrects the skip connection's error.
                target = select_rows(target + reference_values[skip]).sub_(values[modified_skip])
            else:
                target = select_rows(target)
            yield sample_patches(layer, values[layer.input_node], target, patch_count, generator)


def _find_skip_connection(node: fx.Node) -> fx.Node | None:
    """The value that `node` is added to, if that addition is its only user."""
    user = next(iter(node.users))
    if len(node.users) > 1 or user.target is not torch.ops.aten.add.Tensor or user.kwargs:
        return None
    return next((other for other in user.all_input_nodes if other is not node), None)

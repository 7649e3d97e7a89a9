"""Everything that the analysis of a graph depends on, as the key of its cached results."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from onnxpress.compressor.calibration.result_cache import ResultCache, compute_digest, open_cache_directory
from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.pipeline.context import PipelineContext
from onnxpress.runtime.data.perturbation import list_mixed_indices
from onnxpress.runtime.hardware import describe_machine

_SOURCE_PACKAGES = ("compressor", "exporters", "runtime", "pipeline", "generative")


def open_result_cache(graph: ModelGraph, context: PipelineContext) -> ResultCache:
    if not (context.uses_cache and context.calibration and (directory := open_cache_directory())):
        return ResultCache()
    with fork_seeded_rng(context.config.seed):  # Reading a dataset must not advance the generators.
        key = compute_digest(
            [compute_digest(_list_graph_parts(graph)), compute_digest(_list_data_parts(graph, context))]
        )
    prepared, source = context.prepared, context.source
    environment = _hash_source_code(), describe_machine(), torch.__version__, torch.get_num_threads(), context.device
    return ResultCache(directory, key, graph.nodes_by_name).derive(
        environment,
        source and source.serialized.model_bytes,  # It holds the attributes of the graph's nodes.
        (prepared.output_kinds, prepared.preset, context.config.seed, context.calibrates_once),
    )


def _list_graph_parts(graph: ModelGraph) -> Iterator[object]:
    for node in graph.fx_graph.nodes:
        is_named = isinstance(node.target, str | torch._ops.OpOverload)
        yield node.name, node.target if is_named else getattr(node.target, "__name__", ""), node.args, node.kwargs
    for name, tensor in graph.tensors.items():
        yield from (name, tensor)
    yield from (*graph.example_inputs, graph.dynamic_axes, graph.size_limits)


def _list_data_parts(graph: ModelGraph, context: PipelineContext) -> Iterator[object]:
    plain, mixed, perturbed = context.calibration, context.mixed_calibration, context.perturbed
    assert plain and mixed
    yield from (plain.sample_fraction, len(perturbed.perturbations), np.asarray(perturbed.pixel_range).tolist())
    yield from (x for inputs in iterate_inputs(plain.dataset, graph) for x in inputs)
    yield from (x for i in list_mixed_indices(mixed.dataset) for x in mixed.dataset.read(np.array([i])).inputs)


@functools.cache
def _hash_source_code() -> str:
    """The version alone would miss a change in an editable install."""
    root = Path(__file__).parents[1]
    return compute_digest(x.read_bytes() for name in _SOURCE_PACKAGES for x in sorted((root / name).rglob("*.py")))

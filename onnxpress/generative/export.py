"""`export` of a generative model: a lossless directory with a KV cache."""

import statistics
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx_ir as ir
from torch import nn

from onnxpress.exporters.generative.graphs import export_graphs
from onnxpress.exporters.generative.serialization import serialize_graphs
from onnxpress.exporters.generative.signatures import describe_encoder
from onnxpress.exporters.generative.verification import check_generation
from onnxpress.exporters.targets.target import TARGETS, TargetName
from onnxpress.exporters.verification import check_format
from onnxpress.generative.loading import load_generative_model
from onnxpress.generative.output import check_output_directory, stage_directory
from onnxpress.pipeline.result import Result
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.metadata import LayerRecord, Metadata
from onnxpress.runtime.progress import Progress
from onnxpress.version import __version__

_TIMED_STEP_COUNT = 9
LATENCY_NOTE = "the latency is that of one decoding step"


def export_directory(
    spec: str, output: Path, weights: str | Path | None, target: TargetName, seed: int, progress: Progress
) -> Result:
    """Write the directory of `hf:NAME`, once it has been verified against PyTorch."""
    start_time = perf_counter()
    check_output_directory(output, spec)
    progress("Loading", 0, 0)
    loaded = load_generative_model(spec, weights)
    model = loaded.module
    model.set_attn_implementation("eager")  # The reference: the default one ignores a soft cap on the scores.
    progress("Exporting", 0, 0)
    graphs = export_graphs(model, TARGETS[target])
    metadata = {
        name: Metadata(__version__, {"method": "lossless"}, layers=_make_layer_records(graph, model))
        for name, graph in graphs.items()
    }
    files = serialize_graphs(graphs, metadata, dict(model.named_parameters()))
    progress("Checking the export", 0, 0)
    with stage_directory(loaded.files | files, output) as staged:
        for name in graphs:
            check_format(staged / name)
        session = GenerativeSession(staged)
        check_generation(session, model, seed)
        size, latency_ms = session.directory.size_bytes, time_decoding_step(session, model)
    layers = tuple({layer.name: layer for record in metadata.values() for layer in record.layers}.values())
    notes = (*loaded.notes, LATENCY_NOTE)
    return Result(output, size, size, latency_ms, latency_ms, None, layers, notes, perf_counter() - start_time)


def _make_layer_records(graph: ir.Model, model: nn.Module) -> tuple[LayerRecord, ...]:
    return tuple(
        LayerRecord(name, "exact", weight.numel(), weight.nbytes)
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and name in graph.graph.initializers
    )


def time_decoding_step(session: GenerativeSession, model: nn.Module) -> float:
    """The median milliseconds of the first steps of one sequence."""
    encoder_inputs = describe_encoder(model).example_inputs if session.encoder else {}
    session.reset({name: x[:1].numpy() for name, x in encoder_inputs.items()})
    timestamps = [perf_counter()]
    for _ in range(_TIMED_STEP_COUNT):
        session.step(np.ones((1, 1), np.int64))
        timestamps.append(perf_counter())
    return 1000 * statistics.median(np.diff(timestamps).tolist())

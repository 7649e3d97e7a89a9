"""Removes what a finished model does not need at run time."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxpress.exporters.encoding.graph_builder import generate_short_names
from onnxpress.exporters.frontends.size_checks import SIZE_CHECK_PREFIX


def strip_debug_info(model: ir.Model, kept_names: set[str | None]) -> None:
    """Remove node names and exporter metadata, which holds source paths, and shorten internal value names."""
    passes.ClearMetadataAndDocStringPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    graph = model.graph
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for value in [*graph.inputs, *inner]:
        value.metadata_props.clear()
    for node in graph.all_nodes():
        node.name = node.name if (node.name or "").startswith(SIZE_CHECK_PREFIX) else None
    nested = {
        value.name
        for subgraph in graph.subgraphs()
        for value in [*subgraph.inputs, *subgraph.initializers.values(), *(v for n in subgraph for v in n.outputs)]
    }
    renamed = [value for value in inner if value.name and value.name not in kept_names]
    ir.convenience.rename_values(
        renamed, [name for name, _ in zip(generate_short_names(kept_names | nested), renamed, strict=False)]
    )

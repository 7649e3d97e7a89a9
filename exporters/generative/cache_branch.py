"""Adds `use_cache_branch` to a decoder, so that cross-attention keys and values are computed only at the first step."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compressor.graph.diagnostics import ExportError
from onnxpress.exporters.encoding.graph_builder import GraphBuilder
from onnxpress.exporters.generative.attention_interface import PLACEHOLDER_DOMAIN
from onnxpress.exporters.generative.attention_lowering import add_attention
from onnxpress.exporters.generative.graph_edits import insert_nodes, replace_value
from onnxpress.exporters.generative.head_layout import get_head_dimensions
from onnxpress.exporters.generative.signatures import BATCH_AXIS

_MAX_LENGTH = 2**31 - 1


def add_cache_branch(model: ir.Model, allows_contrib_operators: bool) -> None:
    """Put each cross-attention into an If, with its key and value projections in the branch for the first step.

    The attention itself is in both branches, because an If would copy the cache to return it. As in Optimum's
    exports, the cached branch returns empty `present.N.encoder` tensors, and the other ignores all past inputs.
    """
    graph, builder = model.graph, GraphBuilder()
    condition = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    _truncate_past(builder, [x for x in graph.inputs if str(x.name).startswith("past_key_values")], condition)
    present = [x for x in graph.outputs if ".encoder." in str(x.name)]
    for key, value in zip(present[::2], present[1::2], strict=True):
        placeholder, *others = key.consumers()
        if others or placeholder.domain != PLACEHOLDER_DOMAIN or placeholder.inputs[1:3] != (key, value):
            raise ExportError(f"{key.name} is not the input of one standard attention, so it cannot be cached")
        past = [_make_past_input(key), _make_past_input(value)]
        graph.inputs.extend(past)
        originals = [placeholder.outputs[0], key, value]
        first_node_index = len(builder.nodes)
        cached_outputs = [add_attention(builder, placeholder, past[0], past[1], allows_contrib_operators)]
        cached_outputs += [_add_empty_cache(builder, x) for x in past]
        cached_nodes = _pop_nodes(builder, first_node_index)
        first_outputs = [add_attention(builder, placeholder, key, value, allows_contrib_operators), key, value]
        first_nodes = _pop_nodes(builder, first_node_index)
        branching = ir.node("If", [condition], num_outputs=len(originals))
        for original, output in zip(originals, branching.outputs, strict=True):
            uses = [use for use in original.uses() if use.node in first_nodes]
            replace_value(original, output)
            for node, index in uses:
                node.replace_input_with(index, original)
        graph.remove(placeholder, safe=True)
        projections = _find_exclusive_ancestors(graph, [key, value])
        graph.remove(projections)
        branching.attributes.add(_make_branch("then_branch", cached_nodes, cached_outputs, originals))
        branching.attributes.add(_make_branch("else_branch", [*projections, *first_nodes], first_outputs, originals))
        builder.nodes.append(branching)
    graph.inputs.append(condition)
    insert_nodes(model, builder)


def _truncate_past(builder: GraphBuilder, past: Sequence[ir.Value], condition: ir.Value) -> None:
    """Optimum passes a dummy cache of length 1 at the first step."""
    end = builder.add_node("Where", condition, builder.add_int64([_MAX_LENGTH]), builder.add_int64([0]))
    for value in past:
        truncated = builder.add_node("Slice", value, builder.add_int64([0]), end, builder.add_int64([2]))
        for node, index in list(value.uses())[:-1]:
            node.replace_input_with(index, truncated)


def _make_past_input(present: ir.Value) -> ir.Value:
    head_count, head_size = get_head_dimensions(present)
    name = str(present.name).replace("present", "past_key_values")
    return ir.val(name, ir.DataType.FLOAT, [BATCH_AXIS, head_count, "past_encoder_sequence_length", head_size])


def _add_empty_cache(builder: GraphBuilder, past: ir.Value) -> ir.Value:
    head_count, head_size = get_head_dimensions(past)
    return builder.add_node("Constant", value=ir.tensor(np.zeros((0, head_count, 0, head_size), np.float32)))


def _pop_nodes(builder: GraphBuilder, start_index: int) -> list[ir.Node]:
    nodes = builder.nodes[start_index:]
    del builder.nodes[start_index:]
    return nodes


def _find_exclusive_ancestors(graph: ir.Graph, values: Sequence[ir.Value]) -> list[ir.Node]:
    """The producers of `values`, and the nodes that nothing else depends on, in topological order."""
    nodes = {value.producer() for value in values}
    for node in reversed(graph):
        consumers = {consumer for output in node.outputs for consumer in output.consumers()}
        if consumers and consumers <= nodes and not any(output.is_graph_output() for output in node.outputs):
            nodes.add(node)
    return [node for node in graph if node in nodes]


def _make_branch(name: str, nodes: list[ir.Node], outputs: list[ir.Value], originals: list[ir.Value]) -> ir.Attr:
    for output, original in zip(outputs, originals, strict=True):
        output.type, output.shape = original.type, None
    return ir.AttrGraph(name, ir.Graph([], outputs, nodes=nodes, name=name))

"""Depth pruning: finds the blocks that a graph can skip, and removes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from onnxpress.compressor.data.batching import iterate_inputs
from onnxpress.compressor.graph.layers import LAYER_KINDS
from onnxpress.compressor.graph.model_graph import ModelGraph, Values, get_arguments
from onnxpress.runtime.data.dataset import Dataset


@dataclass(frozen=True)
class SkippableBlock:
    """A subgraph from `entry` to an `exit` of the same shape, with a path that bypasses its layers.

    Residual blocks and highway layers are examples.

    Attributes:
        layers: The layer calls inside it.
    """

    entry: fx.Node
    exit: fx.Node
    layers: tuple[fx.Node, ...]

    @property
    def name(self) -> str:
        """The common prefix of its layers' qualified names."""
        paths = [str(get_arguments(call)["weight"].target).split(".")[:-1] for call in self.layers]
        return ".".join(parts[0] for parts in zip(*paths, strict=False) if len(set(parts)) == 1) or ".".join(paths[0])


def find_skippable_blocks(graph: ModelGraph) -> list[SkippableBlock]:
    """The blocks in execution order. They lie between the points at which only one activation is live."""
    blocks, shapes = [], graph.shapes
    live: set[fx.Node] = set(graph.inputs[:1]) & set(shapes)
    entry = next(iter(live), None)
    inner_nodes = list[fx.Node]()
    for node in graph.nodes:
        if node.target is not torch.ops.aten.sym_size.int and (
            node.target in LAYER_KINDS or live & {*node.all_input_nodes}
        ):
            live.add(node)
            inner_nodes.append(node)
        live.difference_update(graph.last_uses[node])
        if live == {node} and node in shapes:
            layers = tuple(inner for inner in inner_nodes if inner.target in LAYER_KINDS)
            bypass = {entry}
            for inner in inner_nodes:
                if inner.target not in LAYER_KINDS and bypass & {*inner.all_input_nodes}:
                    bypass.add(inner)
            if entry and layers and node in bypass and shapes[entry] == shapes[node]:
                blocks.append(SkippableBlock(entry, node, layers))
            entry, inner_nodes = node, []
    return blocks


def measure_block_changes(graph: ModelGraph, blocks: Sequence[SkippableBlock], dataset: Dataset) -> list[float]:
    """Each block's RMS change to its input, relative to that input's standard deviation across samples."""
    sums = {block.exit: torch.zeros(2) for block in blocks}
    entries = {block.entry for block in blocks}
    entry_values = list[Tensor]()

    def accumulate(node: fx.Node, values: Values) -> None:
        if node in sums:
            x = entry_values.pop()
            variance = (x - x.mean(0) if len(x) > 1 else x).square().sum()
            sums[node] += torch.stack([(values[node] - x).square().sum(), variance]).cpu()
        if node in entries:
            entry_values.append(values[node])

    with torch.no_grad():
        for inputs in iterate_inputs(dataset, graph):
            graph(*inputs, hook=accumulate)
    return [float((change / variance.clamp(min=1e-30)).sqrt()) for change, variance in sums.values()]


def remove_blocks(graph: ModelGraph, blocks: Iterable[SkippableBlock]) -> ModelGraph:
    """A copy of the graph in which each of `blocks` is the identity."""
    pruned, _ = graph.clone()
    for block in sorted(blocks, key=lambda block: block.exit, reverse=True):
        entry = pruned.nodes_by_name[block.entry.name]
        pruned.nodes_by_name[block.exit.name].replace_all_uses_with(entry)
        for user in list(entry.users):
            if entry.target is user.target is torch.ops.aten.relu.default:
                user.replace_all_uses_with(entry)
    return pruned.eliminate_dead_code()

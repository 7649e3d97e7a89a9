"""Measures how much a highway network uses each of its layers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnxpress.compressor.calibration.proxy_losses import make_distillation_loss
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.layers import GATE_META_KEY
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, Values
from onnxpress.compressor.models.preparation import PreparedModel
from onnxpress.compressor.pruning.depth import SkippableBlock, find_skippable_blocks, measure_block_changes
from onnxpress.compressor.training.supervised_losses import make_training_task
from onnxpress.runtime.progress import Progress

_MAX_SAMPLE_COUNT = 512  # They run as one batch, once per layer.


@dataclass(frozen=True)
class GateLayer:
    """One highway layer. The fields are `--json` keys.

    Attributes:
        activity: The mean of its transform gate, from 0 (closed) to 1.
        change: Its RMS change to its input, relative to that input's standard deviation across samples.
        closed_loss: The model's loss when this layer only carries its input.
    """

    name: str
    activity: float
    change: float
    closed_loss: float


@dataclass(frozen=True)
class GateAnalysis:
    """The highway layers of a model.

    Attributes:
        has_labels: If false, losses are distillation losses against the unmodified model.
        loss: With no layer closed.
        unit_activity: (layers, units): each unit's mean gate, with NaN where a layer is narrower.
    """

    sample_count: int
    has_labels: bool
    loss: float
    layers: tuple[GateLayer, ...]
    unit_activity: np.ndarray


def find_gated_blocks(graph: ModelGraph) -> dict[SkippableBlock, fx.Node]:
    """Each highway layer, with the call that feeds its transform gate. A learned carry gate comes after that."""
    gate_calls = {
        block: [call for call in block.layers if call.meta.get(GATE_META_KEY)] for block in find_skippable_blocks(graph)
    }
    return {block: calls[0] for block, calls in gate_calls.items() if calls}


@torch.no_grad()
def analyze_gates(prepared: PreparedModel, seed: int, progress: Progress) -> GateAnalysis:
    graph, dataset = prepared.graph, prepared.dataset
    gates = find_gated_blocks(graph)
    if not gates:
        raise ValueError("the model has no Highway or HighwayConv2d layer that keeps its width")
    sample_count = graph.limit_batch_size(min(_MAX_SAMPLE_COUNT, dataset.sample_count))
    batch = dataset.read(np.random.default_rng(seed).permutation(dataset.sample_count)[:sample_count])
    inputs = tuple(map(torch.tensor, batch.inputs))
    activity: dict[fx.Node, Tensor] = {}
    gate_calls = set(gates.values())

    def record_activity(node: fx.Node, values: Values) -> None:
        if node in gate_calls:
            unit_axis = -1 if node.target is torch.ops.aten.linear.default else 1
            activity[node] = values[node].sigmoid().movedim(unit_axis, 0).flatten(1).mean(1)

    outputs = graph(*inputs, hook=record_activity)
    loss_function: Callable[[Any, Any], Tensor]
    target: Any
    if batch.labels is None:
        loss_function = make_distillation_loss(prepared.output_kinds.values())
        target = outputs
    else:
        target = torch.tensor(batch.labels)
        loss_function = make_training_task(prepared.model.call, outputs, target, None).loss
    closed_losses = [float(loss_function(y, target)) for y in _run_with_each_closed(graph, [*gates], inputs, progress)]
    changes = measure_block_changes(graph, [*gates], make_tensor_dataset(inputs))
    rows = [activity[call] for call in gates.values()]
    layers = tuple(
        GateLayer(block.name, float(row.mean()), change, loss)
        for block, row, change, loss in zip(gates, rows, changes, closed_losses, strict=True)
    )
    unit_activity = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=np.nan).numpy()
    loss = float(loss_function(outputs, target))
    return GateAnalysis(sample_count, batch.labels is not None, loss, layers, unit_activity)


def _run_with_each_closed(
    graph: ModelGraph, blocks: Sequence[SkippableBlock], inputs: Inputs, progress: Progress
) -> Iterator[tuple[Tensor, ...]]:
    """The outputs with each block in turn as the identity. Each run starts from the activations at that block."""
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    values = graph.bind_inputs(inputs)
    position = 0
    for index, block in enumerate(blocks):
        progress("Closing each layer", index, len(blocks))
        stop = node_indices.get(block.entry, -1) + 1
        graph.run_nodes(values, graph.nodes[position:stop])
        position = stop
        closed = values | {block.exit: values[block.entry]}
        graph.run_nodes(closed, graph.nodes[node_indices[block.exit] + 1 :])
        yield tuple(closed[node] for node in graph.outputs)

"""Which function-preserving passes run at each stage of compression, and in what order."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.graph.model_graph import ModelGraph
from onnxpress.compressor.passes.attention_fusion import fuse_attention
from onnxpress.compressor.passes.dead_channel_elimination import eliminate_dead_channels
from onnxpress.compressor.passes.embedding_centering import center_embeddings
from onnxpress.compressor.passes.smoothquant import apply_smoothquant
from onnxpress.compressor.presets import ModalityPreset
from onnxpress.runtime.data.dataset import Dataset

GraphPass = Callable[[ModelGraph], ModelGraph | None]
"""Returns an equivalent graph, or None if it has nothing to change. It never mutates its argument."""

# For every file, including the lossless one of `export`.
EXPORT_PASSES: Sequence[GraphPass] = (eliminate_dead_channels,)
# Before structured pruning, which must see attention heads.
COMPRESSION_PASSES: Sequence[GraphPass] = (fuse_attention,)


def list_calibrated_passes(
    dataset: Dataset, preset: ModalityPreset, select_int8_layers: Callable[[ModelGraph], Sequence[Layer]]
) -> Sequence[GraphPass]:
    """The passes just before quantization. They run only when there is a calibration `dataset`."""
    smoothing_data = dataset.select_first(preset.smoothing_sample_count)
    return (center_embeddings, lambda graph: apply_smoothquant(graph, select_int8_layers(graph), smoothing_data))


class PassResult(NamedTuple):
    graph: ModelGraph
    is_modified: bool = False

    def run(self, passes: Iterable[GraphPass]) -> PassResult:
        """Continue with `passes`. `is_modified` covers the earlier passes too."""
        result = self
        for graph_pass in passes:
            if (rewritten := graph_pass(result.graph)) is not None:
                result = PassResult(rewritten, is_modified=True)
        return result

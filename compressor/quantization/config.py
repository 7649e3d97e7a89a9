"""`LayerConfig`: how one layer is quantized, resolved from the defaults, the modality preset and the user's options."""

import fnmatch
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from onnxpress.compressor.calibration.column_blocks import MAX_DENSE_WIDTH, ColumnBlocks
from onnxpress.compressor.graph.layers import Layer
from onnxpress.compressor.presets import ModalityPreset
from onnxpress.runtime.messages import format_names

_MIN_WEIGHT_COUNT = 128  # Below this, a decoder costs more bytes than it saves.
_MAX_TWO_SIDED_ASPECT = 8  # Rows per column. The gradient covariance takes this multiple of the layer's own memory.
_MIN_KERNELS_PER_TAP = 32  # With fewer, a transform's basis costs more than it saves.
_MAX_FOLDED_BYTES = 2**30  # onnxruntime folds no node with a larger output.
TOO_LARGE_REASON = "onnxruntime decodes no tensor above 1 GiB"
TOO_SMALL_REASON = "too small to gain"
EXCLUDED_REASON = "excluded"


@dataclass(frozen=True)
class CodebookOptions:
    """The user's constraints on product quantization. None leaves the choice to each layer's bit rate.

    Attributes:
        block: A block size, or the paper's `small` or `large`.
        is_fixed_rate: Whether these options alone determine the bit rate.
    """

    block: int | str | None = None
    max_codewords: int | None = None
    objective: str = "feedback"
    is_fixed_rate: bool = False


@dataclass(frozen=True)
class QuantizationOptions:
    """The user's options. `method` is a value of `--method`; `exclude` and `float_activations` are glob patterns."""

    method: str = "auto"
    codebook: CodebookOptions = field(default_factory=CodebookOptions)
    allows_int8: bool = True
    exclude: Sequence[str] = ()
    float_activations: Sequence[str] = ()


@dataclass(frozen=True)
class LayerConfig:
    """Every per-layer choice that does not depend on the bit rate.

    Attributes:
        skip_reason: If not empty, why the layer is kept in float32.
        codebook: The options for product quantization, or None for uniform quantization only.
        reconstructs_weights: Regress the weights toward the float outputs before uniform quantization.
        is_two_sided: Compensate quantization errors between rows as well as columns.
        allows_transform: Whether its kernels may be transform-coded.
        allows_int8: Whether the layer may run on an int8 kernel.
    """

    skip_reason: str = ""
    codebook: CodebookOptions | None = None
    reconstructs_weights: bool = True
    is_two_sided: bool = False
    allows_transform: bool = False
    allows_int8: bool = True


def resolve_layer_config(
    layer: Layer, options: QuantizationOptions, preset: ModalityPreset, has_data: bool
) -> LayerConfig:
    if matches_any(layer.name, options.exclude):
        return LayerConfig(skip_reason=EXCLUDED_REASON)
    # An embedding is decoded to one byte per weight, and any other layer may have to be decoded to float32.
    if layer.weight_count * (1 if layer.is_embedding_only else 4) + _MIN_WEIGHT_COUNT > _MAX_FOLDED_BYTES:
        return LayerConfig(skip_reason=TOO_LARGE_REASON)
    is_codebook_requested = options.method in ("pq", "palette")
    is_narrow = ColumnBlocks.for_width(layer.column_count, layer.groups).count == 1
    has_dense_hessian = has_data and layer.has_input_hessian and not layer.is_pruned and is_narrow
    has_dense_covariance = layer.shape[0] <= min(MAX_DENSE_WIDTH, _MAX_TWO_SIDED_ASPECT * layer.column_count)
    has_many_kernels = layer.tap_count > 1 and math.prod(layer.shape[:2]) >= _MIN_KERNELS_PER_TAP * layer.tap_count
    can_be_two_sided = has_dense_hessian and has_dense_covariance and layer.kind == "linear"
    codebook = replace(options.codebook, block=1) if options.method == "palette" else options.codebook
    min_weight_count = 1 if options.codebook.is_fixed_rate and options.codebook.block else _MIN_WEIGHT_COUNT
    return LayerConfig(
        skip_reason=TOO_SMALL_REASON if layer.weight_count < min_weight_count else "",
        codebook=codebook if is_codebook_requested else None,
        reconstructs_weights=layer.kind not in preset.unreconstructed_kinds,
        is_two_sided=preset.compensates_rows and can_be_two_sided and not is_codebook_requested,
        allows_transform=has_dense_hessian and has_many_kernels and options.method == "auto",
        allows_int8=options.allows_int8 and has_data and not matches_any(layer.name, options.float_activations),
    )


def matches_any(weight_name: str, patterns: Iterable[str]) -> bool:
    """Whether a glob pattern matches the weight, or any module that contains it."""
    names = list(itertools.accumulate(weight_name.split("."), "{}.{}".format))
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)


def check_patterns(option: str, patterns: Iterable[str], weight_names: Sequence[str]) -> None:
    """Reject a pattern that matches nothing: the layer that it meant would be quantized unnoticed."""
    for pattern in patterns:
        if not any(matches_any(name, [pattern]) for name in weight_names):
            raise ValueError(f"{option} {pattern} matches no layer; the layers are {format_names(weight_names)}")

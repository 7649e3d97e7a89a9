"""The heuristics that depend on a model's modality. Each was chosen on held-out calibration data."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from onnxpress.compressor.graph.layers import LayerKind


@dataclass(frozen=True)
class ModalityPreset:
    """The defaults suit any model; a modality overrides those that measured better otherwise.

    Attributes:
        unreconstructed_kinds: The kinds of layer whose weights are not regressed toward the float outputs before they
            are quantized.
        compensates_rows: Use two-sided error compensation in linear layers.
        softens_scores: Raise the temperature of class scores for sensitivity, if the model is saturated.
        loss_margin: With no goal, the validation loss must stay below the tolerance by this factor.
        smoothing_sample_count: The samples on which SmoothQuant measures channel peaks.
        augments_images: Augment a small dataset during distillation.
        has_bounded_inputs: Let an int8 range end below the largest observed value, as a known pixel range does.
            With unbounded inputs, the extremes are the rare samples that matter most.
        calibrates_once: Under which goals the float model's Hessians serve every trial. Otherwise each trial runs the
            samples through the layers that it has quantized, which takes several times as long.
        max_calibration_macs: A limit on one pass over the calibration samples, if each has many tokens.
        max_sensitivity_count: A limit on the samples to backpropagate, if each gives many outputs.
    """

    unreconstructed_kinds: tuple[LayerKind, ...] = ()
    compensates_rows: bool = False
    softens_scores: bool = False
    loss_margin: float = 1.0
    smoothing_sample_count: int = 64
    augments_images: bool = False
    has_bounded_inputs: bool = False
    calibrates_once: Literal["never", "near_lossless", "always"] = "never"
    max_calibration_macs: float | None = None
    max_sensitivity_count: int | None = None


DEFAULT_PRESET = ModalityPreset()
IMAGE_PRESET = ModalityPreset(augments_images=True)
VISION_TRANSFORMER_PRESET = replace(
    IMAGE_PRESET, compensates_rows=True, calibrates_once="near_lossless", max_calibration_macs=6e12
)
AUDIO_PRESET = ModalityPreset(has_bounded_inputs=True)  # A feature extractor normalizes its results.
OCR_PRESET = ModalityPreset(loss_margin=4.0)  # A line is read right only if each of its characters is.
# Least squares favours the background, or frequent tokens, at the cost of the informative ones.
DETECTION_PRESET = ModalityPreset(unreconstructed_kinds=("linear",), compensates_rows=True, augments_images=True)
# Every token of a language model has a gradient. A transcription or translation is as certain as a classifier is.
CAUSAL_PRESET = ModalityPreset(
    unreconstructed_kinds=get_args(LayerKind), compensates_rows=True, calibrates_once="always", max_sensitivity_count=24
)
ENCODER_DECODER_PRESET = replace(CAUSAL_PRESET, softens_scores=True, max_sensitivity_count=48)
TEXT_PRESET = ModalityPreset(
    unreconstructed_kinds=get_args(LayerKind),
    compensates_rows=True,
    has_bounded_inputs=True,
    softens_scores=True,  # Most texts have no gradient at temperature 1, yet one degraded token can flip them.
    loss_margin=2.0,  # Deployed text differs from any sample far more than images do.
    smoothing_sample_count=512,  # A text has far fewer positions than an image.
    calibrates_once="near_lossless",
)

"""Prepares a model and its data: opens the data, binds the two, and describes the outputs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from onnxpress.compressor.data.audio import create_audio_transform, is_audio_processor
from onnxpress.compressor.data.image_processors import ImagePipeline, convert_images, holds_uint8_array
from onnxpress.compressor.data.input_options import InputOptions, OutputKindOption
from onnxpress.compressor.data.sources import DataSource, convert_source, open_data
from onnxpress.compressor.data.tokenization import override_tokenizer
from onnxpress.compressor.data.torch_datasets import find_constants
from onnxpress.compressor.graph.equivalence import are_outputs_close
from onnxpress.compressor.graph.flat_model import FlatModel, get_forward_parameters, run_example
from onnxpress.compressor.graph.layers import find_layers
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph
from onnxpress.compressor.graph.size_limits import UNLIMITED
from onnxpress.compressor.graph.tracing import trace_model
from onnxpress.compressor.models.binding import BoundModel, bind_model, takes_token_ids
from onnxpress.compressor.models.input_formats import (
    INSPECTED_SAMPLE_COUNT,
    DataOrigin,
    get_declared_shapes,
    make_preprocessing,
)
from onnxpress.compressor.models.loading import LoadedModel, count_input_channels
from onnxpress.compressor.models.output_description import describe_outputs
from onnxpress.compressor.models.signature import find_state_outputs
from onnxpress.compressor.optional_dependencies import import_extra, is_installed
from onnxpress.compressor.presets import (
    AUDIO_PRESET,
    DEFAULT_PRESET,
    DETECTION_PRESET,
    IMAGE_PRESET,
    OCR_PRESET,
    TEXT_PRESET,
    VISION_TRANSFORMER_PRESET,
    ModalityPreset,
)
from onnxpress.runtime.data.dataset import Batch, Dataset, make_array_dataset
from onnxpress.runtime.data.images import ImageDirectory
from onnxpress.runtime.data.preprocessing import NO_RESIZING, Preprocessing
from onnxpress.runtime.metadata import Metadata, Processor, Tokenizer
from onnxpress.runtime.metrics.kind_inference import refine_kind
from onnxpress.runtime.metrics.output_kinds import OutputKind, create_metric
from onnxpress.runtime.tensor_spec import DynamicAxes, TensorSpec

DEFAULT_SCALING_NOTE = (
    "pixels were scaled to 0..1; if the model expects other values, give --mean and --std, or float arrays"
)
_SYNTHETIC_AUDIO_SECONDS = 1


@dataclass(frozen=True)
class PreparedModel:
    """A model, with a dataset converted to its input format.

    Attributes:
        keyword_names: Each input's keyword, or None if it is positional.
        example_inputs: Two samples if the model accepts them, otherwise its fixed batch size.
        dataset: Random inputs if `has_data` is false.
        inferred_kinds: From the outputs' values alone. `output_kinds` also follows which of their axes vary.
        fixed_axes: Dynamic axes of `specs` that are not to be traced as such.
    """

    model: FlatModel
    keyword_names: tuple[str | None, ...]
    specs: list[TensorSpec]
    example_inputs: Inputs
    dataset: Dataset
    has_data: bool
    preprocessing: Preprocessing | None
    classes: tuple[str, ...] | None
    inferred_kinds: dict[str, OutputKind]
    notes: tuple[str, ...]
    tokenizer: Tokenizer | None
    processor: Processor | None
    fixed_axes: Collection[str] = ()

    @property
    def dynamic_axes(self) -> DynamicAxes:
        """Those that are requested. The graph may have fewer."""
        return tuple(spec.axis_names for spec in self.specs)

    @cached_property
    def graph(self) -> ModelGraph:
        return trace_model(self.model, self.example_inputs, self.dynamic_axes, self.fixed_axes)

    @cached_property
    def output_kinds(self) -> dict[str, OutputKind]:
        axes_by_name = zip(self.graph.output_names, self.graph.output_axes, strict=True)
        kinds = dict(self.inferred_kinds)
        if find_state_outputs(self.graph):  # A streaming model's few frames or layers are no channels.
            ranks = dict(zip(self.graph.output_names, map(len, self.graph.output_axes), strict=True))
            kinds |= {name: "channels_last_values" for name in ranks if (kinds[name], ranks[name]) == ("values", 3)}
        return {name: refine_kind(kinds[name], axes) for name, axes in axes_by_name}

    @cached_property
    def supported_dataset(self) -> Dataset:
        """`dataset` without the samples whose sizes `graph` does not support."""
        dataset, graph = self.dataset, self.graph
        is_supported = np.ones(dataset.sample_count, bool)
        for sizes, x, requested in zip(dataset.shapes or (), graph.example_inputs, self.dynamic_axes, strict=False):
            for axis, name in requested.items():
                limits = (
                    graph.size_limits.get(name, range(UNLIMITED)) if name in graph.example_sizes else [x.shape[axis]]
                )
                is_supported &= [size in limits for size in sizes[:, axis - 1].tolist()] if axis else True
        return dataset if is_supported.all() else dataset.select(np.flatnonzero(is_supported))

    @cached_property
    def labels(self) -> tuple[str, ...] | None:
        """Readable names, if `classes` are ImageNet's WordNet IDs."""
        if not (self.classes and all(re.fullmatch(r"n\d{8}", x) for x in self.classes) and is_installed("timm")):
            return None
        info = import_extra("timm").data.ImageNetInfo()
        try:
            return tuple(info.label_name_to_description(name).partition(",")[0] for name in self.classes)
        except KeyError:
            return None

    @property
    def mask_index(self) -> int | None:
        """The index of a text model's attention mask among its inputs."""
        names = self.model.input_names
        if not takes_token_ids(self.specs) or len(names) < 2:
            return None
        if "attention_mask" in names:
            return names.index("attention_mask")
        return 1 if self.tokenizer and "input_ids" not in names else None

    @property
    def is_classifier(self) -> bool:
        return all(create_metric(kind).is_classification for kind in self.output_kinds.values())

    @cached_property
    def preset(self) -> ModalityPreset:
        if takes_token_ids(self.specs):
            return TEXT_PRESET
        if "boxes" in self.inferred_kinds.values():
            return DETECTION_PRESET
        if is_audio_processor(self.processor):
            return AUDIO_PRESET
        if self.example_inputs[0].ndim == 4 and {"token_scores", "token_probabilities"} & {
            *self.inferred_kinds.values()
        }:
            return OCR_PRESET
        is_image = (self.preprocessing or self.processor) and self.example_inputs[0].ndim == 4
        if not is_image:
            return DEFAULT_PRESET
        layers = find_layers(self.graph)[0]
        per_token = [x for x in layers if x.kind == "linear" and len(self.graph.shapes[x.node]) > 2]
        is_transformer = 2 * sum(x.weight_count for x in per_token) > sum(x.weight_count for x in layers)
        return VISION_TRANSFORMER_PRESET if is_transformer else IMAGE_PRESET

    def open_dataset(self, data: DataSource, options: InputOptions) -> Dataset:
        """Open other data in the same input format."""
        known = Metadata(tokenizer=self.tokenizer, columns=self.dataset.columns, processor=self.processor)
        source = open_data(data, self.model.input_names, len(self.specs), options, known)
        return convert_source(source, self.specs, self.preprocessing, self.processor).encode_labels(self.classes)


def prepare_model(
    loaded: LoadedModel,
    data: DataSource | None,
    options: InputOptions,
    output_kind: OutputKindOption | None,
    seed: int,
    is_labelled: bool = False,
) -> PreparedModel:
    """Find the format in which the model accepts `data`. If `is_labelled`, string labels must match its classes."""
    names, required_count = _get_argument_names(loaded.module, options.constants or ())
    options = replace(options, constants=find_constants(data, names, required_count) | dict(options.constants or {}))
    tokenizer = override_tokenizer(loaded.tokenizer, options.tokenizer)
    known = Metadata(tokenizer=tokenizer, columns=loaded.columns, processor=loaded.processor)
    source = None if data is None else open_data(data, names, required_count, options, known)
    origin: DataOrigin = "random" if data is None else "images" if isinstance(source, ImageDirectory) else "arrays"
    loaded, options, raw = _apply_preprocessing(loaded, options, source, names, seed)
    bound = bind_model(loaded, raw, options, origin, is_labelled)

    if tokenizer and bound.dataset.shapes and len(bound.example_inputs[0]) > 1 and not tokenizer.padding_side:
        for side in () if _ignores_padding(bound) else ("right", "left"):
            padded = replace(known, tokenizer=replace(tokenizer, padding_side=side))
            other = open_data(data, names, required_count, options, padded)
            if isinstance(other, Dataset) and _ignores_padding(
                trial := bind_model(loaded, other, options, origin, is_labelled)
            ):
                bound, tokenizer = trial, padded.tokenizer
                break

    outputs = describe_outputs(loaded, bound, output_kind, options.read_class_names(), is_labelled)
    notes = [*loaded.notes, *raw.notes, *(outputs.notes if data is not None else ())]
    if loaded.is_untrained and not is_labelled:
        notes.append(f"{loaded.origin[0]} is untrained without --weights")
    if bound.preprocessing and not (loaded.preprocessing or options.mean or options.std):
        notes.append(DEFAULT_SCALING_NOTE)
    # Arrays of another size than the processor gives did not come from it.
    shapes = get_declared_shapes(loaded, options)
    fits_processor = is_audio_processor(loaded.processor) or all(
        map(TensorSpec.accepts_sample_shape, bound.specs, shapes, strict=False)
    )
    return PreparedModel(
        model=bound.model,
        keyword_names=raw.input_names,
        specs=bound.specs,
        example_inputs=bound.example_inputs,
        dataset=outputs.dataset,
        has_data=data is not None,
        preprocessing=bound.preprocessing,
        classes=outputs.classes,
        inferred_kinds=outputs.kinds,
        notes=tuple(notes),
        tokenizer=tokenizer,
        processor=loaded.processor if fits_processor else None,
    )


def _apply_preprocessing(
    loaded: LoadedModel, options: InputOptions, source: Dataset | ImageDirectory | None, names: Sequence[str], seed: int
) -> tuple[LoadedModel, InputOptions, Dataset]:
    """The model with its input shapes and recipe, the options that remain to apply, and the data as arrays."""
    without_scaling = replace(options, mean=None, std=None)
    if loaded.processor and is_audio_processor(loaded.processor):
        waveform = np.zeros(_SYNTHETIC_AUDIO_SECONDS * loaded.processor.config["sampling_rate"], np.float32)
        features = create_audio_transform(loaded.processor, names)(waveform)
        loaded = replace(loaded, inputs=tuple((name, x.dtype.name, x.shape[1:]) for name, x in features.items()))
    elif loaded.processor:
        pipeline = ImagePipeline.probe(loaded.processor, options)
        fields = vars(pipeline.recipe) if pipeline.recipe else None
        inputs = ((None, "float32", pipeline.shape),)
        loaded = replace(loaded, inputs=inputs, preprocessing=fields, processor=pipeline.processor)
        options = options if isinstance(source, Dataset) and not holds_uint8_array(source) else without_scaling
    if source is None:
        return loaded, options, _make_random_dataset(loaded, options, names, seed)
    recipe = Preprocessing(**loaded.preprocessing) if loaded.preprocessing else None
    if isinstance(source, ImageDirectory) and not loaded.processor:
        channels = count_input_channels(loaded.module) or 3
        channels = channels if channels in (1, 4) else 3
        if shapes := get_declared_shapes(loaded, options):
            recipe = make_preprocessing(loaded, options, shapes[0])
        elif options.dynamic_axes:
            recipe = replace(make_preprocessing(loaded, options, (channels, 1, 1)), crop_mode=NO_RESIZING)
            loaded, options = replace(loaded, preprocessing=vars(recipe)), without_scaling
        else:
            recipe = make_preprocessing(loaded, options, (channels, *source.find_common_size()))
    return loaded, options, convert_images(source, recipe, loaded.processor)


def _ignores_padding(bound: BoundModel) -> bool:
    """Whether the shortest text gives the same pooled outputs alone and beside the longest."""
    assert bound.dataset.lengths is not None
    shortest, longest = bound.dataset.lengths.argmin(), bound.dataset.lengths.argmax()
    batches = (bound.dataset.read(np.array([shortest, other])).inputs for other in (shortest, longest))
    results = (run_example(bound.model, tuple(map(torch.tensor, inputs))).values() for inputs in batches)
    alone, padded = ([y[0] for y in outputs if y.ndim == 2] for outputs in results)
    return are_outputs_close(padded, alone, 1e-3)


def _get_argument_names(module: nn.Module, constants: Collection[str]) -> tuple[list[str], int]:
    """The names of the model's arguments other than `constants`, and the number without a default."""
    parameters = get_forward_parameters(module).values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in constants]
    # Passing optional labels would make the model return a loss.
    named = [p for p in named if p.name != "labels" or p.default is p.empty]
    return [p.name for p in named], max(sum(p.default is p.empty for p in named), 1)


def _make_random_dataset(loaded: LoadedModel, options: InputOptions, names: Sequence[str], seed: int) -> Dataset:
    """Shapes that differ in their first size, or have their batch elsewhere, are those of whole calls."""
    if not (shapes := get_declared_shapes(loaded, options)):
        raise ValueError(
            "the model does not say what input it takes; give --data, or --input-shape such as 1,3,224,224"
        )
    is_per_call = len({shape[0] for shape in options.get_shapes()}) > 1 or any(map(options.get_batch_axis, names))
    shapes = options.get_shapes() if is_per_call else shapes
    generator = np.random.default_rng(seed)
    known = loaded.inputs if len(loaded.inputs) == len(shapes) else [(None, "float32", shape) for shape in shapes]
    noise = tuple(
        (generator.standard_normal(size) if dtype.startswith("float") else generator.integers(0, 2, size)).astype(dtype)
        for (_, dtype, _), size in zip(known, [(INSPECTED_SAMPLE_COUNT, *shape) for shape in shapes], strict=True)
    )
    return replace(make_array_dataset(tuple(name for name, _, _ in known), Batch(noise)), is_per_call=is_per_call)

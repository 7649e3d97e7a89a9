"""Puts a `Preprocessing` recipe in front of a graph, which then takes uint8 images (N, H, W, C) of any size."""

import math
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from onnxpress.exporters.encoding.graph_builder import GraphBuilder, generate_short_names
from onnxpress.exporters.serialization import SerializedModel, encode_model
from onnxpress.runtime.data.preprocessing import NO_RESIZING, PILLOW_MODES, Preprocessing
from onnxpress.runtime.metadata import Metadata

# The attributes with which Resize equals Pillow's filters.
_INTERPOLATIONS: dict[str, dict[str, object]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    "bicubic": {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
}


def check_embeddable(recipe: Preprocessing | None, input_count: int) -> Preprocessing:
    if recipe is None or input_count != 1 or len(recipe.shape) != 3 or recipe.shape[0] not in PILLOW_MODES:
        raise ValueError(
            "--embed-preprocessing needs a model whose only input is an image that is resized, cropped and normalized; "
            "for your own model, give images as --data, with --input-shape, --mean and --std"
        )
    if recipe.interpolation not in _INTERPOLATIONS:
        raise ValueError(f"--embed-preprocessing has no {recipe.interpolation} interpolation, which ONNX lacks")
    return recipe


def embed_preprocessing(serialized: SerializedModel, recipe: Preprocessing, **changes: object) -> SerializedModel:
    """The same file with the recipe in its graph, and with `changes` to its `Metadata`."""
    model = ir.from_proto(onnx.load_from_string(serialized.model_bytes))
    graph, builder = model.graph, GraphBuilder()
    original = graph.inputs[0]
    assert original.shape
    shape = ir.Shape([original.shape[0], "height", "width", recipe.shape[0]])
    pixels = ir.val(original.name, ir.DataType.UINT8, shape)
    normalized = add_preprocessing(builder, pixels, recipe)
    original.replace_all_uses_with(builder.add_cast(normalized, original.dtype or ir.DataType.FLOAT))
    graph.inputs[0] = pixels
    builder.insert_into(graph, generate_short_names(ir.convenience.create_value_mapping(graph)))
    metadata = Metadata.from_properties(model.metadata_props)
    metadata = replace(metadata, preprocessing=None, processor=None, axes={}, embedded_preprocessing=recipe)
    model.metadata_props.update(replace(metadata, **changes).to_properties())  # type: ignore[arg-type]
    for node in graph.all_nodes():
        node.name = None if (node.name or "").startswith("node_") else node.name
    return replace(serialized, model_bytes=encode_model(model))


def add_preprocessing(builder: GraphBuilder, pixels: ir.Value, recipe: Preprocessing) -> ir.Value:
    """The model's float input (N, C, height, width), from uint8 `pixels` (N, H, W, C)."""

    def add_per_channel(values: tuple[float, ...]) -> ir.Value:
        return builder.add_constant(255 * np.reshape(values, (-1, 1, 1)), np.float32)

    images = builder.add_node("Transpose", pixels, perm=[0, 3, 1, 2])
    if recipe.crop_mode != NO_RESIZING:
        sides = _add_resized_sides(builder, builder.add_node("Shape", images, start=2), recipe)
        # onnxruntime's transpose optimizer breaks a Resize that has `axes`.
        sizes = builder.add_node("Concat", builder.add_node("Shape", images, end=2), sides, axis=0)
        images = builder.add_node("Resize", images, None, None, sizes, **_INTERPOLATIONS[recipe.interpolation])
    values = builder.add_node("Sub", builder.add_cast(images, ir.DataType.FLOAT), add_per_channel(recipe.mean))
    values = builder.add_node("Div", values, add_per_channel(recipe.std))
    if recipe.crop_mode == NO_RESIZING:
        return values
    # Negative pads crop, and a border of zeros is the mean colour.
    surplus = builder.add_node("Sub", sides, builder.add_int64(recipe.shape[1:]))
    half = builder.add_node("Mul", builder.add_cast(surplus, ir.DataType.FLOAT), builder.add_constant(0.5, np.float32))
    offsets = builder.add_cast(
        builder.add_node("Floor" if recipe.rounds_crop_down else "Round", half), ir.DataType.INT64
    )
    pads = builder.add_node(
        "Concat", builder.add_node("Neg", offsets), builder.add_node("Sub", offsets, surplus), axis=0
    )
    cropped = builder.add_node("Pad", values, pads, None, builder.add_int64([2, 3]))
    return builder.add_node(
        "Reshape", cropped, builder.add_int64([-1, *recipe.shape])
    )  # The model's shapes stay static.


def _add_resized_sides(builder: GraphBuilder, sides: ir.Value, recipe: Preprocessing) -> ir.Value:
    """The (height, width) before the crop, by the integer arithmetic of `Preprocessing.crop`."""
    target = builder.add_int64([math.floor(side / recipe.crop_share) for side in recipe.shape[1:]])
    if recipe.crop_mode == "squash":
        return target
    swap = builder.add_int64([1, 0])
    # Each side, if the other one is fitted to its target.
    scaled = builder.add_node("Mul", builder.add_node("Gather", target, swap), sides)
    scaled = builder.add_node("Div", scaled, builder.add_node("Gather", sides, swap))
    if recipe.crop_mode == "center":
        return builder.add_node("Max", scaled, target)
    return builder.add_node("Max", builder.add_node("Min", scaled, target), builder.add_int64(1))

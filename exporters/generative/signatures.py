"""The inputs and outputs of each graph, as transformers.js and Optimum name them, and the call that links them."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from onnxpress.compressor.graph.diagnostics import ExportError

Tensors = Mapping[str, Tensor]
BATCH_AXIS = "batch_size"
_ENCODER_AXES = {0: BATCH_AXIS, 1: "encoder_sequence_length"}
_BATCH_SIZE, _LENGTH, _PAST_LENGTH, _ENCODER_LENGTH = 2, 3, 4, 5  # torch.export specializes on sizes of 0 and 1.


@dataclass(frozen=True)
class Signature:
    """One graph to trace.

    Attributes:
        call: From a model and named inputs to named outputs.
        dynamic_axes: The names of the dynamic axes of each input, by axis.
    """

    call: Callable[[Any, Tensors], Tensors]
    example_inputs: Tensors
    dynamic_axes: Mapping[str, Mapping[int, str]]


def describe_causal_model(model: Any) -> Signature:
    _check_cache_layers(model)
    input_ids = _make_token_ids(_LENGTH)
    cache = DynamicCache()
    model(_make_token_ids(_PAST_LENGTH), cache=cache, use_cache=True)
    past = _flatten_cache(cache, "past_key_values.{}")
    inputs = {"input_ids": input_ids, "attention_mask": _make_token_ids(_PAST_LENGTH + _LENGTH)}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = _make_token_ids(_LENGTH)
    axes = {name: {0: BATCH_AXIS, 1: "sequence_length"} for name in inputs}
    axes["attention_mask"] = {0: BATCH_AXIS, 1: "total_sequence_length"}
    axes |= {name: {0: BATCH_AXIS, 2: "past_sequence_length"} for name in past}
    return Signature(_call_causal_model, inputs | past, axes)


def describe_encoder(model: Any) -> Signature:
    config = model.config
    if model.main_input_name == "input_ids":
        inputs = {name: _make_token_ids(_ENCODER_LENGTH) for name in ("input_ids", "attention_mask")}
        return Signature(_call_encoder, inputs, dict.fromkeys(inputs, _ENCODER_AXES))
    if model.main_input_name == "input_features" and hasattr(config, "num_mel_bins"):
        convolutions = [layer for layer in model.get_encoder().modules() if isinstance(layer, torch.nn.Conv1d)]
        frame_count = config.max_source_positions * math.prod(layer.stride[0] for layer in convolutions)
        inputs = {"input_features": torch.zeros(_BATCH_SIZE, config.num_mel_bins, frame_count)}
        return Signature(_call_encoder, inputs, {"input_features": {0: BATCH_AXIS}})
    raise ExportError(
        f"the encoder of {type(model).__name__} takes {model.main_input_name}; "
        "only token IDs and Whisper's log-mel features are supported"
    )


def describe_decoder(model: Any, encoder: Signature) -> Signature:
    """The decoder with a self-attention cache. It computes the cross-attention keys and values at every step."""
    _check_cache_layers(model)
    states = encoder.call(model, encoder.example_inputs)["last_hidden_state"]
    inputs = {"input_ids": _make_token_ids(_LENGTH), "encoder_hidden_states": states}
    axes = {"input_ids": {0: BATCH_AXIS, 1: "decoder_sequence_length"}, "encoder_hidden_states": {0: BATCH_AXIS}}
    if "attention_mask" in encoder.example_inputs:
        inputs["encoder_attention_mask"] = encoder.example_inputs["attention_mask"]
        axes |= {"encoder_hidden_states": _ENCODER_AXES, "encoder_attention_mask": _ENCODER_AXES}
    present = _call_decoder(model, inputs | {"input_ids": _make_token_ids(_PAST_LENGTH)})
    past = {name.replace("present", "past_key_values"): x for name, x in present.items() if ".decoder." in name}
    axes |= {name: {0: BATCH_AXIS, 2: "past_decoder_sequence_length"} for name in past}
    return Signature(_call_decoder, inputs | past, axes)


def _call_causal_model(model: Any, inputs: Tensors) -> Tensors:
    cache = _unflatten_cache(inputs)
    arguments = {name: x for name, x in inputs.items() if not name.startswith("past_key_values")}
    logits = model(**arguments, cache=cache, use_cache=True).logits
    return {"logits": logits, **_flatten_cache(cache, "present.{}")}


def _call_encoder(model: Any, inputs: Tensors) -> Tensors:
    return {"last_hidden_state": model.get_encoder()(**inputs).last_hidden_state}


def _call_decoder(model: Any, inputs: Tensors) -> Tensors:
    cache = EncoderDecoderCache(_unflatten_cache(inputs), DynamicCache())
    logits = model(
        decoder_input_ids=inputs["input_ids"],
        encoder_outputs=BaseModelOutput(inputs["encoder_hidden_states"]),
        attention_mask=inputs.get("encoder_attention_mask"),
        cache=cache,
        use_cache=True,
    ).logits
    return {
        "logits": logits,
        **_flatten_cache(cache.self_attention_cache, "present.{}.decoder"),
        **_flatten_cache(cache.cross_attention_cache, "present.{}.encoder"),
    }


def _check_cache_layers(model: Any) -> None:
    """A sliding-window layer is accepted: its whole history is cached, and the mask applies the window."""
    layer_types = {type(layer) for layer in DynamicCache(config=model.config).layers}
    others = sorted(x.__name__ for x in layer_types - {DynamicLayer, DynamicSlidingWindowLayer})
    if others or "cache" not in inspect.signature(model.forward).parameters:
        raise ExportError(
            f"{type(model).__name__} has no plain key-value cache{f' (it uses {others[0]})' if others else ''}, so "
            "it cannot be exported for generation; an output that ends in .onnx gives a graph without a cache"
        )


def _make_token_ids(length: int) -> Tensor:
    return torch.ones(_BATCH_SIZE, length, dtype=torch.int64)


def _flatten_cache(cache: Any, name_format: str) -> dict[str, Tensor]:
    return {
        f"{name_format.format(index)}.{kind}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _unflatten_cache(inputs: Tensors) -> DynamicCache:
    past = [x for name, x in inputs.items() if name.startswith("past_key_values")]
    return DynamicCache(zip(past[::2], past[1::2], strict=True))

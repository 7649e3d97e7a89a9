"""Loads Hugging Face models by name, and reads their configuration."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from onnxpress.compressor.data.image_processors import describe_timm_transform
from onnxpress.compressor.data.input_options import DEFAULT_MAX_TOKEN_COUNT
from onnxpress.compressor.data.processors import describe_processor
from onnxpress.compressor.graph.flat_model import get_forward_parameters
from onnxpress.compressor.models.checkpoints import is_transformers_model
from onnxpress.compressor.models.sentence_embedding import (
    SentenceEmbedder,
    build_sentence_embedder,
    get_default_prompt,
    read_model_json,
)
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.messages import summarize_error
from onnxpress.runtime.metadata import Processor, Tokenizer

_SINGLE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"
_TRAINING_ONLY_WEIGHT = "masked_spec_embed"
_IMAGE_AXES = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
_WAVEFORM_AXES = {"input_values": {1: "samples"}, "attention_mask": {1: "samples"}}
_UNSET_LENGTH = 10**9  # A tokenizer without a limit records a larger one.


def load_pretrained(name: str) -> nn.Module:
    """Load the model of a hub name or a directory. Remote code is never run."""
    transformers = import_extra("transformers")
    transformers.logging.disable_progress_bar()
    model_class = find_model_class(name)
    with explain_load_failure(name):
        modules = _list_sentence_modules(name)
        model, loading_info = (transformers.AutoModel if modules else model_class).from_pretrained(
            name, output_loading_info=True, trust_remote_code=False
        )
    unused = [key for key in loading_info["missing_keys"] if key.endswith(_TRAINING_ONLY_WEIGHT)]
    for key in unused:
        nn.init.zeros_(model.get_parameter(key))
    unused += [key for key in loading_info["missing_keys"] if modules and key.startswith("pooler.")]
    if missing := sorted({*loading_info["missing_keys"]} - {*unused}):
        raise ValueError(f"{name} has no weights for {missing[0]}, which would be random")
    model.config.use_cache = False
    return build_sentence_embedder(name, model, modules) if modules else model


def find_model_class(name: str) -> Any:
    """The class that the configuration of a hub name or a directory names. No weights are read."""
    transformers = import_extra("transformers")
    with explain_load_failure(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        default_class = "AutoModelForImageClassification" if config.model_type == "timm_wrapper" else "AutoModel"
        return getattr(transformers, next(iter(config.architectures or ()), default_class))


@contextmanager
def explain_load_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # An unknown name, or any of the hub's failures.
        raise ValueError(f"transformers cannot load {name}: {summarize_error(error)}") from error


def describe_model(module: nn.Module) -> dict[str, Any] | None:
    """The fields of a `LoadedModel`, if this is a Hugging Face model."""
    model: Any = module.encoder if isinstance(module, SentenceEmbedder) else module
    if not is_transformers_model(model):
        return None
    config = model.config
    model_class = type(model).__name__
    fields = dict[str, Any]()
    if model_class.endswith("Model") and "LMHead" not in model_class:
        fields["output_kind"] = "embedding"
    elif model_class.endswith(("ForObjectDetection", "ForSemanticSegmentation", "ForDepthEstimation", "ForCTC")):
        fields |= _describe_dense_task(model)
    elif "Classification" in model_class and config.num_labels > 1 and config.problem_type in (None, _SINGLE_LABEL):
        names = tuple(config.id2label[i] for i in range(config.num_labels))
        if len(names) == 1000 and names[0].startswith("tench"):  # ImageNet's directories are named by WordNet ids.
            names = tuple(import_extra("timm").data.ImageNetInfo("imagenet-1k").label_names())
        fields |= {"output_kind": "scores", "classes": None if names[0] == "LABEL_0" else names}
    elif "Classification" in model_class and config.problem_type == _MULTI_LABEL:
        fields["output_kind"] = "multi-label"
    if model.main_input_name == "input_ids":
        parameters = get_forward_parameters(model)
        keys = ["input_ids", "attention_mask"] + ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        tokenizer = _describe_tokenizer(model)
        inputs = tuple((key, "int64", (min(tokenizer.max_length, 16),)) for key in keys if key in parameters)
        fields |= {"inputs": inputs, "tokenizer": tokenizer}
    elif model.main_input_name == "pixel_values":
        fields["processor"] = _describe_processor(config, "AutoImageProcessor")
    elif model.main_input_name in ("input_values", "input_features"):
        fields["processor"] = _describe_processor(config, "AutoFeatureExtractor")
        if model.main_input_name == "input_values" and not hasattr(config, "num_mel_bins"):
            fields["dynamic_axes"] = _WAVEFORM_AXES
    return fields


def _describe_dense_task(model: Any) -> dict[str, Any]:
    """The fields of a model that predicts for each object, pixel or frame."""
    config, task = model.config, type(model).__name__.rpartition("For")[2]
    if task == "CTC":
        vocabulary = read_model_json(config.name_or_path, "vocab.json")
        is_flat = all(isinstance(index, int) for index in vocabulary.values())
        classes = tuple(sorted(vocabulary, key=vocabulary.get)) if is_flat else ()
        return {"outputs": ["logits"], "output_kind": "token_scores", "classes": classes or None}
    if task == "DepthEstimation":
        return {"outputs": ["predicted_depth"], "output_kind": "pooled_values", "dynamic_axes": _IMAGE_AXES}
    classes = tuple(config.id2label.get(i, "N/A") for i in range(max(config.id2label, default=-1) + 1))
    fields = {"classes": None if "LABEL_0" in classes else classes, "dynamic_axes": _IMAGE_AXES}
    if task == "SemanticSegmentation":
        return fields | {"outputs": ["logits"], "output_kind": "scores"}
    widths = {
        layer.out_features for name, layer in model.named_modules() if "class" in name and isinstance(layer, nn.Linear)
    }
    kind = "softmax_detections" if config.num_labels + 1 in widths else "sigmoid_detections"
    return fields | {"outputs": ["logits", "pred_boxes"], "output_kind": kind}


def _list_sentence_modules(name: str) -> list[dict[str, str]]:
    """The modules of a sentence-transformers model. A cross-encoder with just one is a plain classifier."""
    modules = read_model_json(name, "modules.json") or []
    task = read_model_json(name, "sentence_bert_config.json").get("transformer_task")
    return [] if len(modules) == 1 and task == "sequence-classification" else modules


def _describe_tokenizer(model: Any) -> Tokenizer:
    config, name = model.config, model.config.name_or_path
    position_count = getattr(config, "max_position_embeddings", None) or 0  # XLNet's is -1.
    for table_name, table in model.named_modules():
        if table_name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            position_count -= table.padding_idx + 1  # RoBERTa's positions start after the padding index.
    sentence_config = read_model_json(name, "sentence_bert_config.json")
    stated_length = sentence_config.get("max_seq_length") or read_model_json(name, "tokenizer_config.json").get(
        "model_max_length"
    )
    limits = [int(n) for n in (position_count, stated_length) if 0 < (n or 0) < _UNSET_LENGTH]
    return Tokenizer(
        name,
        min(limits, default=DEFAULT_MAX_TOKEN_COUNT),
        get_default_prompt(name),
        bool(sentence_config.get("do_lower_case")),
        getattr(config, "pad_token_id", None),
    )


def _describe_processor(config: Any, loader: str) -> Processor | None:
    name = config.name_or_path
    if config.model_type == "timm_wrapper":
        return describe_timm_transform(import_extra("timm").data.resolve_data_config(config.pretrained_cfg))
    if not (read_model_json(name, "preprocessor_config.json") or read_model_json(name, "processor_config.json")):
        return None
    try:
        processor = getattr(import_extra("transformers"), loader).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"transformers cannot load the processor of {name}: {summarize_error(error)}") from error
    return describe_processor(processor, getattr(config, "num_channels", 3))

"""Loads a generative `hf:` model, with the files that a client needs beside its graphs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.compressor.models.checkpoints import load_weights
from onnxpress.compressor.models.hugging_face import explain_load_failure, load_pretrained
from onnxpress.compressor.models.sentence_embedding import find_model_file
from onnxpress.compressor.optional_dependencies import import_extra

TOP_LEVEL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "normalizer.json",
)
_VOCABULARY_FILES = ("tokenizer_config.json", "vocab.json", "spiece.model", "tokenizer.model")


@dataclass(frozen=True)
class GenerativeModel:
    """A float32 `PreTrainedModel` in eval mode, and the content of its directory's top-level files by name."""

    module: Any
    files: dict[str, bytes]
    notes: tuple[str, ...] = ()


def load_generative_model(spec: str, weights: str | Path | None = None) -> GenerativeModel:
    """Load `hf:NAME`, optionally with another checkpoint."""
    name = spec.removeprefix("hf:")
    module = load_pretrained(name).float().eval()
    if not hasattr(module, "generate"):
        raise ValueError(f"{name} is a sentence embedding model; name an output that ends in .onnx")
    notes = load_weights(module, weights) if weights else ()
    with explain_load_failure(name):
        files = _collect_files(name, module.config)
    if "tokenizer.json" not in files:
        notes += (f"{name} has no tokenizer that converts to tokenizer.json, so clients must pass token IDs",)
    return GenerativeModel(module, files, notes)


def _collect_files(name: str, config: Any) -> dict[str, bytes]:
    """The model's own files, completed with the forms that transformers.js reads."""
    files = {file: path.read_bytes() for file in TOP_LEVEL_FILES if (path := find_model_file(name, file))}
    # transformers.js has no defaults, and an older config.json omits keys such as T5's num_decoder_layers.
    defaults = json.loads(config.to_json_string())
    files["config.json"] = _encode_json(defaults | json.loads(files["config.json"]) | {"use_cache": True})
    if "tokenizer.json" not in files and any(find_model_file(name, file) for file in _VOCABULARY_FILES):
        tokenizer = import_extra("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if hasattr(tokenizer, "backend_tokenizer"):
            files["tokenizer.json"] = tokenizer.backend_tokenizer.to_str().encode()
    tokenizer_config = json.loads(files.get("tokenizer_config.json", "{}"))
    if "chat_template.jinja" in files:
        tokenizer_config["chat_template"] = files["chat_template.jinja"].decode()
    if "tokenizer.json" in files:
        files["tokenizer_config.json"] = _encode_json(tokenizer_config)
    if extractor_config := json.loads(files.get("processor_config.json", "{}")).get("feature_extractor"):
        files.setdefault("preprocessor_config.json", _encode_json(extractor_config))
    return files


def _encode_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode()

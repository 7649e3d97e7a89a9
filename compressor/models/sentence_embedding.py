"""Rebuilds a sentence-transformers model from the files that describe its modules."""

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from onnxpress.compressor.data.tokenization import load_tokenizer
from onnxpress.compressor.models.checkpoints import load_weights
from onnxpress.compressor.optional_dependencies import import_extra

_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceEmbedder(nn.Module):
    """An encoder, its pooling, and the layers after that.

    Args:
        skipped_token_count: The leading tokens, of a prompt, that pooling leaves out.
        max_width: The embedding is truncated to this many dimensions.
    """

    def __init__(
        self, encoder: Any, pooling: str, head: nn.Sequential, skipped_token_count: int, max_width: int | None
    ) -> None:
        super().__init__()
        self.encoder, self.pooling, self.head = encoder, pooling, head
        self.skipped_token_count, self.max_width = skipped_token_count, max_width

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        if self.skipped_token_count:
            attention_mask = attention_mask * (attention_mask.cumsum(1) > self.skipped_token_count)
        if self.pooling == "lasttoken":
            attention_mask = attention_mask * (attention_mask.cumsum(1) == attention_mask.sum(1, keepdim=True))
        token_mask = attention_mask[:, :, None].to(tokens.dtype)
        if self.pooling == "cls":
            pooled = tokens[:, self.skipped_token_count]
        elif self.pooling == "max":
            pooled = tokens.masked_fill(token_mask == 0, -1e4).amax(1)
        else:
            pooled = (tokens * token_mask).sum(1) / token_mask.sum(1).clamp(min=1)
        return {"sentence_embedding": self.head(pooled)[:, : self.max_width]}


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x)


def get_default_prompt(name: str) -> str:
    config = read_model_json(name, "config_sentence_transformers.json")
    return (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""


def build_sentence_embedder(name: str, encoder: nn.Module, modules: Sequence[Mapping[str, str]]) -> SentenceEmbedder:
    """`modules` is the content of `modules.json`."""
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    unsupported = ValueError(
        f"{name} has the modules {', '.join(kinds)}. Only an encoder, one of the poolings {', '.join(_POOLING_KEYS)}, "
        "and then plain Dense, LayerNorm and Normalize modules are supported; give it as file.py:name"
    )
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise unsupported
    config = read_model_json(name, f"{modules[1]['path']}/config.json")
    enabled = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
    pooling = config.get("pooling_mode") or next(
        (mode for mode, key in _POOLING_KEYS.items() if enabled == [key]), None
    )
    layers = [_build_layer(name, kind, module["path"]) for kind, module in zip(kinds[2:], modules[2:], strict=True)]
    if pooling not in list(_POOLING_KEYS) or None in layers:
        raise unsupported
    skipped_token_count = 0
    if (prompt := get_default_prompt(name)) and not config.get("include_prompt", True):
        tokenizer = load_tokenizer(name)
        ids = tokenizer(
            prompt.lower() if read_model_json(name, "sentence_bert_config.json").get("do_lower_case") else prompt
        )["input_ids"]
        skipped_token_count = len(ids) - (ids[-1] in tokenizer.all_special_ids)
    max_width = read_model_json(name, "config_sentence_transformers.json").get("truncate_dim")
    head = nn.Sequential(*(layer for layer in layers if layer is not None))
    return SentenceEmbedder(encoder, str(pooling), head, skipped_token_count, max_width)


def _build_layer(name: str, kind: str, directory: str) -> nn.Module | None:
    if kind == "Normalize":
        return _Normalize()
    config = read_model_json(name, f"{directory}/config.json")
    activation_path, _, activation = config.get("activation_function", "").rpartition(".")
    layers: dict[str, nn.Module]
    if kind == "Dense" and activation_path.startswith("torch.nn") and not config.get("use_residual"):
        linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        layers = {"linear": linear, "activation": getattr(nn, activation)()}
    elif kind == "LayerNorm":
        layers = {"norm": nn.LayerNorm(config["dimension"])}
    else:
        return None
    layer = nn.Sequential(OrderedDict(layers))
    weights = (find_model_file(name, f"{directory}/{file}") for file in ("model.safetensors", "pytorch_model.bin"))
    load_weights(layer, next(filter(None, weights), Path(name, directory, "model.safetensors")))
    return layer


def find_model_file(name: str, file: str) -> Path | None:
    """One file of a hub model or a directory."""
    path = import_extra("transformers").utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def read_model_json(name: str, file: str) -> Any:
    """The content of one of a model's files, or an empty dict if there is no such file."""
    path = find_model_file(name, file) if name else None
    return json.loads(path.read_bytes()) if path else {}

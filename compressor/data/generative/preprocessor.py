"""What turns data into a generative model's inputs: its configuration, tokenizer and feature extractor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.compressor.data.tokenization import load_tokenizer
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.generation.greedy import DecodingRules


@dataclass(frozen=True)
class Preprocessor:
    """A model's transformers objects. Only a speech model has a `feature_extractor`."""

    config: Any
    tokenizer: Any
    feature_extractor: Any = None

    @classmethod
    def load(cls, source: str | Path, tokenizer_name: str | None = None) -> Preprocessor:
        """`source` is a Hugging Face model's name or directory, or a directory that onnxpress wrote."""
        transformers = import_extra("transformers")
        from transformers.models.auto.modeling_auto import MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES

        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        is_speech = config.model_type in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
        return cls(
            config,
            load_tokenizer(str(tokenizer_name or source)),
            transformers.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False) if is_speech else None,
        )

    @property
    def rules(self) -> DecodingRules:
        """The start token and the context length, without the rules of `generation_config.json`."""
        return DecodingRules.from_configs(self.config.to_dict(), {})

    def limit_length(self, length: int) -> int:
        """`length`, or the decoder's context length if that is shorter."""
        return min(length, self.rules.context_length or length)

    def encode_text(self, text: str) -> list[int]:
        """The token ids of `text`, without added special tokens."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def get_prefix_ids(self) -> list[int]:
        """The BOS token, if the tokenizer begins every text with it."""
        return [token for token in self.tokenizer("a")["input_ids"][:1] if token == self.tokenizer.bos_token_id]

    def encode_chat(self, messages: list[dict[str, Any]], add_generation_prompt: bool = False) -> list[int]:
        return self.encode_text(
            self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
        )

"""The layout of a generative model's directory, as transformers.js and Optimum expect it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CAUSAL_FILE = "onnx/model.onnx"
ENCODER_FILE = "onnx/encoder_model.onnx"
DECODER_FILE = "onnx/decoder_model_merged.onnx"


@dataclass(frozen=True)
class ModelDirectory:
    """The graphs of a causal language model, which has no `encoder_path`, or of an encoder-decoder model."""

    path: Path
    decoder_path: Path
    encoder_path: Path | None = None

    @classmethod
    def open(cls, path: str | Path) -> ModelDirectory:
        path = Path(path)
        if (path / ENCODER_FILE).is_file() and (path / DECODER_FILE).is_file():
            return cls(path, path / DECODER_FILE, path / ENCODER_FILE)
        if (path / CAUSAL_FILE).is_file():
            return cls(path, path / CAUSAL_FILE)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        raise FileNotFoundError(
            f"{path} is not a generative model's directory: "
            f"it holds neither {CAUSAL_FILE}, nor {ENCODER_FILE} with {DECODER_FILE}"
        )

    @property
    def graph_paths(self) -> list[Path]:
        return [path for path in (self.encoder_path, self.decoder_path) if path]

    @property
    def size_bytes(self) -> int:
        """The size of everything in `onnx/`, external data included."""
        return sum(path.stat().st_size for path in self.decoder_path.parent.rglob("*") if path.is_file())

    def read_config(self, name: str = "config.json") -> dict[str, Any]:
        """The content of a JSON file at the top of the directory. Empty if the file is missing."""
        path = self.path / name
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(config, dict):
            raise ValueError(f"{path} must hold a JSON object; got {type(config).__name__}")
        return config

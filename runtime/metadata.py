"""The JSON record that a file stores under one metadata key. `docs/file-format.md` specifies it.

The field names of these classes, and the field order of `LayerRecord`, are part of the stored format.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.metrics.output_kinds import OutputKind

METADATA_KEY = PRODUCER = "onnxpress"
METADATA_FORMAT = 1
_OPTIONAL_KEYS = ("tokenizer", "columns", "processor", "axes", "is_per_call", "labels", "embedded_preprocessing")


@dataclass(frozen=True)
class LayerRecord:
    """How one weight is stored.

    Attributes:
        form: Its encoding, such as `grid`, `exact` or `sparse codebook 256x4`.
        weights: The element count.
        bytes: Its size in the file, including scales, bias and decoder.
        arithmetic: `int8` or `float`.
        note: The reason that it is kept in float32, if it is.
    """

    name: str
    form: str
    weights: int
    bytes: int
    arithmetic: str = "float"
    note: str = ""

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / max(self.weights, 1)


@dataclass(frozen=True)
class Tokenizer:
    """How texts become token IDs.

    Attributes:
        name: A Hugging Face tokenizer's name or directory. A file holds a directory's `sha256:` digest instead.
        max_length: The token count at which texts are truncated.
        prompt: Put before each text, or before the first of a pair.
        pad_token_id, padding_side: None for the tokenizer's own.
    """

    name: str
    max_length: int
    prompt: str = ""
    lowercases: bool = False
    pad_token_id: int | None = None
    padding_side: str | None = None


@dataclass(frozen=True)
class Processor:
    """A library's own preprocessing.

    Attributes:
        type: `timm`, or the name of an image processor or feature extractor in transformers.
        config: The arguments of `timm.data.create_transform`, or of that class.
        channels: Those of the images that it takes.
    """

    type: str
    config: Mapping[str, Any]
    channels: int = 3


@dataclass(frozen=True)
class AxisRecord:
    """The sizes of a dynamic axis: a `typical` one of the calibration data, and those that the file accepts."""

    typical: int
    minimum: int = 1
    maximum: int | None = None
    multiple: int = 1


@dataclass(frozen=True)
class Metadata:
    """What is needed to prepare a file's inputs, interpret its outputs and reproduce it.

    Attributes:
        is_per_call: Whether a sample is a whole call, because the inputs have no common batch axis first.
        labels: Readable names of `classes`, where those are identifiers.
        embedded_preprocessing: The recipe that the graph itself applies to uint8 images (N, H, W, C).
    """

    version: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    outputs: Mapping[str, OutputKind] = field(default_factory=dict)
    layers: tuple[LayerRecord, ...] = ()
    tokenizer: Tokenizer | None = None
    columns: tuple[str, ...] | None = None
    processor: Processor | None = None
    axes: Mapping[str, AxisRecord] = field(default_factory=dict)
    is_per_call: bool = False
    labels: tuple[str, ...] | None = None
    embedded_preprocessing: Preprocessing | None = None

    def to_properties(self) -> dict[str, str]:
        record = {"format": METADATA_FORMAT, **asdict(self), "layers": [astuple(layer) for layer in self.layers]}
        record = {key: value for key, value in record.items() if value or key not in _OPTIONAL_KEYS}
        return {METADATA_KEY: json.dumps(record, separators=(",", ":"))}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Metadata:
        """Read a file's metadata. A file from another tool gives an empty record."""
        if METADATA_KEY not in properties:
            return cls()
        try:
            record = json.loads(properties[METADATA_KEY])
            if record["format"] <= METADATA_FORMAT:
                return cls(
                    record["version"],
                    record["settings"],
                    record["preprocessing"] and Preprocessing.from_record(record["preprocessing"]),
                    record["classes"] and tuple(record["classes"]),
                    record["outputs"],
                    tuple(LayerRecord(*row) for row in record["layers"]),
                    Tokenizer(**record["tokenizer"]) if "tokenizer" in record else None,
                    tuple(record.get("columns", ())) or None,
                    Processor(**record["processor"]) if "processor" in record else None,
                    {name: AxisRecord(**axis) for name, axis in record.get("axes", {}).items()},
                    record.get("is_per_call", False),
                    tuple(record.get("labels", ())) or None,
                    record.get("embedded_preprocessing")
                    and Preprocessing.from_record(record["embedded_preprocessing"]),
                )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the file's onnxpress metadata is damaged: {error!r}") from error
        raise ValueError(f"the file's metadata has format {record['format']}, which needs a newer onnxpress")

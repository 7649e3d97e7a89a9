"""The user's description of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onnxpress.runtime.tensor_spec import BATCH

OutputKindOption = Literal["scores", "multi-label", "embedding", "values"]
DEFAULT_MAX_TOKEN_COUNT = 512  # BERT's limit, for a model that declares none.


@dataclass(frozen=True)
class InputOptions:
    """Input shapes, preprocessing and class names. Each field overrides the model's own configuration.

    Attributes:
        shape: An input's shape including the batch axis, or one such shape per input.
        mean: Subtracted from pixels after scaling to 0..1; one number, or one per channel.
        std: The divisor applied after `mean`.
        classes: The class names in the model's order, or a text file with one per line.
        tokenizer: For text: a Hugging Face tokenizer's name or directory.
        label_column, text_columns, ignore_columns: For a table: the labels, the text or text pair, and the columns
            to leave out.
        dynamic_axes: By input name, the names of the axes that may have any size, as in `{"x": {2: "height"}}`. An axis
            named `batch` is that input's batch axis.
        constants: Arguments of `forward` that are fixed in the file, such as a flag or an iteration count.
    """

    shape: Sequence[int] | Sequence[Sequence[int]] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    classes: Sequence[str] | str | Path | None = None
    tokenizer: str | None = None
    label_column: str | None = None
    text_columns: str | Sequence[str] | None = None
    ignore_columns: str | Sequence[str] | None = None
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None
    constants: Mapping[str, object] | None = None

    def get_batch_axis(self, name: str) -> int | None:
        return next((axis for axis, x in (self.dynamic_axes or {}).get(name, {}).items() if x == BATCH), None)

    def get_shapes(self) -> list[tuple[int, ...]]:
        shapes: list = list(self.shape or [])
        shapes = [shapes] if shapes and isinstance(shapes[0], int) else shapes
        if not all(shape and min(shape) > 0 for shape in shapes):
            raise ValueError(f"an input shape needs sizes above zero, such as 1,3,224,224; got {self.shape}")
        return list(map(tuple, shapes))

    def get_sample_shapes(self) -> list[tuple[int, ...]]:
        """Each input's shape without its batch axis."""
        return [shape[1:] for shape in self.get_shapes()]

    def read_class_names(self) -> tuple[str, ...] | None:
        if isinstance(self.classes, str | Path):
            lines = Path(self.classes).read_text(encoding="utf-8-sig").splitlines()
            return tuple(line.strip() for line in lines if line.strip())
        return tuple(self.classes) if self.classes else None

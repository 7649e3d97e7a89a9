"""Lists a directory of samples: flat if unlabelled, otherwise with one subdirectory per class."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxpress.runtime.data.dataset import Dataset
from onnxpress.runtime.data.labels import StringLabels
from onnxpress.runtime.messages import format_names

_SPLIT_NAME = re.compile(r"(train|val|valid|validation|test|dev|eval|calib|calibration)(ing)?[-_ ]?(set|\d*)", re.I)


@dataclass(frozen=True)
class FileListing:
    """The sample files under `path`, the subdirectory name of each if they have one, and all `skipped` files."""

    path: Path
    files: list[Path]
    class_names: list[str] | None
    skipped: list[Path]

    @classmethod
    def scan(cls, path: Path, suffixes: Collection[str], has_classes: bool = True) -> FileListing:
        """Unless `has_classes`, subdirectories only group the files, and may have files beside them."""
        files, skipped = list[Path](), list[Path]()
        for entry in sorted(path.iterdir()):
            for file in filter(Path.is_file, sorted(entry.rglob("*")) if entry.is_dir() else [entry]):
                is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in file.relative_to(path).parts)
                (skipped if is_hidden or file.suffix.lower() not in suffixes else files).append(file)
        parts = [file.relative_to(path).parts for file in files]
        nested = [part for part in parts if len(part) > 1]
        if has_classes and nested and len(nested) < len(parts):
            example = min(parts, key=len)[0]
            raise ValueError(f"{path} has samples both in class directories and beside them, such as {example}")
        _check_no_splits(path, nested)
        return cls(path, files, [part[0] for part in nested if has_classes] or None, skipped)

    def attach_labels(self, dataset: Dataset) -> Dataset:
        """Add the subdirectory names as string labels, and a note of the skipped files."""
        labels = StringLabels(self.path, self.class_names) if self.class_names else None
        return replace(dataset, string_labels=labels, notes=self.describe_skipped())

    def describe_skipped(self) -> tuple[str, ...]:
        counts = Counter(file.suffix.lower() or file.name for file in self.skipped)
        kinds = format_names([f"{count:,} {suffix}" for suffix, count in counts.most_common()])
        note = f"{len(self.skipped):,} hidden or unsupported files in {self.path.name} were skipped ({kinds})"
        return (note,) if self.skipped else ()


def _check_no_splits(path: Path, nested: Sequence[tuple[str, ...]]) -> None:
    """A class may be named `train`, but then others are not splits, and it has no class directories of its own."""
    names = sorted({parts[0] for parts in nested})
    splits = [name for name in names if _SPLIT_NAME.fullmatch(name)]
    if splits and (splits == names or any(len(parts) > 2 and parts[0] in splits for parts in nested)):
        choices = " or ".join(str(path / name) for name in splits)
        raise ValueError(f"the directories in {path} are splits of a dataset, not classes; give {choices}")

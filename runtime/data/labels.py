"""Labels: strings from class directories or a table column, and their conversion to class indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class StringLabels:
    """One label per sample, and the `path` that they were read from."""

    path: Path
    labels: Sequence[str]

    @cached_property
    def distinct(self) -> list[str]:
        return sorted(set(self.labels))

    def __str__(self) -> str:
        return (
            f"{self.path} has {len(self.distinct)} {'class directories' if self.path.is_dir() else 'different labels'}"
        )

    def list_class_orders(self, class_count: int) -> list[tuple[str, ...]]:
        """The possible names of a model's `class_count` classes, by index. Numbers may have been sorted as text."""
        are_decimal = all(label.isdecimal() for label in self.distinct)
        if are_decimal and max(map(int, self.distinct)) < class_count:
            names = list(map(str, range(class_count)))
            orders = [names, sorted(names)]
        elif len(self.distinct) == class_count:
            orders = [self.distinct, sorted(self.distinct, key=int) if are_decimal else self.distinct]
        else:
            casefolded = sorted({label.casefold() for label in self.distinct})
            orders = [casefolded] if len(casefolded) == class_count else []
        return list(dict.fromkeys(map(tuple, orders)))

    def is_subset_of(self, classes: Sequence[str]) -> bool:
        return {label.casefold() for label in self.distinct} <= {name.casefold() for name in classes}

    def to_class_indices(self, classes: Sequence[str]) -> np.ndarray:
        """Each sample's index in `classes`. Letter case matters only where it distinguishes two classes."""
        class_indices = {name.casefold(): index for index, name in enumerate(classes)}
        class_indices |= {name: index for index, name in enumerate(classes)}
        index_by_label = {}
        for label in self.distinct:
            index_by_label[label] = class_indices.get(
                label, class_indices.get(label.casefold(), int(label) if label.isdecimal() else len(classes))
            )
            if index_by_label[label] >= len(classes):
                examples = ", ".join(classes[:3])
                raise ValueError(
                    f"{label} in {self.path} is not one of the model's classes ({examples}, ...); see --classes"
                )
        return np.array([index_by_label[label] for label in self.labels])


def to_class_indices(labels: np.ndarray | None) -> np.ndarray | None:
    """`labels` as one integer per sample, or None if they have another shape or fractional values."""
    if labels is None or labels.size != len(labels) or not np.all(labels == np.round(labels.astype(float))):
        return None
    return labels.ravel().astype(np.int64)


def are_binary(labels: np.ndarray) -> bool:
    return bool(((labels == 0) | (labels == 1)).all())


def check_class_indices(min_label: int, max_label: int, class_count: int) -> None:
    if min_label < 0 or max_label >= class_count:
        invalid_label = min_label if min_label < 0 else max_label
        raise ValueError(f"the data has label {invalid_label}, but the model's classes are 0 to {class_count - 1}")


def reshape_labels_like(labels: np.ndarray, output: np.ndarray) -> np.ndarray | None:
    """`labels` as one row per sample, or None unless there is one for each element of `output`."""
    if labels.size != output.size or not output.ndim or len(labels) != len(output):
        return None
    return labels.reshape(len(output), -1)

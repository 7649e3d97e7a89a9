"""Layers' Hessians in a temporary file, so that one is in memory at a time."""

import os
import pickle
import tempfile
import weakref

from onnxpress.compressor.calibration.regression import LayerReconstruction


class ReconstructionStore:
    """Each layer's `LayerReconstruction` by name. The file is deleted with this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        weakref.finalize(self, self._file.close)

    @property
    def names(self) -> list[str]:
        return list(self._offsets)

    def save(self, name: str, reconstruction: LayerReconstruction) -> None:
        self._offsets[name] = self._file.seek(0, os.SEEK_END)
        pickle.dump(reconstruction, self._file)

    def load(self, name: str) -> LayerReconstruction:
        self._file.seek(self._offsets[name])
        return pickle.load(self._file)

"""Datasets from audio files, through a model's own feature extractor."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from onnxpress.compressor.data.processors import create_processor
from onnxpress.compressor.optional_dependencies import import_extra
from onnxpress.runtime.data.dataset import Batch, Dataset, concatenate_batches, tabulate_shapes
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.metadata import Processor

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
MAX_SECONDS = 120  # Attention takes memory quadratic in the length, and calibration keeps its gradients too.
AudioTransform = Callable[[np.ndarray], dict[str, np.ndarray]]


def is_audio_processor(processor: Processor | None) -> bool:
    return processor is not None and "sampling_rate" in processor.config


def create_audio_transform(record: Processor, input_names: Collection[str]) -> AudioTransform:
    """A function from a mono waveform to those of the extractor's results that are in `input_names`, as a batch."""
    extractor = create_processor(record)

    def extract(waveform: np.ndarray) -> dict[str, np.ndarray]:
        features = extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="np")
        return {
            name: x.astype(np.int64) if x.dtype.kind == "i" else x
            for name, x in features.items()
            if name in input_names
        }

    return extract


def read_waveform(file: Path, rate: int) -> np.ndarray:
    """The audio in `file`, mixed down to one channel and resampled to `rate`."""
    soundfile, soxr = (import_extra(name, "transformers") for name in ("soundfile", "soxr"))
    try:
        with soundfile.SoundFile(file) as sound:
            if not 0 < (seconds := sound.frames / sound.samplerate) <= MAX_SECONDS:
                raise ValueError(f"{file} lasts {seconds:,.0f} s; give clips of up to {MAX_SECONDS} s")
            waveform = sound.read(dtype="float32", always_2d=True).mean(1)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"cannot read the audio in {file}: {error.error_string}") from error
    return waveform if sound.samplerate == rate else soxr.resample(waveform, sound.samplerate, rate)


def open_audio_directory(listing: FileListing, record: Processor, input_names: Collection[str]) -> Dataset:
    extract, rate = create_audio_transform(record, input_names), record.config["sampling_rate"]

    def read_features(file: Path) -> dict[str, np.ndarray]:
        return extract(read_waveform(file, rate))

    def read(indices: np.ndarray) -> Batch:
        return concatenate_batches([Batch(tuple(read_features(listing.files[i]).values())) for i in indices])

    shapes = tabulate_shapes([[x.shape[1:] for x in read_features(file).values()] for file in listing.files])
    return listing.attach_labels(Dataset(len(listing.files), read, tuple(read_features(listing.files[0])), shapes))

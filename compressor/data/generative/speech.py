"""A speech recognizer's samples: audio clips, with the transcripts that are found beside them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxpress.compressor.data import audio
from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.processors import describe_processor
from onnxpress.runtime.data import table_formats
from onnxpress.runtime.data.files import FileListing
from onnxpress.runtime.generation.samples import Sample, SampleSet
from onnxpress.runtime.validation import require_file

_FILE_COLUMNS = ("file", "file_name", "filename", "path", "audio", "audio_filepath")
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")
_TABLE_SUFFIXES = [suffix for suffix in table_formats.SUFFIXES if suffix != ".txt"]

Clip = tuple[Path, str | None]
"""An audio file and its transcript."""


def list_clips(path: Path) -> tuple[list[Clip], tuple[str, ...]]:
    """The clips of a directory or of a table, and notes on the skipped files."""
    if not path.is_dir():
        if path.suffix.lower() not in _TABLE_SUFFIXES:
            raise ValueError(f"cannot use {path} as speech; give a directory of audio files, or a table of their paths")
        return [(require_file(file), text) for file, text in _read_transcript_table(path).items()], ()
    listing = FileListing.scan(path, audio.SUFFIXES, has_classes=False)
    if not listing.files:
        raise ValueError(f"{path} holds no audio (looked for {', '.join(audio.SUFFIXES)})")
    stems = (path / "metadata", path.resolve())
    table = next((x for stem in stems for suffix in _TABLE_SUFFIXES if (x := Path(f"{stem}{suffix}")).is_file()), None)
    if table:
        transcripts, sources = _read_transcript_table(table), {table}
        if not any(file.resolve() in transcripts for file in listing.files):
            raise ValueError(f"{table} names none of the audio files in {path}; its paths start at its own directory")
    else:
        sidecars = {file.resolve(): x for file in listing.files if (x := file.with_suffix(".txt")).is_file()}
        transcripts, sources = {file: table_formats.read_text(x) for file, x in sidecars.items()}, {*sidecars.values()}
    skipped = [file for file in listing.skipped if file not in sources]
    clips = [(file, transcripts.get(file.resolve())) for file in listing.files]
    return clips, FileListing(path, listing.files, None, skipped).describe_skipped()


def read_clips(clips: Sequence[Clip], preprocessor: Preprocessor) -> SampleSet:
    """The features of each clip. One that exceeds the encoder's window is truncated, and loses its transcript."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    extractor, normalize = preprocessor.feature_extractor, EnglishTextNormalizer({})
    extract = audio.create_audio_transform(describe_processor(extractor), extractor.model_input_names[:1])
    max_frame_count = getattr(extractor, "n_samples", None)
    samples, truncated_count = [], 0
    for file, text in clips:
        waveform = audio.read_waveform(file, extractor.sampling_rate)
        is_truncated = len(waveform[:max_frame_count]) < len(waveform)
        truncated_count += is_truncated
        words = None if is_truncated or text is None else normalize(text).split()
        samples.append(Sample(encoder_inputs=extract(waveform), transcript=words))

    def decode_words(token_ids: Sequence[int]) -> list[str]:
        text = preprocessor.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return normalize(text).split()

    notes = [f"{truncated_count:,} clips exceed the encoder's window and were truncated"] * bool(truncated_count)
    if 0 < (transcript_count := sum(sample.transcript is not None for sample in samples)) < len(samples):
        notes.append(f"word error is measured on the {transcript_count:,} clips that have a complete transcript")
    return SampleSet(samples, tuple(notes), decode_words)


def _read_transcript_table(path: Path) -> Mapping[Path, str | None]:
    """Transcripts by resolved path, which is relative to the table's directory. An empty cell gives None."""
    header, rows = table_formats.read_rows(path, None, _FILE_COLUMNS + _TEXT_COLUMNS)
    names = [name.lower() for name in header or []]
    file_index, text_index = (
        next((names.index(name) for name in columns if name in names), None)
        for columns in (_FILE_COLUMNS, _TEXT_COLUMNS)
    )
    if file_index is None or text_index is None:
        raise ValueError(f"{path} needs a header with the columns file and text; got {', '.join(names) or 'none'}")
    return {(path.parent / row[file_index]).resolve(): row[text_index] or None for row in rows if row[file_index]}

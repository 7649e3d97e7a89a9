"""Speech models: wav2vec2 from Hugging Face, and the `.onnx` files of Silero's voice detector and of a Piper voice.

SPEECH holds calibration/*.wav at 16 kHz, and validation.tsv with the columns file and text.

python benchmarks/speech.py SPEECH -o DIR [--only silero]
"""

import csv
import itertools
from importlib.metadata import distribution
from pathlib import Path

import click
import jiwer
import numpy as np
import soundfile
import soxr
import transformers
from harness import report_targets
from huggingface_hub import hf_hub_download
from piper_tts import PiperVoice
from task_comparison import Score, compare_on_task
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

import onnxpress
from onnxpress.runtime.inference.session import Session

SAMPLE_RATE = 16000
RECOGNIZER, RECOGNIZER_SIZE = "facebook/wav2vec2-base-960h", "47MB"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
FRAME_LENGTH, CONTEXT_LENGTH, STREAM_SECONDS = 512, 64, 60


def read_transcripts(speech: Path) -> dict[Path, str]:
    with (speech / "validation.tsv").open() as file:
        return {speech / row["file"]: row["text"] for row in csv.DictReader(file, delimiter="\t")}


def read_audio(path: Path) -> np.ndarray:
    return soundfile.read(path, dtype="float32")[0]


def score_words(references: list[str], hypotheses: list[str]) -> Score:
    """100 less the word error rate."""
    normalize = EnglishTextNormalizer({})
    pairs = [(normalize(x), normalize(y)) for x, y in zip(references, hypotheses, strict=True)]
    word_counts = np.array([len(reference.split()) for reference, _ in pairs])
    error_counts = word_counts * [jiwer.wer(*pair) for pair in pairs]
    return Score(len(pairs), lambda indices: 100 - 100 * error_counts[indices].sum() / word_counts[indices].sum())


def run_recognizer(speech: Path, directory: Path) -> dict[str, bool]:
    processor, transcripts = transformers.AutoProcessor.from_pretrained(RECOGNIZER), read_transcripts(speech)
    clips = [processor(read_audio(x), sampling_rate=SAMPLE_RATE, return_tensors="np").input_values for x in transcripts]

    def score_file(path: Path) -> Score:
        session = Session(path)
        return score_words([*transcripts.values()], [processor.decode(session([x])[0][0].argmax(1)) for x in clips])

    if not (original := directory / "wav2vec2-float32.onnx").exists():
        onnxpress.export(f"hf:{RECOGNIZER}", original, data=speech / "calibration")
    row, peers = compare_on_task(
        (original, directory / "wav2vec2.onnx"),
        [f"hf:{RECOGNIZER}", "--size", RECOGNIZER_SIZE],
        speech / "calibration",
        [sorted(clips, key=np.size)[len(clips) // 2]],
        score_file,
        "100 - WER",
    )
    return {
        "wav2vec2 8x smaller": row.compression_ratio >= 8,
        "wav2vec2 as fast as any peer that works": all(row.speedup >= x.speedup for x in peers if x.drop < 10),
        "wav2vec2 within a point": row.drop <= 1,
    }


def stream_audio(path: Path, files: list[Path]) -> tuple[list[dict[str, np.ndarray]], np.ndarray]:
    """Each call's inputs and probability, on clips that are separated by half a second of faint noise."""
    generator, session = np.random.default_rng(0), Session(path)
    pairs = ((read_audio(file), generator.normal(0, 1e-3, SAMPLE_RATE // 2)) for file in files)
    audio = np.concatenate([*itertools.chain(*pairs)], dtype=np.float32)[: STREAM_SECONDS * SAMPLE_RATE]
    state, calls, probabilities = np.zeros((2, 1, 128), np.float32), [], []
    for frame in np.lib.stride_tricks.sliding_window_view(audio, CONTEXT_LENGTH + FRAME_LENGTH)[::FRAME_LENGTH]:
        calls.append({"input": frame[None].copy(), "state": state, "sr": np.array(SAMPLE_RATE)})
        probability, state = session([*calls[-1].values()])
        probabilities.append(probability.item())
    return calls, np.array(probabilities)


def run_voice_detector(speech: Path, directory: Path) -> dict[str, bool]:
    original = Path(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    (calibration := directory / "silero-calls").mkdir(exist_ok=True)
    calls, _ = stream_audio(original, sorted((speech / "calibration").iterdir()))
    for index, call in enumerate(calls):
        np.savez(calibration / f"{index:04}.npz", **call)

    def detect_speech(path: Path) -> np.ndarray:
        return stream_audio(path, [*read_transcripts(speech)])[1] > 0.5

    row, _ = compare_on_task(
        (original, directory / "silero.onnx"),
        [original],
        calibration,
        [*calls[0].values()],
        lambda path: Score.from_flags(detect_speech(path) == detect_speech(original)),
        "Frames equal, %",
    )
    return {"Silero 3x smaller": row.compression_ratio >= 3, "Silero agrees on 99%": row.drop <= 1}


def run_voice(speech: Path, directory: Path) -> dict[str, bool]:
    original, config = (Path(hf_hub_download("rhasspy/piper-voices", VOICE + suffix)) for suffix in ("", ".json"))
    texts = [*read_transcripts(speech).values()]
    transcribe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")

    def score_file(path: Path) -> Score:
        voice, options = PiperVoice.load(path, config), {"language": "en", "num_beams": 1, "max_new_tokens": 100}
        clips = (np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)]) for text in texts)
        resampled = (soxr.resample(x, voice.config.sample_rate, SAMPLE_RATE)[: 30 * SAMPLE_RATE] for x in clips)
        return score_words(texts, [transcribe(x, generate_kwargs=options)["text"] for x in resampled])

    voice = PiperVoice.load(original, config)
    ids = voice.phonemes_to_ids(voice.phonemize(texts[1])[0])
    sample = [np.array([ids]), np.array([len(ids)]), np.array([0.667, 1, 0], np.float32)]
    row, _ = compare_on_task((original, directory / "piper.onnx"), [original], None, sample, score_file, "100 - WER")
    return {"Piper 4x smaller": row.compression_ratio >= 4, "Piper within 2 points": row.drop <= 2}


CASES = {"wav2vec2": run_recognizer, "silero": run_voice_detector, "piper": run_voice}


@click.command(help=__doc__)
@click.argument("speech", type=Path)
@click.option("-o", "directory", type=Path, required=True, help="Where the files are kept.")
@click.option("--only", type=click.Choice(CASES), help="Only this model.")
def main(speech: Path, directory: Path, only: str | None) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    results = [run(speech, directory) for name, run in CASES.items() if only in (None, name)]
    report_targets({target: is_met for targets in results for target, is_met in targets.items()})


if __name__ == "__main__":
    main()

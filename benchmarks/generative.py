"""SmolLM2-135M and whisper-tiny, beside the float32 export, onnxruntime's int4 and int8, and llama.cpp's Q4_K_M.

WIKITEXT holds valid.txt and test.txt. SPEECH holds calibration/*.wav, and validation.tsv with the columns file and
text. The source code is Python's standard library. Models and their quality are cached in DIRECTORY by name; timings
are not.

python benchmarks/generative.py WIKITEXT SPEECH --llama-cpp BIN -o DIRECTORY [--only smollm2]
"""

import json
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import click
from generative_peers import quantize_dynamic_int8, quantize_int4, write_peer
from gguf_peer import LlamaCpp, convert_to_gguf
from harness import format_interval, print_table, report_targets
from imagenet import compress_cached, run_onnxpress

import onnxpress
from onnxpress.compressor.data.generative.preprocessor import Preprocessor
from onnxpress.compressor.data.generative.sources import DEFAULT_WINDOW_LENGTH, read_samples
from onnxpress.runtime.generation.directory import ModelDirectory
from onnxpress.runtime.generation.evaluation import OUTPUT_NAME, measure_generative_accuracy
from onnxpress.runtime.generation.samples import SampleSet
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.hardware import count_usable_cores
from onnxpress.runtime.metrics.confidence_intervals import Estimate

LANGUAGE_MODEL, SPEECH_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
FLOAT, INT8 = "float32", "onnxruntime dynamic int8"
WINDOW_COUNT = 16
MAX_CONVERSION_KL = 1e-4  # Of the float32 GGUF file against the float32 export.
COST_HEADERS = ["First token, ms", "Tokens/s", "Load peak, MB", "Peak, MB"]

Estimates = Mapping[str, Estimate]


@dataclass(frozen=True)
class Suite:
    """The command line's settings, and the steps that both models share."""

    directory: Path
    thread_count: int
    is_timed: bool

    def export_float(self, name: str, model: str) -> Path:
        if not (path := self.directory / f"{name}-float32").exists():
            run_onnxpress("export", f"hf:{model}", "-o", path)
        return path

    def compress(self, name: str, model: str, data: Path, size: str) -> tuple[Path, float | None, float | None]:
        """The directory, and the seconds and peak bytes that it took. Those are None if another run wrote it."""
        path = self.directory / f"{name}-{size}"
        if path.exists() and not path.with_suffix(".json").exists():
            return path, None, None
        return path, *compress_cached(path, f"hf:{model}", "--data", data, "--size", size)[1:]

    def measure_cached(self, path: Path, data_name: str, measure: Callable[[], Estimates]) -> Estimates:
        """The result of `measure`, unless it was recorded after the model at `path` last changed."""
        record = self.directory / f"{path.name}.{data_name}.json"
        model_files = ModelDirectory.open(path).graph_paths if path.is_dir() else [path]
        if not record.exists() or record.stat().st_mtime < max(file.stat().st_mtime for file in model_files):
            record.write_text(json.dumps({key: asdict(estimate) for key, estimate in measure().items()}))
        return {key: Estimate(**fields) for key, fields in json.loads(record.read_text()).items()}

    def open_session(self, path: Path) -> GenerativeSession:
        return GenerativeSession(path, threads=self.thread_count, spin="within_calls")

    def measure_directory(self, path: Path, original: Path, data_name: str, sample_set: SampleSet) -> Estimates:
        """A quantized model takes every token through its cache, since dynamic int8 has one scale per call."""

        def measure() -> Estimates:
            reference, step_count = (
                (None, 0) if path == original else (self.open_session(original), DEFAULT_WINDOW_LENGTH)
            )
            session = self.open_session(path)
            accuracy = measure_generative_accuracy(session, reference, sample_set, single_step_count=step_count)
            return accuracy.outputs[OUTPUT_NAME]

        return self.measure_cached(path, data_name, measure)

    def time_directories(self, paths: Mapping[str, Path]) -> dict[str, onnxpress.Timing]:
        if not self.is_timed:
            return {}
        timings = onnxpress.bench(*paths.values(), threads=self.thread_count, seconds=10).timings
        return dict(zip(paths, timings, strict=True))


def format_estimates(estimates: Estimates, digits_by_key: Mapping[str, int]) -> list[str]:
    return [
        format_interval(estimates[key], digits) if key in estimates else "" for key, digits in digits_by_key.items()
    ]


def format_costs(timing: onnxpress.Timing | None) -> list[str]:
    if timing is None:
        return [""] * len(COST_HEADERS)
    costs = timing.first_token.p50_ms, timing.tokens_per_second, timing.load_peak_bytes / 1e6, timing.peak_bytes / 1e6
    return [f"{cost:.0f}" for cost in costs]


def format_text_quality(text: Estimates, code: Estimates) -> list[str]:
    """The perplexities are paired, so their own intervals would mislead."""
    return [
        cell for x in (text, code) for cell in (*format_estimates(x, {"token_kl": 3}), f"{x['perplexity'].value:.2f}")
    ]


def measure_llama_cpp(suite: Suite, programs: LlamaCpp, original: Path, data: Mapping[str, SampleSet]) -> list[str]:
    """The table's row for Q4_K_M."""
    open_reference = cache(partial(suite.open_session, original))
    if not (path := suite.directory / "smollm2-Q4_K_M.gguf").exists():
        convert_to_gguf(LANGUAGE_MODEL, "smollm", plain := suite.directory / "smollm2-float32.gguf")
        kl = programs.measure_accuracy(plain, open_reference(), SampleSet(data["text"].samples[:2]))["token_kl"].value
        if kl > MAX_CONVERSION_KL:
            raise RuntimeError(f"{plain} has a KL of {kl:.2g} against {original}; the limit is {MAX_CONVERSION_KL}")
        programs.quantize(plain, path, "Q4_K_M")
        plain.unlink()
    quality = (
        suite.measure_cached(path, name, lambda x=sample_set: programs.measure_accuracy(path, open_reference(), x))
        for name, sample_set in data.items()
    )
    row = ["llama.cpp Q4_K_M", f"{path.stat().st_size / 1e6:.1f}", *format_text_quality(*quality)]
    if not suite.is_timed:
        return [*row, *format_costs(None)]
    first_token_ms, tokens_per_second, peak_bytes = programs.measure_speed(path)
    return [*row, f"{first_token_ms:.0f}", f"{tokens_per_second:.0f}", "", f"{peak_bytes / 1e6:.0f}"]


def run_language_model(suite: Suite, wikitext: Path, programs: LlamaCpp, sizes: Sequence[str]) -> dict[str, bool]:
    # A subprocess's peak memory starts from this process's, so these run before it loads a model.
    compressed = {size: suite.compress("smollm2", LANGUAGE_MODEL, wikitext / "valid.txt", size) for size in sizes}
    original = suite.export_float("smollm2", LANGUAGE_MODEL)
    peers = {
        INT8: ("int8", quantize_dynamic_int8),
        "onnxruntime int4, float32 embedding": ("int4", partial(quantize_int4, includes_embedding=False)),
        "onnxruntime int4, int4 embedding": ("int4-all", partial(quantize_int4, includes_embedding=True)),
    }
    paths = {FLOAT: original}
    paths |= {label: write_peer(original, suite.directory / f"smollm2-{x}", f) for label, (x, f) in peers.items()}
    paths |= {f"onnxpress --size {size}": path for size, (path, *_) in compressed.items()}

    modules = [
        path.read_text(encoding="utf-8") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    ]
    sources, preprocessor = {"text": wikitext / "test.txt", "code": modules}, Preprocessor.load(original)
    data = {name: read_samples(source, preprocessor, max_count=WINDOW_COUNT) for name, source in sources.items()}
    quality = {
        label: [suite.measure_directory(path, original, name, sample_set) for name, sample_set in data.items()]
        for label, path in paths.items()
    }
    timings = suite.time_directories(paths)
    byte_counts = {label: ModelDirectory.open(path).size_bytes for label, path in paths.items()}
    rows = [
        [label, f"{count / 1e6:.1f}", *format_text_quality(*quality[label]), *format_costs(timings.get(label))]
        for label, count in byte_counts.items()
    ]
    rows.insert(1 + len(peers), measure_llama_cpp(suite, programs, original, data))
    print_table(["SmolLM2", "MB", "KL, text", "Perplexity", "KL, code", "Perplexity", *COST_HEADERS], rows)
    if "70MB" not in compressed:
        return {}

    label, (_, seconds, peak_bytes) = "onnxpress --size 70MB", compressed["70MB"]
    text_kl, code_kl = (estimates["token_kl"].value for estimates in quality[label])
    cost = f"{seconds:.0f} s, {peak_bytes / 1e9:.1f} GB" if seconds else "not measured"
    targets = {
        "SmolLM2 in 70 MB": byte_counts[label] <= 70e6,
        "SmolLM2: a KL of at most 0.06 on text": text_kl <= 0.06,
        "SmolLM2: a KL of at most 0.15 on source code": code_kl <= 0.15,
        f"SmolLM2: made in 20 minutes and 8 GB ({cost})": bool(seconds) and seconds <= 1200 and peak_bytes <= 8e9,
    }
    if timings:
        speedup = timings[label].latency.estimate_speedup_over(timings[INT8].latency)
        targets[f"SmolLM2: decodes as fast as dynamic int8 ({format_interval(speedup, 2)})"] = speedup.value >= 1
        targets["SmolLM2: loads in less memory than float32"] = (
            timings[label].load_peak_bytes < timings[FLOAT].load_peak_bytes
        )
    return targets


def run_speech_model(suite: Suite, speech: Path, sizes: Sequence[str]) -> dict[str, bool]:
    original = suite.export_float("whisper", SPEECH_MODEL)
    paths = {FLOAT: original, INT8: write_peer(original, suite.directory / "whisper-int8", quantize_dynamic_int8)}
    for size in sizes:
        paths[f"onnxpress --size {size}"] = suite.compress("whisper", SPEECH_MODEL, speech / "calibration", size)[0]
    sample_set = read_samples(speech / "validation.tsv", Preprocessor.load(original))
    quality = {label: suite.measure_directory(path, original, "speech", sample_set) for label, path in paths.items()}
    timings = suite.time_directories(paths)
    byte_counts = {label: ModelDirectory.open(path).size_bytes for label, path in paths.items()}
    columns = {"word_error": 1, "drop": 1, "word_disagreement": 1, "token_kl": 3}
    rows = [
        [label, f"{count / 1e6:.1f}", *format_estimates(quality[label], columns), *format_costs(timings.get(label))]
        for label, count in byte_counts.items()
    ]
    print_table(["whisper-tiny", "MB", "Word error, %", "Points added", "Words changed, %", "KL", *COST_HEADERS], rows)
    if (label := "onnxpress --size 17MB") not in paths:
        return {}
    return {
        "whisper-tiny in 17 MB": byte_counts[label] <= 17e6,
        "whisper-tiny: at most 1.5 points of word error added": quality[label]["drop"].value <= 1.5,
    }


@click.command(help=__doc__)
@click.argument("wikitext", type=Path)
@click.argument("speech", type=Path)
@click.option("--llama-cpp", "bin_directory", type=Path, required=True, help="The directory of llama.cpp's programs.")
@click.option("-o", "directory", type=Path, required=True, help="Where the models are kept.")
@click.option("--only", type=click.Choice(["smollm2", "whisper"]), help="Only this model.")
@click.option("--text-sizes", default="70MB", help="SmolLM2's sizes, such as 70MB,52MB. Empty for the peers alone.")
@click.option("--speech-sizes", default="17MB", help="Likewise for whisper-tiny.")
@click.option("--threads", "thread_count", default=count_usable_cores(), help="For measuring.")
@click.option("--timing/--no-timing", "is_timed", default=True, help="Whether to measure speed and memory.")
def main(
    wikitext: Path, speech: Path, bin_directory: Path, only: str | None, text_sizes: str, speech_sizes: str, **settings
) -> None:
    suite, targets = Suite(**settings), {}
    suite.directory.mkdir(parents=True, exist_ok=True)
    if only != "whisper":
        programs = LlamaCpp(bin_directory, suite.thread_count)
        targets |= run_language_model(suite, wikitext, programs, text_sizes.replace(",", " ").split())
    if only != "smollm2":
        targets |= run_speech_model(suite, speech, speech_sizes.replace(",", " ").split())
    report_targets(targets)


if __name__ == "__main__":
    main()

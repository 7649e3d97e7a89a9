"""Exports four generative models, and compares 64 greedy tokens with those of PyTorch's `generate`.

Each model runs on one input, and on a batch of three that is padded on the left. Whisper's batch is three clips.
SPEECH holds validation/*.wav at 16 kHz.

python benchmarks/generative_export.py SPEECH -o DIR [--only whisper-tiny] [--target portable]
"""

from pathlib import Path
from typing import Any

import click
import soundfile
import torch
import transformers
from harness import print_table, report_targets

import onnxpress
from onnxpress.generative.loading import load_generative_model
from onnxpress.runtime.generation.greedy import DecodingRules
from onnxpress.runtime.generation.session import GenerativeSession

STEP_COUNT, SAMPLE_RATE = 64, 16000
NAMES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "openai/whisper-tiny")
MODELS = {name.partition("/")[2]: name for name in NAMES}
PROMPTS = (
    "translate English to German: The river rose overnight, and by morning the old stone bridge was under water.",
    "Once upon a time",
    "summarize: A compiler reads source code, checks it, and writes machine code that a processor can run.",
)


def prepare_inputs(name: str, model: Any, speech: Path, row_count: int) -> dict[str, torch.Tensor]:
    if model.main_input_name == "input_features":
        clips = [soundfile.read(path)[0] for path in sorted(speech.glob("validation/*.wav"))[:row_count]]
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return dict(extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return dict(tokenizer(list(PROMPTS[:row_count]), padding=True, return_tensors="pt"))


def count_equal_tokens(session: GenerativeSession, model: Any, inputs: dict[str, torch.Tensor]) -> int:
    """Both sides take the most likely token at each step, with no forced, suppressed or final token."""
    start_id = model.config.decoder_start_token_id if session.encoder else None
    session.rules = DecodingRules(start_id=start_id)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=STEP_COUNT, do_sample=False, use_cache=True, decoder_start_token_id=start_id
    )
    expected = transformers.GenerationMixin.generate(model, **inputs)[:, -STEP_COUNT:]
    arrays = {name: x.numpy() for name, x in inputs.items()}
    arguments = {"encoder_inputs": arrays} if session.encoder else arrays
    return int((torch.tensor(session.generate(**arguments, max_new_tokens=STEP_COUNT)) == expected).sum())


@click.command(help=__doc__)
@click.argument("speech", type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", "directory", required=True, type=click.Path(path_type=Path))
@click.option("--only", type=click.Choice(list(MODELS)), multiple=True)
@click.option("--target", type=click.Choice(["cpu", "portable"]), default="cpu")
def main(speech: Path, directory: Path, only: tuple[str, ...], target: Any) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    rows, targets = [], {}
    for label in only or MODELS:
        name = MODELS[label]
        result = onnxpress.export(f"hf:{name}", directory / label, target=target)
        model, session = load_generative_model(f"hf:{name}").module, GenerativeSession(result.path)
        row = [label, f"{result.bytes / 1e6:.1f} MB", f"{result.seconds:.0f} s"]
        for case, row_count in {"alone": 1, "in a batch": len(PROMPTS)}.items():
            equal_count = count_equal_tokens(session, model, prepare_inputs(name, model, speech, row_count))
            targets[f"{label} gives PyTorch's tokens {case}"] = equal_count == row_count * STEP_COUNT
            row.append(f"{equal_count} of {row_count * STEP_COUNT}")
        rows.append(row)
    print_table(["model", "size", "export time", "equal tokens, alone", "in a batch"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()

"""A Llama model under llama.cpp's own programs: its Q4_K_M file, that file's logits, and its speed."""

import json
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from onnxpress.runtime.generation.samples import SampleSet
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.generation.workload import DEFAULT_PROMPT_LENGTH, STEP_COUNT
from onnxpress.runtime.metrics.confidence_intervals import Estimate
from onnxpress.runtime.metrics.generated_text import GenerationAccumulator
from onnxpress.runtime.temporary_files import create_temporary_directory


def convert_to_gguf(name: str, pretokenizer: str, path: Path) -> None:
    """Write the float32 weights of the Hugging Face model `name`, which has a byte-level BPE tokenizer."""
    model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, tokenizer = model.config, transformers.AutoTokenizer.from_pretrained(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for parameter_name, parameter in model.named_parameters():
        weight = parameter.detach().numpy()
        if parameter_name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates channel i with channel i + head_dim / 2, and llama.cpp rotates adjacent channels.
            weight = (
                weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
            )
        writer.add_tensor(names.get_name(parameter_name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class LlamaCpp:
    """The programs in `bin_directory`, run on `thread_count` threads."""

    bin_directory: Path
    thread_count: int

    def quantize(self, source: Path, path: Path, kind: str) -> None:
        command = [self.bin_directory / "llama-quantize", source, path, kind, str(self.thread_count)]
        subprocess.run(command, check=True, capture_output=True)

    def measure_accuracy(self, path: Path, reference: GenerativeSession, sample_set: SampleSet) -> dict[str, Estimate]:
        """The programs take text, so `reference` runs on the tokens that llama.cpp makes of each window."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(reference.directory.path)
        accumulator = GenerationAccumulator()
        for sample in sample_set.samples:
            token_ids, logits = self._compute_logits(path, tokenizer.decode(sample.token_ids))
            accumulator.add_logits(logits[:-1], reference.compute_logits(token_ids[None, :-1])[0], token_ids[1:])
        return accumulator.compute_metrics()

    def measure_speed(self, path: Path) -> tuple[float, float, int]:
        """On `bench`'s workload: the prompt's milliseconds, tokens a second, and the peak bytes of the process."""
        prompt, _ = self._run_bench(path, "-p", DEFAULT_PROMPT_LENGTH, "-n", 0)
        generation, peak_bytes = self._run_bench(path, "-p", 0, "-d", DEFAULT_PROMPT_LENGTH, "-n", STEP_COUNT)
        return prompt["avg_ns"] / 1e6, generation["avg_ts"], peak_bytes

    def _compute_logits(self, path: Path, text: str) -> tuple[np.ndarray, np.ndarray]:
        with create_temporary_directory() as directory:
            (directory / "prompt.txt").write_bytes(text.encode())
            options = ["--binary-file", directory / "prompt.txt", "--no-escape", "-o", directory / "results.gguf"]
            command = [self.bin_directory / "llama-results", "-m", path, "-t", str(self.thread_count), "-c", "512"]
            subprocess.run([*command, *options], check=True, capture_output=True)
            tensors = {x.name: np.array(x.data) for x in gguf.GGUFReader(directory / "results.gguf").tensors}
        token_ids = tensors["tokens"].astype(np.int64)
        return token_ids, tensors["logits"].reshape(len(token_ids), -1)

    def _run_bench(self, path: Path, *options: object) -> tuple[dict, int]:
        command = [self.bin_directory / "llama-bench", "-m", path, "-t", self.thread_count, "-r", 10, "-o", "jsonl"]
        arguments, peak_bytes = list(map(str, [*command, *options])), 0
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:  # `ru_maxrss` would start from this process's own peak.
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak_bytes = 1024 * int(peak[1]) if peak else peak_bytes
                time.sleep(0.1)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, arguments)
            return json.loads(process.stdout.read()), peak_bytes

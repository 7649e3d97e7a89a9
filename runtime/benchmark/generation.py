"""Runs the measurements of `bench` on generative models: time to first token, and tokens a second."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxpress.runtime.benchmark.generation_memory import measure_generation_cost
from onnxpress.runtime.benchmark.latency import ROUND_COUNT, Latency
from onnxpress.runtime.benchmark.profiler import profile_operators
from onnxpress.runtime.benchmark.runner import Timing
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.generation.workload import Workload
from onnxpress.runtime.progress import Progress


@dataclass(frozen=True)
class GenerationTiming(Timing):
    """A directory's row. `latency`, `speedup` and the profile describe one decoding step through the KV cache.

    Attributes:
        first_token: The time of the encoder, if there is one, and of the prompt.
    """

    first_token: Latency

    @property
    def tokens_per_second(self) -> float:
        return self.rows_per_second


def measure_generation_timings(
    sessions: Sequence[GenerativeSession], batch_size: int, length: int | None, seconds: float, progress: Progress
) -> Iterator[GenerationTiming]:
    """One row per session, on prompts of `length` tokens."""
    workloads = [Workload.create(session, batch_size, length) for session in sessions]
    progress("Timing", 0, 0)
    latencies = time_generations(list(zip(sessions, workloads, strict=True)), seconds)
    for index, (session, workload, (first_token, step)) in enumerate(zip(sessions, workloads, latencies, strict=True)):
        progress("Measuring load time and memory", index, len(sessions))
        cost = measure_generation_cost(session, batch_size, length)
        session.compute_logits(workload.input_ids, None, workload.encoder_inputs)
        profile = profile_operators(session.decoder, session.list_step_inputs(workload.input_ids[:, -1:]))
        yield GenerationTiming(
            session.directory.path,
            session.directory.size_bytes,
            session.decoder.provider,
            session.decoder.threads,
            batch_size,
            {name: x.shape for name, x in (workload.encoder_inputs or {"input_ids": workload.input_ids}).items()},
            cost.load_ms,
            cost.load_peak_bytes,
            cost.peak_bytes,
            step,
            step.estimate_speedup_over(latencies[0][1]) if index else None,
            profile.nodes,
            profile.slowest,
            first_token,
        )


def time_generations(
    runs: Sequence[tuple[GenerativeSession, Workload]], seconds: float
) -> list[tuple[Latency, Latency]]:
    """Each run's latency of the first token and of a later one, from interleaved rounds of about `seconds` in all."""
    rounds: list[list[list[list[float]]]] = [[] for _ in runs]  # By run, round, generation and token.
    for session, workload in runs:
        workload.time_tokens(session)  # Warm-up: onnxruntime's arena grows with the cache.
    for round_index in range(ROUND_COUNT):
        for (session, workload), run_rounds in list(zip(runs, rounds, strict=True))[:: -1 if round_index % 2 else 1]:
            workload.compute_logits(session)  # The previous session's threads still spin.
            deadline, generations = time.perf_counter() + seconds / ROUND_COUNT, list[list[float]]()
            while not generations or time.perf_counter() < deadline:
                generations.append(workload.time_tokens(session))
            run_rounds.append(generations)
    return [
        (
            Latency.from_rounds([[tokens[0] for tokens in generations] for generations in run_rounds]),
            Latency.from_rounds([[x for tokens in generations for x in tokens[1:]] for generations in run_rounds]),
        )
        for run_rounds in rounds
    ]

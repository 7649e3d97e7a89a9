"""Load time and peak memory of a generative model's directory, measured in a subprocess."""

import json
import sys

from onnxpress.runtime.benchmark.memory import LoadCost, measure_in_subprocess, read_peak_bytes
from onnxpress.runtime.generation.session import GenerativeSession
from onnxpress.runtime.generation.workload import Workload


def measure_generation_cost(session: GenerativeSession, batch_size: int, length: int | None) -> LoadCost:
    """Load all the session's graphs in one subprocess, and generate from a prompt of `length` tokens."""
    path, decoder = session.directory.path, session.decoder
    return measure_in_subprocess(__name__, [str(path), decoder.provider, decoder.threads, batch_size, length])


def _measure_in_this_process(
    path: str, provider: str, threads: int, batch_size: int, length: int | None
) -> list[float | None]:
    session = GenerativeSession(path, provider, threads)
    load_peak_bytes = read_peak_bytes()
    Workload.create(session, batch_size, length).time_tokens(session)
    peak_bytes = load_peak_bytes and max(load_peak_bytes, read_peak_bytes() or 0)
    return [1000 * session.load_seconds, load_peak_bytes, peak_bytes]


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_measure_in_this_process(*json.loads(sys.argv[1])))}")

"""Everything that works on a finished file: sessions, data, metrics, benchmarks and the server. Never imports torch."""

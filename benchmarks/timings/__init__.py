"""The latency of every command and endpoint, at two database sizes: `python -m benchmarks.timings`."""

"""Speed and memory beside other implementations. Run `python -m benchmarks --help`."""

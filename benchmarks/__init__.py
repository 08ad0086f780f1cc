"""Each figure beside its peer, in one run. See docs/benchmarks.md."""

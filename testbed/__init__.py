"""What the tests and the benchmarks both need: graphs, judges and trained models. Not installed."""

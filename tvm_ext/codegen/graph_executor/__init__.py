"""The output format that TVM's graph executor runs."""

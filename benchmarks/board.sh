#!/usr/bin/env bash
# Run this on a board: our latency over LiteRT's or ONNX Runtime's, with the set-up that it needs.
# Arguments go to benchmarks/latency/run.py, as in `--threads 1 4` or `--models resnet18`.
. "$(dirname "$0")/../ci/environment.sh"
use_environment peers
models=(tflm_mobilenet_v2_int8 tiny_resnet_int8 tiny_vww_f32)
python -m testbed.fetch "${models[@]}"
python -m benchmarks.latency.run --against --models "${models[@]}" "$@"

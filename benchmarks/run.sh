#!/usr/bin/env bash
# The benchmark, with its set-up. Arguments go to benchmarks/latency/run.py.
. "$(dirname "$0")/../ci/environment.sh"
use_environment dev
# Without its dependencies, which would bring its telemetry package.
pip install --quiet --disable-pip-version-check --no-deps openvino
pip install --quiet --disable-pip-version-check onnx-ir sympy # for ONNX Runtime's 4-bit quantizer and its optimiser
python -m benchmarks.latency.run "$@"

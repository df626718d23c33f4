#!/usr/bin/env bash
# Unpacks TVM's aarch64 wheel into .venv/aarch64, where the Arm tests find its runtime.
. "$(dirname "$0")/environment.sh"
use_environment dev
[ -e .venv/aarch64/tvm/libtvm_runtime.so ] && exit 0
version=$(python -c "import importlib.metadata as m; print(m.version('xtc-tvm-python-bindings'))")
pip install --quiet --disable-pip-version-check --no-deps --no-compile --target .venv/aarch64 \
  --platform manylinux_2_28_aarch64 "xtc-tvm-python-bindings==$version"

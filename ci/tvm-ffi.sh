#!/usr/bin/env bash
# Makes .venv/tvm-ffi, an environment with today's TVM FFI and without TVM 0.19, for its test.
. "$(dirname "$0")/environment.sh"
use_environment dev
[ -x .venv/tvm-ffi/bin/tvm-ffi-config ] && exit 0
python -m venv --without-pip .venv/tvm-ffi
pip --python .venv/tvm-ffi/bin/python install --quiet --disable-pip-version-check \
  'apache-tvm-ffi>=0.1.16,<0.2' numpy

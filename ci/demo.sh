#!/usr/bin/env bash
# Stock TVM against tvm_ext on a built-in network.
. "$(dirname "$0")/environment.sh"
use_environment
tvm-ext demo "$@"

#!/usr/bin/env bash
# Style, types, and the direction of imports.
. "$(dirname "$0")/environment.sh"
use_environment dev
ruff check .
ruff format --check .
mypy
lint-imports

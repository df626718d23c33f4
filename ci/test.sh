#!/usr/bin/env bash
# The tests. Arguments go to pytest.
. "$(dirname "$0")/environment.sh"
use_environment dev
pytest --quiet --numprocesses auto --dist loadfile "$@"

# Sourced by the other scripts. `use_environment EXTRAS` makes .venv if need be, installs the
# checkout into it, and activates it. Set PYTHON to choose the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

use_environment() {
  [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  local stamp=".venv/installed-${1:-base}"
  if ! cmp -s setup.py "$stamp"; then
    echo "Installing tvm_ext${1:+[$1]} into .venv; the first time takes a few minutes." >&2
    pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    cp setup.py "$stamp"
  fi
}

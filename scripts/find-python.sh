#!/bin/sh
# Prints the path of the Python version in .python-version. uv downloads it if it is not on PATH.
set -eu
version=$(cat "$(dirname "$0")/../.python-version")
"python$version" -c 'import ensurepip, sys; print(sys._base_executable)' 2>/dev/null && exit

cd / # pyenv's python3 fails in a directory that names a version which is not installed
if ! command -v uv >/dev/null; then
  tools=$(mktemp -d)
  trap 'rm -rf "$tools"' EXIT
  python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet uv >&2
  PATH=$tools/bin:$PATH
fi
uv python find --managed-python --system "$version" 2>/dev/null && exit
uv python install --no-bin "$version" >&2
uv python find --managed-python --system "$version"

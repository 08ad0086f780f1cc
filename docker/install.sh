#!/bin/sh
# Installs the project in the current directory, at the pinned versions, into a new environment.
set -eu
"$(scripts/find-python.sh)" -m venv "$1"
"$1/bin/pip" install --no-cache-dir --constraint constraints.txt '.[cuda,onnx,pose,ray]'
"$1/bin/jolo" --help >/dev/null

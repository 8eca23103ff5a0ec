#!/bin/sh
# The checks that need Node. `make conformance` runs this with node, npm, nginx and pytest on PATH.
set -eu
cd "$(dirname "$0")"

if ! cmp -s package.json node_modules/.installed; then
    npm install --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel=error
    cp package.json node_modules/.installed
fi

cd ../..
exec pytest -v tests/conformance/checks.py "$@"

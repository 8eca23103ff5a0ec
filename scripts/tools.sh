#!/bin/sh
# tools.sh PROGRAM=PACKAGE...: install programs from conda-forge, and link each into .tools/bin.
# Only these are linked, because Valkey's package also has a program named redis-server.
set -eu
tools=${TOOLS:-$(cd "$(dirname "$0")/.." && pwd)/.tools}
mkdir -p "$tools/bin"

for wanted in "$@"; do
    program=${wanted%%=*}
    if [ ! -x "$tools/conda/bin/$program" ]; then
        if ! command -v micromamba >/dev/null 2>&1; then
            command -v "$program" >/dev/null 2>&1 && continue
            echo "$program is needed. Install ${wanted#*=}, or micromamba so that this script can." >&2
            exit 1
        fi
        action=create
        [ -d "$tools/conda/conda-meta" ] && action=install
        micromamba "$action" --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge "${wanted#*=}"
    fi
    ln -sf "../conda/bin/$program" "$tools/bin/$program"
done

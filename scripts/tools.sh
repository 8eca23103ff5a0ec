#!/bin/sh
# tools.sh PROGRAM=PACKAGE...: install into .tools/conda, from conda-forge, the programs that are not there yet.
set -eu
prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/conda

for wanted in "$@"; do
    program=${wanted%%=*}
    [ -x "$prefix/bin/$program" ] && continue
    if ! command -v micromamba >/dev/null 2>&1; then
        command -v "$program" >/dev/null 2>&1 && continue
        echo "$program is needed. Install ${wanted#*=}, or micromamba so that this script can." >&2
        exit 1
    fi
    action=create
    [ -d "$prefix/conda-meta" ] && action=install
    micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${wanted#*=}"
done

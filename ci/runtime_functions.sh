#!/usr/bin/env bash
# Runs the named stages, in an environment that has mxpool[cpu,dev]:
#   ci/runtime_functions.sh sanity_check unittest_cpu
set -euo pipefail
cd "$(dirname "$0")/.."

sanity_check() {
    ruff check .
    ruff format --check .
    mypy
    lint-imports
}

unittest_cpu() {
    python -m pytest -q tests/python/cpu
}

unittest_gpu() {
    python -m pytest -q tests/python/gpu
}

# Builds a wheel, and installs and runs it outside the checkout. So too from this repository's URL.
# Set PYTHONS to the interpreters to try.
packaging() {
    local repository=$PWD work python
    work=$(mktemp -d)
    for python in ${PYTHONS:-python3.10 python3.11 python3.12}; do
        "$python" -m venv --clear "$work/env"
        "$work/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$work/env" "git+file://$repository"
        for source in "$(echo "$work"/env/mxpool-*.whl)[cpu]" "mxpool[cpu] @ git+file://$repository"; do
            "$work/env/bin/pip" install --quiet "$source"
            (cd "$work" && env/bin/python -c "import mxnet, mxpool" && env/bin/mxpool demo)
            "$work/env/bin/pip" uninstall --quiet --yes mxpool
        done
    done
    rm -rf "$work"
}

for stage in "$@"; do
    echo "== $stage"
    "$stage"
done

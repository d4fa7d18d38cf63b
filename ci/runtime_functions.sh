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

# On a GPU. Needs only NumPy, CuPy, Numba, pytest and compute-sanitizer, and not even the bridge.
unittest_cupy() {
    export PYTHONPATH=src
    python -c "import cupy; cupy.cuda.Device().use()"  # or the tests would only skip
    python -m pytest -q tests/python/gpu -k cupy
    for tool in memcheck racecheck; do
        compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all \
            python -m pytest -q tests/python/gpu -k "cupy and (each_way or odd_offset or equal_indices)"
    done
}

# Needs no GPU, but installs mxnet-cu112, which is 500 MB, into an environment of its own.
unittest_gpu_dispatch() {
    python3 -m venv .venv-cu112
    .venv-cu112/bin/pip install --quiet ".[cu112]" pytest
    mkdir -p .venv-cu112/cuda
    .venv-cu112/bin/python tests/python/stand_in/build.py .venv-cu112/cuda
    for suite in tests/python/stand_in/test_*.py; do
        LD_LIBRARY_PATH=$PWD/.venv-cu112/cuda .venv-cu112/bin/python -m pytest -q "$suite"
    done
}

# Builds a wheel, and installs and runs it outside the checkout. So too from this repository's URL.
# Set PYTHONS to the interpreters to try.
packaging() {
    local repository=$PWD work python
    work=$(mktemp -d)
    for python in ${PYTHONS:-python3.10 python3.11 python3.12}; do
        "$python" -m venv --clear "$work/env"
        "$work/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$work/env" "git+file://localhost$repository"
        for source in "$(echo "$work"/env/mxpool-*.whl)[cpu]" "mxpool[cpu] @ git+file://localhost$repository"; do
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

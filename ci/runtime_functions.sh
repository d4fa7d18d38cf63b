#!/usr/bin/env bash
# Runs the named stages, in an environment that has mxpool[cpu,dev]:
#   ci/runtime_functions.sh sanity_check unittest_cpu
set -euo pipefail
cd "$(dirname "$0")/.."

# Two workers, whose idle OpenMP threads must not spin on each other's cores.
side_by_side() {
    OMP_WAIT_POLICY=passive python -m pytest -q --numprocesses 2 --dist worksteal "$@"
}

sanity_check() {
    ruff check .
    ruff format --check .
    mypy
    lint-imports
}

unittest_cpu() {
    side_by_side tests/python/cpu
}

unittest_gpu() {
    side_by_side tests/python/gpu
}

# On a GPU. Needs only NumPy, CuPy, Numba, pytest and compute-sanitizer, and not even the bridge.
unittest_cupy() {
    python -c "import cupy; cupy.cuda.Device().use()"  # or the tests would only skip
    python -m pytest -q tests/python/gpu -k cupy
    for tool in memcheck racecheck; do
        compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all \
            python -m pytest -q tests/python/gpu -k "cupy and (each_way or odd_offset or equal_indices)"
    done
}

# Makes an environment in the folder $1 with mxnet-cu112, which is 500 MB, and stand-in libraries.
cuda_wheel() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --editable ".[cu112]" hypothesis pytest
    stand_ins "$1"
}

stand_ins() {
    rm -rf "$1/cuda"
    mkdir -p "$1/cuda" "$1/host_gpu"
    "$1/bin/python" tests/python/stand_in/build.py "$1/cuda"
}

# Runs pytest in such an environment. Its processes share the kernels that the host has compiled.
on_stand_ins() {
    LD_LIBRARY_PATH=$1/cuda HOST_GPU_CACHE=$1/host_gpu "$1/bin/python" -m pytest -q "${@:2}"
}

# Each suite chooses whose kernels a GPU runs, and so needs a process of its own.
dispatch_tests() {
    for suite in tests/python/stand_in/test_*.py; do
        on_stand_ins "$1" "$suite"
    done
}

# Needs no GPU.
unittest_gpu_dispatch() {
    cuda_wheel "$PWD/.venv-cu112"
    dispatch_tests "$PWD/.venv-cu112"
}

# The CPU operators' tests and the dispatch tests on each supported CUDA wheel, or on those in WHEELS.
# The wheels take turns in one environment, so the bridge and the kernels are compiled once.
unittest_wheels() (
    installed=mxnet-cu112 work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    supported="from mxpool.native.abi.builds import *; print(*SUPPORTED_BUILDS.values())"
    wheels=${WHEELS:-$(python -c "$supported" | grep -o 'mxnet-cu[0-9]*')}
    headers=$(python -c "import mxnet; print(mxnet.__path__[0])")/include  # the bridge's
    cuda_wheel "$work"
    for wheel in $wheels; do
        echo "== $wheel"
        "$work/bin/pip" uninstall --quiet --yes "$installed"
        "$work/bin/pip" install --quiet --no-deps --no-compile "$wheel==1.9.1"
        installed=$wheel
        diff -r "$headers" "$work"/lib/python*/site-packages/mxnet/include
        stand_ins "$work"
        LD_LIBRARY_PATH=$work/cuda "$work/bin/mxpool" check cpu | grep -E "\($wheel\)"
        on_stand_ins "$work" -k "not other_formats" \
            tests/python/cpu/test_{operator,known_cases,onednn_formats,second_order,unpool,foreign_memory,stock_faults,stock_passes}.py
        dispatch_tests "$work"
    done
)

# All 34 zoo models, GluonCV's, and examples/classify.py, which downloads 47 MB of weights once.
unittest_models() {
    python -m pip install --quiet --editable ".[cpu,dev,models]"
    python -m pytest -q tests/python/models
}

# The long versions of the fuzzers and the load tests.
soak() {
    python -m pytest -q tests/python/cpu/test_{faults,fuzz,maps}.py --soak
    python tests/python/common/damage.py 100000 "${SEED:-1}"
    MXNET_SUBGRAPH_VERBOSE=0 python tests/python/common/routes.py 0 5000
    MXNET_SUBGRAPH_VERBOSE=0 python tests/python/common/routes.py 5000 7000 accelerate
    MXNET_SUBGRAPH_VERBOSE=0 python tests/python/common/routes.py 7000 7300 bfloat16
}

# The operator's tests, on a bridge that is built with AddressSanitizer.
address_sanitizer() {
    local work
    work=$(mktemp -d)
    cp -r pyproject.toml setup.py MANIFEST.in README.md LICENSE _mxpool_numpy_aliases.py mxpool "$work"
    CFLAGS="-fsanitize=address -g" CXXFLAGS="-fsanitize=address -g" LDFLAGS=-fsanitize=address \
        python -m pip install --quiet --no-deps --target "$work/site" "$work"
    grep -q __asan_report "$work"/site/mxpool/native/_bridge*.so
    # The sanitizer must find the C++ runtime at the start. MXNet frees little at exit.
    # Python looks in the current folder first, so the tests start in that copy.
    (cd "$work/site" && ASAN_OPTIONS=detect_leaks=0 \
        LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \
        python -m pytest -q "$OLDPWD"/tests/python/cpu/test_{operator,known_cases,onednn_formats,second_order,unpool,convolution,fused_layers,subgraph,direct_call,optimizer,foreign_memory,stock_faults}.py)
    rm -rf "$work"
}

# Reads of freed memory inside MXNet, which AddressSanitizer cannot see. Needs valgrind. It takes
# the CUDA wheel, since only that one looks at an operator's closure again after running it.
valgrind() (
    cuda_wheel "$PWD/.venv-cu112"
    export LD_LIBRARY_PATH=$PWD/.venv-cu112/cuda
    export NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+f16c,+fma  # valgrind has no AVX-512
    calls=".venv-cu112/bin/python tests/python/common/brief_calls.py" log=.venv-cu112/valgrind.log
    $calls  # so that nothing compiles under it
    command valgrind --undef-value-errors=no --log-file=$log $calls
    if grep -B14 "free'd" $log; then return 1; fi
    echo "no freed memory was touched"
)

# MXNet's own tests, with the plugin. Set MXNET_SOURCE to a source tree of 1.9.
upstream_tests() {
    local shims=$PWD/tests/python/common work suite failed=0
    work=$(mktemp -d)
    mkdir "$work/tests"
    cp -r "${MXNET_SOURCE:?}/tests/python" "$work/tests"  # where they cannot find the tree's own mxnet
    run() { (cd "$work" && PYTHONPATH=$shims python -m pytest -q -rfEs -W ignore -p with_mxpool "$@") || failed=1; }
    run tests/python/unittest/test_{operator,numpy_op}.py -k "(pool or roi or upsampling or bilinear_resize) and not deformable and not rroi"
    for suite in unittest/test_gluon{,_contrib,_model_zoo} quantization/test_quantization \
        mkl/test_{mkldnn,bf16_operator,contrib_amp,subgraph,quantization_mkldnn}; do
        run "tests/python/$suite.py" -k "not quantized_rnn"  # which fails without the plugin too
    done
    for suite in unittest/test_{gluon,module,executor,subgraph,subgraph_op} mkl/test_subgraph; do
        # Two of these want stock's very rounding: they allow 1e-6, and BatchNorm differs by up to 2e-5.
        run --accelerate "tests/python/$suite.py" -k "not test_slice_batchnorm"
    done
    rm -rf "$work"
    return $failed
}

# Builds a wheel, and installs and runs it outside the checkout. So too from this repository's URL.
# Set PYTHONS to the interpreters to try.
packaging() {
    local repository=$PWD work python
    local imports="import mxnet, mxpool.ops.pooling.cuda.source as cuda; cuda.templates()"
    work=$(mktemp -d)
    for python in ${PYTHONS:-python3.10 python3.11 python3.12}; do
        "$python" -m venv --clear "$work/env"
        "$work/env/bin/pip" wheel --quiet --no-deps --wheel-dir "$work/env" "git+file://localhost$repository"
        for source in "$(echo "$work"/env/mxpool-*.whl)[cpu]" "mxpool[cpu] @ git+file://localhost$repository"; do
            "$work/env/bin/pip" install --quiet "$source"
            (cd "$work" && env/bin/python -c "$imports" && env/bin/mxpool demo)
            "$work/env/bin/pip" uninstall --quiet --yes mxpool
        done
    done
    rm -rf "$work"
}

for stage in "$@"; do
    echo "== $stage"
    "$stage"
done

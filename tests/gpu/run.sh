#!/bin/sh
# The GPU suite and then the GPU benchmark, on a real device: run.sh PYTHON [PYTEST ARGUMENTS]
# PYTHON is used as it is, with this checkout on its path, so the machine may be offline.
set -u
python=$1
shift
root=$(cd "$(dirname "$0")/../.." && pwd)
export PYTHONPATH="$root:$root/stub${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
cd "$root" || exit

# Most of the time goes into starting stubs and their contexts, which files can do side by side.
PB_TEST_GPU=real "$python" -m pytest tests/gpu -n 4 --dist loadfile -rfEs "$@"
status=$?
echo "The GPU benchmark, whose rows exist only where there are a GPU and CuPy:"
"$python" -m benchmarks --only gpu || status=1
exit $status

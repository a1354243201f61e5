#!/usr/bin/env bash
# Runs the tests, setting up .venv first if needed. Arguments go to pytest; --vllm tests against a real server.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh
if [[ ${1:-} == --vllm ]]; then
  shift
  exec scripts/test_vllm.sh "$@"
fi
.venv/bin/python -m compileall -q vlmx  # or each process that a test starts may compile it again
# One thread a worker: torch's threads spin against each other when there are more of them than cores.
OMP_NUM_THREADS=1 exec .venv/bin/python -m pytest -q -n 2 --dist worksteal "$@"

#!/usr/bin/env bash
# Builds in place with no network, then runs the GPU tests and the benchmark, going on after any failure.
# Usage: benchmarks/gpu_check.sh [results folder]. With no GPU it rehearses each step on the CPU.
# Needs Python with torch, Triton, pytest, pybind11, ninja and setuptools, and nvcc. The cases on whole
# models also use transformers and peft.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
results=${1:-build/gpu-check}
mkdir -p "$results"
# Compiling is most of the time, so each step runs one process on each core, and none starts workers of its own.
cores=$(env -u OMP_NUM_THREADS nproc) # nproc obeys that variable
jobs=$((cores > 16 ? 16 : cores))
export PYTHONUNBUFFERED=1 TORCHINDUCTOR_COMPILE_THREADS=1 OMP_NUM_THREADS=1
echo "== $jobs processes"
failed=()

# step NAME SECONDS COMMAND...: the limits add up to less than 8 minutes.
step() {
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  timeout "$limit" "$@" >"$results/$name.log" 2>&1 || failed+=("$name")
  echo "== $name: $((SECONDS - start)) s"
}

# in_shards COMMAND...: runs `COMMAND --shard I N` for each I at once.
in_shards() {
  local count=$1
  shift
  seq 0 $((count - 1)) | xargs -P "$count" -I{} "$@" --shard {} "$count"
}
export -f in_shards

if arch=$("$python" -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())' 2>/dev/null); then
  tests=(-m gpu) cases=()
else
  arch=9.0 tests=(tests/modules/test_modules.py) cases=(--only '^dropout 64 ' --rounds 1)
fi

TORCH_CUDA_ARCH_LIST=$arch step build 50 "$python" setup.py build_ext --inplace
step self-check 30 "$python" -m fastdrop
# Interrupted, pytest still prints its failures.
step tests 225 bash -c 'in_shards "$@"' - "$jobs" timeout -s INT 215 "$python" -m pytest -q --tb=short --show-capture=no "${tests[@]}"
step benchmark 170 "$python" -m benchmarks.run --jobs "$jobs" --rounds 5 "${cases[@]}" --csv "$results/results.csv"

cat "$results/self-check.log"
grep -E '^(FAILED|ERROR)' "$results/tests.log" | cut -c1-160 | head -20
grep -E '[0-9]+ (passed|failed)' "$results/tests.log"
grep '^|' "$results/benchmark.log" | tee "$results/table.md"
[ ${#failed[@]} = 0 ] || { echo "failed: ${failed[*]}; see the logs in $results"; exit 1; }

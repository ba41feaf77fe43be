#!/usr/bin/env bash
# Checks and times fastdrop on a GPU with no network, the most important things first, in calls of under ten minutes.
# Usage: benchmarks/gpu_check.sh [results folder]. Call it until it says that every step has run: four or five times.
#
# Each step writes as it goes, to log.txt and a CSV file. steps.txt lists the steps that have run; delete a line to
# repeat one. The folder is all that another machine needs to go on from there.
# Needs torch, Triton, pytest, pybind11, ninja, setuptools and nvcc. Whole models also use transformers and peft.
#   PYTHON     the interpreter
#   LIMIT      the seconds that one call may take
#   ONLY       a regular expression for the steps to run
#   BUILT      if set, the extension was built beforehand
#   REHEARSE   if set, one small case of each step, and no build; for a stand-in that has no values
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} results=${1:-build/gpu-check} limit=${LIMIT:-570} rehearse=${REHEARSE:-}
log=$results/log.txt steps=$results/steps.txt
mkdir -p "$results" && touch "$log" "$steps" || exit 2
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export FASTDROP_CHECK=0 # self-check and first-use check the kernels regardless
jobs=$(env -u OMP_NUM_THREADS nproc) # nproc obeys that variable
[ -z "$rehearse" ] || jobs=1
jobs=$((jobs > 16 ? 16 : jobs)) first_line=$(($(wc -l <"$log") + 1))

finish() {
  tail -n "+$first_line" "$log" | grep -E '^(FAILED|ERROR)|^\w*Error|FAILED in' | cut -c1-160 | head -30
  echo "$1 The results are in $results."
  cat "$steps"
  exit "$(grep -cvm1 ' passed ' "$steps")"
}

# run NAME SECONDS COMMAND...: sets $outcome.
run() {
  local name=$1 seconds=$2 start=$SECONDS
  shift 2
  echo "== $name" | tee -a "$log"
  if timeout -k 10 "$seconds" "$@" >>"$log" 2>&1 </dev/null; then
    outcome=passed
  elif [ $((SECONDS - start)) -ge $((seconds - 10)) ]; then
    outcome=stopped
  else
    outcome=failed
  fi
  outcome="$name $outcome after $((SECONDS - start)) s"
}

# step NAME SECONDS COMMAND...: a step that might not end in time waits for the next call, unless it is this one's first.
step() {
  [[ $1 =~ ${ONLY:-.} ]] && ! grep -q "^$1 " "$steps" || return 0
  [ -z "${started:-}" ] || [ $((SECONDS + $2 + 10)) -le "$limit" ] || finish "Call again to go on with $1."
  started=1
  run "$@"
  echo "$outcome" >>"$steps"
}

# Compiling is most of a test's time, so each core runs a share of them, and none starts workers of its own.
# Interrupted, pytest still prints its failures.
tests() {
  local name=$1 seconds=$2 shards='seq 0 $(($0 - 1)) | xargs -P "$0" -I{} "$@" --shard {} "$0"'
  shift 2
  step "$name" "$seconds" env TORCHINDUCTOR_COMPILE_THREADS=1 bash -c "$shards" "$jobs" timeout -s INT -k 8 $((seconds - 10)) \
    "$python" -m pytest -q -m gpu --tb=short --show-capture=no --continue-on-collection-errors -p no:cacheprovider "$@"
}

# timing NAME SECONDS SUBCOMMAND REHEARSED_CASE OPTIONS...
timing() {
  local name=$1 seconds=$2 command=$3 small=(--only "$4" --rounds 1)
  shift 4
  [ -n "$rehearse" ] || small=()
  step "$name" "$seconds" "$python" -m benchmarks "$command" --device cuda --csv "$results/$command.csv" "$@" "${small[@]}"
}

# Each call may find a bare machine. On a used one, these two have nothing to do.
if [ -z "$rehearse" ]; then
  [ -n "${BUILT:-}" ] || TORCH_CUDA_ARCH_LIST=native run build 100 "$python" setup.py build_ext --inplace
  ready='from fastdrop.backends import native; from fastdrop.runtime import loader; loader.load(); assert native.has_cuda()'
  run runtime 100 "$python" -c "$ready"
  [[ $outcome == *passed* ]] || { tail -40 "$log"; exit 2; }
fi

# 1. The values that users get.
defaults=(tests/runtime/test_{default_paths,streams,other_streams}.py tests/gpu_kernels/test_race.py tests/test_enable_inductor.py)
defaults+=(tests/gpu_kernels/test_attention_{kernels,in_training}.py tests/conversion/test_convert_attention.py)
first_use=tests/test_first_use.py
step self-check 180 "$python" -m fastdrop
if [ -z "$rehearse" ]; then
  fewer=$((jobs > 10 ? 10 : jobs)) # each float64 oracle may take several GB
  jobs=$fewer tests default-paths 300 "${defaults[@]}"
  tests first-use 180 "$first_use"
else
  tests default-paths 300 "${defaults[0]}" -k gelu
  tests first-use 180 "$first_use" -k 'tf32 and bias'
fi
# 2. Whole models.
timing padded-models 120 whole '^padded BERT 128' --only 'padded.* 512'
timing stochastic-depth 90 depth ConvNeXt --rounds 5
timing whole-models 300 whole '^BERT 128' --only '^(?!padded)'
timing attention 240 gpu-attention '^causal 32x12x512x64'
timing lora 150 lora 'branch, bf16' --rounds 21 ${rehearse:+--ranks 8}
timing compiled 240 compiled SwiGLU
timing host-layers 120 host 'norm first' --rounds 15 --only '^(?!.*compiled).*(layer|BERT|Llama)'
# 3. The rest.
timing host-ops 60 host '^dropout$' --only '^(?!.*(layer|BERT|Llama|compiled))'
if [ -z "$rehearse" ]; then
  tests other-tests 300 -m 'gpu and not huge' "${defaults[@]/#/--ignore=}" --ignore="$first_use"
else
  tests other-tests 300 tests/ops/test_norm.py -k 'two_normalised and not triton'
fi
jobs=1 tests huge-tensors 90 -m 'gpu and huge' ${rehearse:+tests/ops/test_layouts.py -k 'not triton'}
TORCHINDUCTOR_COMPILE_THREADS=1 timing kernels 240 ops '^bert p=0.1$' --jobs "$jobs" --rounds 5
FASTDROP_RUNTIME=0 timing host-in-python 90 host '^dropout, no runtime' --rounds 15 --only '^(?!.*(new lengths|compiled))'
timing host-compiled 120 host '^GELU, dropout$' --rounds 15 --only compiled
finish "Every step has run."

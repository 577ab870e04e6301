#!/bin/bash
# Fuzzes the runner's parsers with libFuzzer, ASan and UBSan, all at once. See docs/fuzzing.md.
#
#   scripts/fuzz.sh [SECONDS] [NAME...]     (default: 600 seconds, every harness; 0 only replays)
#
#   BUILD_DIR  where the programs, corpora, logs and failing inputs go (default: build/fuzz)
#   FUZZ_CXX   a clang++ that has libFuzzer (default: clang++-14, which is installed if missing)
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh

# What each harness links, besides its own file and `common`.
common="fuzz/stand_ins src/base/text src/base/tensor"
declare -A sources=(
    [json]="fuzz/json_mutator src/package/json src/package/manifest src/package/plan
            src/package/sizes src/package/signature src/package/controls src/package/steps
            src/runtime/open_plan src/runtime/open_memory src/runtime/size_values
            src/runtime/random_bits src/runtime/step_errors src/runtime/tensor_table
            src/runtime/kernel_context src/runtime/workspace src/runtime/thread_pool
            src/runtime/cpu_topology src/runtime/cpu_list src/base/allocator src/base/file
            src/base/growing_buffer src/state/state fuzz/open_walk"
    [generation]="src/package/json src/generation/description src/generation/sampler tools/requests
                  src/runtime/random_bits src/base/file"
    [params]="src/package/params"
    [npz]="src/npz/npz src/npz/zip src/npz/npy src/npz/inflate src/npz/convert src/base/file"
    [tar]="src/package/tar"
    [elf]="src/runtime/elf_file src/runtime/elf_loader src/runtime/cpu_features src/base/file
           src/runtime/cpu_list src/runtime/cpu_quirks"
    [program_cache]="src/opencl/cache_format"
    [rpc]="fuzz/rpc_stand_ins fuzz/rpc_greeting tools/rpc_wire tools/rpc_session tools/rpc_kernels
           tools/options tools/random_inputs src/npz/convert src/base/file src/runtime/cpu_topology
           src/runtime/cpu_list src/runtime/thread_pool tools/rpc_peers"
)

seconds=${1:-600}
names=("${@:2}")
(( ${#names[@]} )) || names=(json generation params npz tar elf program_cache rpc)
usage() {
    echo "$1 Usage: scripts/fuzz.sh [SECONDS] [NAME...], with names from: ${!sources[*]}" >&2
    exit 2
}
[[ $seconds =~ ^(0|[1-9][0-9]*)$ ]] || usage "'$seconds' is not a number of seconds."
for name in "${names[@]}"; do
    [[ -n $name && -n ${sources[$name]:-} ]] || usage "There is no harness '$name'."
done

[[ -n ${FUZZ_CXX:-} ]] || install_system_packages clang-14 libclang-rt-14-dev llvm-14 gcc zlib1g-dev
python -c 'import numpy, tvm_ffi' 2>/dev/null || install_project
build=$(realpath -m "${BUILD_DIR:-build/fuzz}")
headers=$(python -c 'import importlib.util as u; print(u.find_spec("tvm_ffi").origin)')
cxx=("${FUZZ_CXX:-clang++-14}" -std=c++17 -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS
     -fsanitize=address,undefined -fno-sanitize-recover=all -ffunction-sections
     -Irunner_cpp/{include,src,tools} -isystem "$(dirname "$headers")/include")

object_of() { echo "$build/objects/${1//\//-}.o"; }

compile() {
    local source=runner_cpp/$1.cc object coverage=-fsanitize=fuzzer-no-link
    object=$(object_of "$1")
    if [[ $object -nt $source && -z $(find runner_cpp -name '*.h' -newer "$object") ]]; then
        return
    fi
    # The harnesses' own branches would only distract the fuzzer and inflate its coverage.
    [[ $1 != fuzz/* || $1 == fuzz/rpc_greeting ]] || coverage=
    rm -f "$object"
    "${cxx[@]}" $coverage -c "$source" -o "$object"
}

fuzz() {
    local name=$1 part objects=() flags=(-max_total_time="$seconds")
    for part in "fuzz/${name}_fuzzer" $common ${sources[$name]}; do
        objects+=("$(object_of "$part")")
    done
    "${cxx[@]}" -fsanitize=fuzzer "${objects[@]}" -lz -Wl,--gc-sections -o "$build/$name"
    (( seconds )) || flags=(-runs=0)
    [[ ! -f runner_cpp/fuzz/$name.dict ]] || flags+=(-dict="runner_cpp/fuzz/$name.dict")
    mkdir -p "$build/corpus/$name"
    TIMEFORMAT='cpu_seconds: %U %S'
    { time "$build/$name" "${flags[@]}" -timeout=60 -print_final_stats=1 \
        -artifact_prefix="$build/failures/$name-" "$build"/{corpus,seeds}/"$name"; } \
        &>"$build/$name.log"
}

mkdir -p "$build"/{objects,failures}
python -m runner_cpp.fuzz.write_seeds "$build/seeds"
for part in $(for name in "${names[@]}"; do
    printf '%s\n' "fuzz/${name}_fuzzer" $common ${sources[$name]}
done | sort -u); do
    (( $(jobs -rp | wc -l) < ${JOBS:-$(nproc)} )) || wait -n
    compile "$part" &
done
wait

declare -A processes
for name in "${names[@]}"; do
    rm -f "$build/$name.log"
    fuzz "$name" &
    processes[$name]=$!
done

status=0
for name in "${names[@]}"; do
    if wait "${processes[$name]}"; then
        awk -v name="$name" '
            $2 == "DONE" { runs = substr($1, 2); edges = $4 }
            $1 == "cpu_seconds:" { cpu = $2 + $3 }
            END { printf "%s: nothing found in %s runs, %.0f CPU seconds, %s edges\n",
                         name, runs, cpu, edges }' "$build/$name.log"
    else
        [[ ! -f $build/$name.log ]] || tail -n 60 "$build/$name.log" >&2
        echo "$name: FAILED. Failing inputs are in $build/failures." >&2
        status=1
    fi
done
exit $status

#!/bin/sh
# usage: test_bundle.sh BUILD_DIR, with the stand-in driver on LD_LIBRARY_PATH
set -eu

# At 2 s each, these take 140 of the bundle's 465 s. A quick run starts as many as a full one.
MAX_CONTEXTS=70

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle="$work/a bundle" report="$work/out/moed-report.txt" summary="$work/out/moed-summary.txt"

fail() {
	cat "$report"
	echo "FAILED: $*"
	exit 1
}

# expect PATTERN [FILE]
expect() {
	grep -Eq -e "$1" "${2:-$summary}" || fail "no line of ${2:-$summary} matches $1"
}

# run_bundle EXPECTED_STATUS VARIABLE=VALUE [OPTION...]
run_bundle() {
	expected=$1 setting=$2 status=0
	shift 2
	env TMPDIR="$work/tmp" GPUSIM_HOPPER=1 PYTHON=no-python "$setting" \
		"$bundle/run" --quick --seconds 1200 --step-seconds 600 --out "$work/out" "$@" >"$work/output" 2>&1 || status=$?
	[ $status = "$expected" ] || fail "run exited with $status"
	[ -z "$(ls "$work/tmp")" ] || fail "run left files behind"
	tail -n "$(wc -l <"$summary")" "$work/output" | cmp -s - "$summary" || fail "the output does not end with the summary"
}

# Repeats a quick report's rows until it has the shapes, batch sizes and figures of a full one.
enlarge_report() {
	awk '
	/^== / { step = $0 }
	step ~ /round trip/ && /^ +[18]  / { print; sub(/^     1/, "    64"); sub(/^     8/, "   512") }
	step ~ /merging/ && /^load/ { load = $0 }
	step ~ /merging/ && /^merging/ { print; sub(/1 tokens/, "16 tokens", load); print load }
	step ~ /generating/ && !/^== / && !told++ { print "6 plain 1.0"; print "6 moed 2.0" }
	/^tiny / && $2 != "BF16" { next }
	/^tiny / {
		for (model = 1; model <= 7; model++)
			for (tokens = 1; tokens <= 7; tokens++) {
				$1 = "model-" model; $4 = tokens; $12 = model <= 5 ? 1000 : "-"
				print
			}
		next
	}
	{ print }' "$report"
}

mkdir "$work/tmp" "$work/out"
"$(dirname "$0")/../../scripts/gpu-bundle" --from "$1" "$work/made"
mv "$work/made" "$bundle"
"$(dirname "$0")/../../scripts/gpu-bundle" --from "$1" --link-cases "$work/linked"
if [ ! -L "$work/linked/cases" ] || ! diff -r "$work/linked/cases" "$bundle/cases" >"$report"; then
	fail "--link-cases does not link to the cases"
fi

LD_LIBRARY_PATH="$bundle/lib" ldd "$bundle"/bin/* >"$report"
if grep '=>' "$report" | grep -Fv "=> $bundle/lib/" | grep -Ev 'lib(c|dl|m|pthread|rt)\.so'; then
	fail "the bundle needs more than glibc"
fi

LD_LIBRARY_PATH="$bundle/lib:$LD_LIBRARY_PATH" PYTHONPATH="$bundle/python" python3 -B -c '
import support, moed._native as n; assert all(n.path_of(name) for name in ("moed", "moectl"))' ||
	ldd "$bundle/bin/moed" | grep -q libasan || fail "the Python package does not load"

tactics=mma-sync
if grep -qw sm_90 "$bundle/build.txt"; then
	tactics='mma-sync mma-pdl wgmma fused'
fi

# ---- A sound GPU ----

: >"$work/trace"
chmod 711 "$work" && chmod 666 "$work/trace" # for the process that changes its user
run_bundle 0 GPUSIM_TRACE="$work/trace"
contexts=$(grep -c '^context ' "$work/trace")
echo "The bundle started $contexts contexts."
[ "$contexts" -le $MAX_CONTEXTS ] || fail "$contexts contexts are too many: $(grep '^context ' "$work/trace" | sort | uniq -c)"
grep -h '^SKIPPED' "$report" || true

expect '^card: .*stand-in'
expect '^MPS: off' "$report"
expect 'NOT GPU FIGURES'
expect '^Ceilings: copy [0-9]'
for tactic in $tactics; do
	expect "^passed .* conformance, $tactic, .*: 2 passed, 0 failed"
	expect "^tiny FP8 $tactic +[0-9.]+ +[0-9.]+$"
	expect "^tiny Q4_K $tactic +[0-9.]+ +[0-9.]+$"
	expect "^passed .* back end suite, $tactic: [1-9][0-9]* of "
done
for buffers in host cuda-ipc cuda-vmm; do
	expect "^passed .* conformance, mma-sync, $buffers"
done
[ "$tactics" = mma-sync ] || for format in bf16 fp8 mxfp4 int4; do
	expect "^$format +(mma-sync|mma-pdl|wgmma|fused)$"
done
expect '^tiny, 8 tokens( +[0-9.]+){10}$'
expect '^through moed +[0-9]'
for way in 'one process' stream-ordered direct; do
	expect "^$way( +[0-9.]+){2}$"
done
expect '^batching, .* ([2-8]\.[0-9]+|1\.[1-9][0-9])$'
expect '^--no-batching, .* 1\.00$'
expect '^skipped .* Python: imports: there is no no-python'

first_steps=$(sed -n 's/^== //p' "$report" | sed -n '2,6s/[ ,].*//p' | xargs)
[ "$first_steps" = 'smoke conformance round round layer' ] || fail "the first steps are: $first_steps"

enlarge_report | awk -f "$bundle/summary.awk" >"$summary"
expect '^model-5 BF16 published( +1000){7}$'
expect '^tiny, 512 tokens '
expect '^moed +2.0$'
echo "A full summary has $(wc -l <"$summary") lines and $(wc -c <"$summary") characters."
[ "$(wc -l <"$summary")" -le 99 ] || fail "a full summary has $(wc -l <"$summary") lines"
[ "$(wc -c <"$summary")" -le 11900 ] || fail "a full summary has $(wc -c <"$summary") characters"

# ---- Each failure costs only what needs the broken part ----

run_bundle 1 GPUSIM_FAIL=cuMemCreate:1:801 --only 'trip, tiny|contract, one|vmm|times, mma-sync'
expect '^FAILED .* round trip, tiny: .*cuMemCreate'
expect '^tiny, 8 tokens( +[0-9.]+){7} +FAILED'
expect '^FAILED .* driver contract, one process: 17 of 18'
expect '^FAILED .* conformance, mma-sync, cuda-vmm'
expect '^passed .* layer times'

run_bundle 1 GPUSIM_BREAK=moe_gemm_e4m3_32:idle --only 'times, mma-sync'
expect '^tiny FP8 mma-sync +[0-9.]+ +WRONG$'
expect '^tiny MXFP4 mma-sync +[0-9.]+ +[0-9.]+$'

run_bundle 1 GPUSIM_BREAK=moe_gemm_bf16:idle --only 'smoke test, (mma|wgmma)|times, mma-sync|cuda-ipc'
expect '^FAILED .* smoke test, mma-sync: .*self-check'
expect '^NOT RUN .* layer times, mma-sync: mma-sync was dropped'
[ "$tactics" = mma-sync ] || expect '^passed .* conformance, wgmma, cuda-ipc'

if [ "$tactics" != mma-sync ]; then
	run_bundle 1 GPUSIM_BREAK=moe_wgmma:hang --step-seconds 8 --only 'wgmma|tuning|contract, one'
	expect '^TIMED OUT .* smoke test, wgmma'
	for name in 'layer times, wgmma' 'conformance, wgmma' 'suite, wgmma' tuning; do
		expect "^NOT RUN .* $name"
	done
	expect '^passed .* driver contract'
fi

printf '#!/bin/sh\nexec sleep 600\n' >"$work/slow-python"
chmod +x "$work/slow-python"
run_bundle 1 PYTHON="$work/slow-python" --step-seconds 1 --only Python
expect '^TIMED OUT .* Python: imports'
expect '^NOT RUN .* Python: grouped_mm'

run_bundle 1 GPUSIM_HANG=cuInit --seconds 2
expect '^TIMED OUT .* card and driver'
expect '^NOT RUN .* layer times, mma-sync: no time was left'

run_bundle 1 GPUSIM_SEED=1 --only 'no such step'
expect 'no step matches'

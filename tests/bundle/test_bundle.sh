#!/bin/sh
# usage: test_bundle.sh BUILD_DIR, with the stand-in driver on LD_LIBRARY_PATH
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle="$work/a bundle"

fail() {
	cat "$work/report"
	echo "FAILED: $*"
	exit 1
}

expect() {
	grep -Eq "$1" "$work/report" || fail "no line matches $1"
}

# run_bundle EXPECTED_STATUS SECONDS [VARIABLE=VALUE]
run_bundle() {
	expected=$1 seconds=$2 status=0
	shift 2
	env TMPDIR="$work/tmp" "$@" "$bundle/run" --quick --seconds "$seconds" --only "$only" "$work/report" >/dev/null || status=$?
	[ $status = "$expected" ] || fail "run exited with $status"
	[ -z "$(ls "$work/tmp")" ] || fail "run left files behind"
}

mkdir "$work/tmp"
"$(dirname "$0")/../../scripts/gpu-bundle" --from "$1" "$work/made"
mv "$work/made" "$bundle"

LD_LIBRARY_PATH="$bundle/lib" ldd "$bundle"/bin/* >"$work/report"
if grep '=>' "$work/report" | grep -Fv "=> $bundle/lib/" | grep -Ev 'lib(c|dl|m|pthread|rt)\.so'; then
	fail "the bundle needs more than glibc"
fi

LD_LIBRARY_PATH="$bundle/lib:$LD_LIBRARY_PATH" PYTHONPATH="$bundle/python" python3 -B -c '
import support, moed._native as n; assert all(n.path_of(name) for name in ("moed", "moectl"))' ||
	ldd "$bundle/bin/moed" | grep -q libasan || fail "the Python package does not load"

only=.
run_bundle 0 600 GPUSIM_HOPPER=1
! grep -qw sm_90 "$bundle/build.txt" || for tactic in mma-pdl wgmma fused; do
	expect "^passed .* invariance, $tactic"
	expect "^tiny FP8 +$tactic +20 +[0-9]"
	expect "^$tactic .* bits [0-9a-f]"
done
expect 'Ceilings: copy [0-9]'
expect '^passed .* eight processes'
expect '^card: .*stand-in'
expect '^MPS: off'
expect 'NOT GPU FIGURES'
expect '^merging +1.00 clients a batch'
for buffers in host cuda-ipc cuda-vmm; do
	expect "^ +8 +$buffers +kernel, sync +[0-9]"
	expect "^ +8 +$buffers +kernel, event +[0-9]"
	expect "^passed .* invariance, $buffers"
done

# A machine that refuses one kind of buffer still gives every other result.
only='round trip|contract|vmm|layer times'
run_bundle 1 600 GPUSIM_FAIL=cuMemCreate:1:801
expect '^ +1 +cuda-vmm .*FAILED: .*cuMemCreate'
expect '^ +8 +cuda-ipc +kernel, event +[0-9]'
expect '^FAILED .* driver contract'
expect '^FAILED .* invariance, cuda-vmm'
expect '^passed .* layer times'

run_bundle 1 2 GPUSIM_HANG=cuInit
expect '^TIMED OUT .* card and driver'
expect '^NOT RUN .* layer times'

# What the scripts here share. Source it from the repository's root.
# shellcheck shell=bash

VENV=$PWD/.venv
TORCH_VENV=$PWD/.venv-torch
LIBRARIES=(libinih-dev libjson-c-dev libmicrohttpd-dev libncurses-dev libnuma-dev libpcre2-dev libprotobuf-c-dev
	libpthreadpool-dev libsystemd-dev libuv1-dev)

say() {
	printf '== %s\n' "$*" >&2
}

die() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
	exit 1
}

as_root() {
	if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Installs those of the Debian packages that are missing.
need_packages() {
	local package missing=()

	if ! command -v dpkg-query >/dev/null; then
		say "This is not Debian or Ubuntu, so install the equivalents of these yourself: $*"
		return
	fi
	for package; do
		dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -x installed >/dev/null ||
			missing+=("$package")
	done
	((${#missing[@]})) || return 0
	((EUID == 0)) || command -v sudo >/dev/null || die "there is no sudo; as root, run: apt-get install ${missing[*]}"
	say "Installing ${missing[*]}"
	as_root apt-get update -qq || say "Some package lists could not be updated"
	as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
	need_packages build-essential help2man meson ninja-build pkg-config protobuf-c-compiler "${LIBRARIES[@]}"
}

# need_python REQUIREMENTS [PIP_OPTION...] installs into .venv, and puts that on PATH.
need_python() {
	local requirements=$1 stamp=$VENV/${1##*/}
	shift

	if [[ ! -x $VENV/bin/pip ]]; then
		need_packages python3-venv
		python3 -m venv "$VENV"
	fi
	if ! cmp -s "$requirements" "$stamp"; then
		say "Installing into .venv: $(grep -v '^#' "$requirements" | xargs)"
		"$VENV/bin/pip" install --quiet --disable-pip-version-check "$@" --requirement "$requirements"
		cp "$requirements" "$stamp"
	fi
	PATH=$VENV/bin:$PATH
}

# Makes .venv-torch. conda-forge's torch for the CPU is far smaller than PyPI's, so it is taken where it can be.
need_torch() {
	local requirements=scripts/requirements-torch.txt stamp=$TORCH_VENV/requirements.txt

	! cmp -s "$requirements" "$stamp" || return 0
	say "Installing into .venv-torch: torch $(grep -v '^#' "$requirements" | xargs)"
	if [[ ! -x $TORCH_VENV/bin/pip ]] && command -v micromamba >/dev/null; then
		micromamba create --quiet --yes --prefix "$TORCH_VENV" --channel conda-forge python=3.12 pip 'pytorch-cpu=2.13'
	elif [[ ! -x $TORCH_VENV/bin/pip ]]; then
		need_packages python3-venv
		python3 -m venv "$TORCH_VENV"
	fi
	PIP_ROOT_USER_ACTION=ignore "$TORCH_VENV/bin/pip" install --quiet --disable-pip-version-check torch --requirement "$requirements"
	cp "$requirements" "$stamp"
}

# Sets LLAMA_OPTIONS to the Meson options that test conda-forge's llama.cpp, which it installs into .cache/. That package
# lacks ggml's private headers, so they come from the nearest release whose source is on PyPI.
need_llama_cpp() {
	local release=9222 prefix source

	prefix=$PWD/.cache/llama.cpp/conda-$release
	if [[ ! -x $prefix/bin/llama-server ]]; then
		command -v micromamba >/dev/null || return 0
		say "Installing llama.cpp into .cache"
		python3 tests/llama/source.py --api 2 >/dev/null & # The call below waits for this one.
		micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "llama.cpp=$release=cpu*"
	fi
	source=$(python3 tests/llama/source.py --api 2)
	# shellcheck disable=SC2034
	LLAMA_OPTIONS=("-Dllama_cpp=$source" "-Dllama_bin=$prefix/bin")
}

# Debian 12 has promtool in the server's package, and later releases have it in one of its own.
download_prometheus() {
	apt-get download -qq prometheus 2>/dev/null && { apt-get download -qq promtool 2>/dev/null || true; }
}

# Unpacks prometheus and promtool into .venv, since installing the package would start a server.
need_prometheus() {
	local scratch package

	! { command -v prometheus && command -v promtool; } >/dev/null || return 0
	say "Unpacking Prometheus into .venv"
	scratch=$(mktemp -d)
	(cd "$scratch" && { download_prometheus || { as_root apt-get update -qq && download_prometheus; }; }) ||
		die "the tests need prometheus and promtool; put them on PATH"
	for package in "$scratch"/*.deb; do
		dpkg-deb --extract "$package" "$scratch"
	done
	mv "$scratch"/usr/bin/{prometheus,promtool} "$VENV/bin"
	rm -rf "$scratch"
}

have_nvcc() {
	command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]]
}

# configure FOLDER [MESON_OPTION...], with CUDA if there is an nvcc.
configure() {
	local folder=$1 options=(-Dcuda=enabled)
	shift

	if ! have_nvcc; then
		say "There is no nvcc, so this build is for the CPU alone"
		options=(-Dcuda=disabled)
	fi
	[[ ! -f $folder/build.ninja ]] || options+=(--reconfigure)
	say "Building in $folder/"
	mkdir -p "$folder"
	meson setup "$folder" "${options[@]}" "$@" >"$folder/setup.log" 2>&1 || {
		cat "$folder/setup.log" >&2
		die "the build could not be configured"
	}
}

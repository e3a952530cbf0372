# shellcheck shell=bash
# Completes moed's options, which it takes from --help.

_moed() {
	local word=$2 previous=$3 choices

	case $previous in
	--device) choices='auto cpu cuda' ;;
	--parallel) choices='expert tensor' ;;
	--direct) choices='none cpu all' ;;
	--activations) choices='auto exact quantized bf16' ;;
	--log-level) choices='error warning info debug' ;;
	--cpu-kernels) choices='avx512-bf16 avx512-vnni avx512 avx-vnni avx2 neon-i8mm neon portable' ;;
	--socket-group) choices=$(compgen -g) ;;
	--* | =) [[ $word == -* ]] || return 0 ;&
	*) choices=$("$1" --help | awk '/^  --/ { print $1 }') ;;
	esac
	mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _moed moed

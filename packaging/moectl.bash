# shellcheck shell=bash
# Completes moectl's commands and options, which it takes from --help, and the names of what the daemon serves.

# _moectl_served PROGRAM model|adapter
_moectl_served() {
	local i options=()

	for ((i = 1; i + 1 < COMP_CWORD; i++)); do
		[[ ${COMP_WORDS[i]} != --*socket ]] || options+=("${COMP_WORDS[@]:i:2}")
	done
	timeout 1 "$1" "${options[@]}" models 2>/dev/null |
		if [[ $2 == model ]]; then sed -n 's/ ([a-z0-9_]*)$//p'; else sed -n 's/^adapter \(.*\): rank .*/\1/p'; fi
}

_moectl() {
	local word=$2 previous=$3 commands command='' earlier choices kind=model

	commands=$("$1" --help | awk '/^  [a-z]/ { print $1 }')
	for earlier in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		[[ -n $command ]] || command=$(grep -xF -- "$earlier" <<<"$commands")
		[[ $earlier != --adapter ]] || kind=adapter
	done

	if [[ $command == exec && $previous == -- ]]; then
		choices=$(compgen -c -- "$word")
	elif [[ $command == exec && " ${COMP_WORDS[*]:1:COMP_CWORD-1} " == *' -- '* ]]; then
		return 0
	elif [[ $word == -* ]]; then
		choices=$("$1" ${command:+"$command"} --help | awk '/^  --/ { print $1 }')
	elif [[ $previous == --*socket ]]; then
		return 0
	elif [[ $previous == --buffers ]]; then
		choices=$'host\ncuda-ipc\ncuda-vmm'
	elif [[ $previous == --model ]]; then
		choices=$(_moectl_served "$1" model)
	elif [[ $command == unload || ($command != load && $previous == --adapter) ]]; then
		choices=$(_moectl_served "$1" "$kind")
	elif [[ -z $command ]]; then
		choices=$commands
	fi

	# Not compgen -W, which would expand what a name holds.
	while IFS= read -r earlier; do
		[[ -z $earlier || $earlier != "$word"* ]] || COMPREPLY+=("$(printf %q "$earlier")")
	done <<<"${choices-}"
}

complete -o default -F _moectl moectl

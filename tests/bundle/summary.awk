# usage: awk -f summary.awk REPORT
#
# Condenses a report of the bundle, even one that was cut short. A full run gives under 100 lines, and so under 12,000
# characters.

BEGIN {
	WIDTH = 118
}

function say(line) {
	print substr(line, 1, WIDTH)
}

function trimmed(text) {
	sub(/ +$/, "", text)
	return text
}

# Tables, their rows and their columns are printed in the order in which they first appear.
function put(table, row, column, value) {
	if (!(table in n_rows))
		tables[++n_tables] = table
	if (!((table, row) in has_row))
		rows[table, ++n_rows[table]] = row
	has_row[table, row] = 1
	if (!((table, column) in has_column))
		columns[table, ++n_columns[table]] = column
	has_column[table, column] = 1
	cells[table, row, column] = value
}

# A title shares a line with the names of the columns if there is room.
function print_table(table,    r, c, line, width) {
	rows[table, 0] = "-- " table
	width = length(rows[table, 0])
	if (width > WIDTH / 2 || width + 9 * n_columns[table] > WIDTH) {
		say(rows[table, 0])
		rows[table, 0] = ""
		width = 0
	}
	for (r = 0; r <= n_rows[table]; r++) {
		line = sprintf("%-" (width > 27 ? width : 27) "s", rows[table, r])
		for (c = 1; c <= n_columns[table]; c++)
			line = line sprintf(" %8s", r ? cells[table, rows[table, r], columns[table, c]] : columns[table, c])
		say(line)
	}
}

$0 == "== summary" { exit }

/^== / {
	step = substr($0, 4)
	totals = failure = last = ""
	next
}

# A step's verdict gets a note: its totals, and if it did not pass, the first sign of why.
/^(passed|skipped|FAILED|TIMED OUT|NOT RUN) +[0-9]+ s  / {
	note = $1 == "passed" ? "" : failure != "" ? failure : last
	note = totals (totals != "" && note != "" ? "; " : "") note
	sub(/conformance and batch invariance/, "conformance")
	gsub(/  +/, " ", note)
	verdicts[++n_steps] = $0 (note != "" ? ": " note : "")
	next
}

NF { last = $0 }
failure == "" && /FAIL|WRONG|^not ok| (wrong|faulted|hung): / { failure = $0 }
/^[0-9]+ passed, [0-9]+ failed/ { totals = $0; sub(/ within its limit/, "", totals); if ($3) sub(/;.*/, "", totals) }
/^[0-9]+%: Checks: / { totals = totals ($3 - $5 - $7) " of " ($3 + 0) " passed" }
/^SKIPPED / { totals = totals "1 skipped, " }

/^(card|warning): / { head[++n_head] = $0 }

step ~ /^round trip/ && /^ +[0-9]+  [a-z]/ {
	way = trimmed(substr($0, 9, 11))
	prelude = trimmed(substr($0, 22, 16))
	sub(/^cuda-/, "", way)
	column = way == "one process" ? "linked" : way "/" (prelude == "nothing" ? "-" : substr(prelude, 9, 1))
	put("Round trip, median us. Before each request the client does nothing (-), syncs (s) or records an event (e)",
	    substr(step, 13) ", " $1 " tokens", column, /FAILED/ ? "FAILED" : $(NF - 3))
}

step ~ /^layer times/ && / Ceilings: / {
	ceilings = substr($0, index($0, "Ceilings: "))
}

step ~ /^layer times/ && $3 == substr(step, 14) && $4 ~ /^[0-9]+$/ {
	table = "Layer times, warm, median us by tokens. Published is the best engine on an H100 SXM"
	if (NF == 14 && $12 ~ /^[0-9]+$/)
		put(table, $1 " " $2 " published", $4, $12)
	put(table, $1 " " $2 " " $3, $4, $5 == "WRONG:" ? "WRONG" : $6)
}

step == "eight processes" && /^(one process|stream-ordered|direct)  / {
	table = "Decode step of 48 layers as a graph, us by clients"
	put(table, trimmed(substr($0, 1, 16)), 1, $(NF - 1))
	put(table, trimmed(substr($0, 1, 16)), 8, $NF)
}

step == "eight processes" && /^ +[0-9]+ +[0-9.]+ / {
	table = "Eight processes, layers a second by tokens"
	put(table, "each by itself", $1, $2)
	put(table, "through moed", $1, $3)
}

step == "tuning" && /, layers like / { format = substr($1, 1, length($1) - 1) }
step == "tuning" && $1 == "tokens" { split($0, tuned_tokens) }
step == "tuning" && /^(serving|after next load) / {
	first = $1 == "serving" ? 2 : 4
	for (i = first; i <= NF; i++)
		put("Tuning, the fastest tactic by tokens", format, tuned_tokens[i - first + 2], $i)
}

step == "merging" && $1 == "--" { mode = $2 }
step == "merging" && $1 == "load" { tokens = $4 }
step == "merging" && $1 == "throughput" { rate = $2 }
step == "merging" && $1 == "merging" {
	table = "Merging, eight clients"
	put(table, mode ", " tokens " tokens", "tokens/s", rate)
	put(table, mode ", " tokens " tokens", "a batch", $2)
}

step ~ /generating/ && $2 ~ /^(plain|moed)$/ {
	put("Six generating processes", $2, "tokens/s", $3)
}

END {
	say("== summary")
	for (i = 1; i <= n_head; i++)
		say(head[i])
	for (i = 1; i <= n_steps; i++)
		say(verdicts[i])
	if (ceilings != "")
		say(ceilings)
	for (i = 1; i <= n_tables; i++)
		print_table(tables[i])
}

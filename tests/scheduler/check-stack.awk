# Reads BPF assembly, and fails if a chain of calls needs more stack than Linux 6.12 allows. Newer
# kernels can give each function a stack of its own, so the guest that `make test` boots cannot tell.
function depth(name,    callees, count, i, most) {
	if (name in total)
		return total[name]
	count = split(calls[name], callees)
	for (i = 1; i <= count; i++) {
		if (callees[i] in frame && depth(callees[i]) > most) {
			most = total[callees[i]]
			deepest[name] = callees[i]
		}
	}
	return total[name] = rounded(frame[name]) + most
}
function rounded(bytes) { return int((bytes + 15) / 16) * 16 }
function use(bytes) { if (bytes > frame[function_name]) frame[function_name] = bytes }

/^[a-z_0-9]+:.*# @/ { function_name = substr($1, 1, length($1) - 1); use(0) }
match($0, /r10 - [0-9]+/) { use(substr($0, RSTART + 6, RLENGTH - 6) + 0) }
$3 == "r10" { frame_pointer = $1 }
$1 == frame_pointer && $2 == "+=" { use(-$3); frame_pointer = "" }
$1 == "call" { calls[function_name] = calls[function_name] " " $2 }
END {
	for (name in frame) {
		if (depth(name) > total[worst])
			worst = name
	}
	printf "%d of 512 bytes of stack:", total[worst]
	for (name = worst; name; name = deepest[name])
		printf " %s (%d)", name, rounded(frame[name])
	print ""
	exit !total[worst] || total[worst] > 512
}

# Reads x86-64 assembly, and makes each basic block in the section "scheduler" count its instructions.
function end_block() {
	if (count)
		printf "\tpushfq\n\taddq $%d, instructions(%%rip)\n\tpopfq\n", count
	printf "%s", block
	count = 0
	block = ""
}
/^\t\.(text|section)/ { is_counted = $2 ~ /^scheduler,/ }
!is_counted || !/^\t[a-z]/ { end_block(); print; next }
{ block = block $0 "\n"; count += $1 != "lock" || NF > 1 }
$1 ~ /^(j|ret)/ { end_block() }

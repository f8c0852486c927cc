/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Counting what happens to each thread, for user space. No decision depends on it. */
#pragma once

#include "budget.h"
#include "cpu.h"

/* A thread adds to its group's tally no more often than this, as that is a shared cache line. */
#define REPORT_PERIOD (50 * MS)
#define TALLY_WORDS (sizeof(struct tally) / sizeof(u64))

static __always_inline u32 bit_length(u32 bits)
{
	bits |= bits >> 1;
	bits |= bits >> 2;
	bits |= bits >> 4;
	bits |= bits >> 8;
	return __builtin_popcount(bits | bits >> 16);
}

/* The part of a wait that a limit explains is throttling, not contention. */
global int tally_start(struct task_state *task __arg_nonnull, s32 cpu, u64 now)
{
	const struct group_spec *spec = group_spec(task->group);
	u64 since = task->queued_at, bucket;

	if (task->last_cpu && task->last_cpu != cpu + 1)
		task->tally.migrations++;
	task->last_cpu = cpu + 1;
	if (!since || since > now)
		return 0;
	if ((spec->limit || spec->parent) && !owns(task->group, cpu))
		since = min(max(release_time(task->group), since), now);
	task->tally.throttled_ns += since - task->queued_at;
	task->tally.wait_ns += now - since;
	bucket = bit_length((now - since) / FIRST_WAIT_BOUND);
	barrier_var(bucket);
	if (bucket < WAIT_BUCKETS - 1)
		task->tally.waits[bucket]++;
	else
		task->tally.waits[WAIT_BUCKETS - 1]++;
	return 0;
}

/* What the siblings run as a stretch ends stands for the whole stretch: a sample, at each tick. */
global int tally_siblings(struct task_state *task __arg_nonnull, s32 cpu, u64 used)
{
	u32 domain = cpu_spec(cpu)->domain;
	u64 busy = siblings_of(cpu) & ~domain_state(domain)->running[RANK_IDLE], own = 0;

	for_each_bit(index, busy) {
		const struct cpu_state *sibling = cpu_state(cpu_at(domain, index));

		if (sibling->group == task->group && shown_rank(sibling) < RANK_IDLE)
			own |= BIT(index);
	}
	if (own)
		task->tally.beside_own_ns += used;
	else if (busy)
		task->tally.beside_strangers_ns += used;
	return 0;
}

global int report_tally(struct task_state *task __arg_nonnull)
{
	struct group_stats *stats = stats_of(task->group);
	const u64 *total = (const u64 *)&task->tally;
	u64 *reported = (u64 *)&task->reported;

	if (!stats)
		return 0;
#pragma unroll
	for (u32 word = 0; word < TALLY_WORDS; word++) {
		if (total[word] == reported[word])
			continue;
		__sync_fetch_and_add((u64 *)&stats->threads + word, total[word] - reported[word]);
		reported[word] = total[word];
	}
	return 0;
}

/* Charges and counts the task's time on the CPU since the last call. */
static __always_inline void settle(const struct task_struct *p, struct task_state *task, s32 cpu)
{
	u64 used = charge(p, task, cpu), now = cpu_state(cpu)->now;

	if (!used)
		return;
	task->heat = min(task->heat + used, MAX_HEAT);
	if (smt_width > 1)
		tally_siblings(task, cpu, used);
	if (now > task->reported_at + REPORT_PERIOD || (p->flags & PF_EXITING)) {
		task->reported_at = now;
		report_tally(task);
	}
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Counting what happens to each thread, for user space. No decision depends on these counters. */
#pragma once

#include "priority.h"
#include "task.h"

/* A thread adds to its entity's counters this seldom, since all its threads share those. */
#define REPORT_PERIOD (50 * MS)
#define COUNTER_WORDS (sizeof(struct thread_counters) / sizeof(u64))

/* Returns the number of bits that the value needs. */
static __always_inline u32 bit_length(u32 bits)
{
	bits |= bits >> 1;
	bits |= bits >> 2;
	bits |= bits >> 4;
	bits |= bits >> 8;
	return lowest_bit((u64)(bits | bits >> 16) + 1);
}

/* Counts the wait that ends now. The part that a limit explains is throttling, not contention. */
static __always_inline void count_wait(struct task_state *task, s32 cpu, u64 now)
{
	u64 since = task->queued_at, bucket = 0;

	if (!since || since > now)
		return;
	if (now - since >= first_wait_bound_ns) {
		if (is_limited(entity_spec(task->entity)) && !owns(task->entity, cpu))
			since = min(max(release_time(task->entity, false), since), now);
		task->counters.throttled_ns += since - task->queued_at;
		bucket = bit_length((now - since) / first_wait_bound_ns);
	}
	task->counters.wait_ns += now - since;
	barrier_var(bucket);
	if (bucket < WAIT_BUCKETS - 1)
		task->counters.waits[bucket]++;
	else
		task->counters.waits[WAIT_BUCKETS - 1]++;
}

/* Counts time beside a busy sibling. What the sibling runs now stands for the whole of `used`. */
global int count_siblings(struct task_state *task __arg_nonnull, s32 cpu, u64 used)
{
	u32 domain = cpu_spec(cpu)->domain;
	u64 busy = siblings_of(cpu) & ~domain_state(domain)->running[PRIORITY_IDLE];

	for_each_bit(index, busy) {
		const struct cpu_state *sibling = cpu_state(cpu_at(domain, index));

		if (entity_spec(sibling->entity)->account == entity_spec(task->entity)->account &&
		    published_priority(sibling) < PRIORITY_IDLE) {
			task->counters.beside_own_ns += used;
			return 0;
		}
	}
	if (busy)
		task->counters.beside_others_ns += used;
	return 0;
}

/* Adds to the entity's counters what the thread has counted since its last report. */
global int report_counters(struct task_state *task __arg_nonnull)
{
	struct entity_stats *stats = stats_of(entity_spec(task->entity)->account);
	const u64 *total = (const u64 *)&task->counters;
	u64 *reported = (u64 *)&task->reported;

	if (!stats)
		return 0;
#pragma unroll
	for (u32 word = 0; word < COUNTER_WORDS; word++) {
		if (total[word] == reported[word])
			continue;
		__sync_fetch_and_add((u64 *)&stats->threads + word, total[word] - reported[word]);
		reported[word] = total[word];
	}
	return 0;
}

/* Charges and counts the task's time on the CPU since the last call. */
static __always_inline void account(const struct task_struct *p, struct task_state *task, s32 cpu)
{
	u64 used = charge(p, task, cpu), now;

	if (!used)
		return;
	now = cpu_state(cpu)->now;
	task->recent_runtime = min(task->recent_runtime + used, MAX_RECENT_RUNTIME);
	if (smt_width > 1)
		count_siblings(task, cpu, used);
	if (now > task->reported_at + REPORT_PERIOD || (p->flags & PF_EXITING)) {
		task->reported_at = now;
		report_counters(task);
	}
}

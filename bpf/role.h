/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* How a profile orders the threads inside their group. Nothing here changes a group's rank. */
#pragma once

#include "rank.h"
#include "task.h"

/* Returns the thread's dedicated CPU, or NO_CPU if it has none or real-time work runs there. */
static __always_inline s32 dedicated_cpu_of(const struct task_state *task, u64 now)
{
	s32 cpu = (s32)task->dedicated_cpu - 1;

	return cpu != NO_CPU && !runs_real_time(cpu, now) ? cpu : NO_CPU;
}

/*
 * Returns the key that the thread is queued by. Its class shifts that by a bounded amount while the
 * group's clock moves on, so no class can starve another.
 */
static __always_inline u64 queue_key(const struct task_state *task, bool waking)
{
	if (task->class == CLASS_YIELD)
		return task->vtime + 4 * TASK_LAG;
	/* At the head of the queue, a consumer would be woken again for every few messages. */
	if (task->class == CLASS_PLAIN && task->note.waits_for_batch)
		return group_state(task->group)->task_clock + 2 * SLICE;
	return task->vtime - (waking && task->class == CLASS_LATENCY ? 2 * TASK_LAG : 0);
}

/*
 * Returns whether a thread gives its dedicated CPU, for one slice, to one that has found no other.
 */
static __always_inline bool gives_way_to(const struct task_state *task, struct task_struct *first,
					 u64 now)
{
	const struct task_state *waiter = task_state(first);
	/* With SMT, the waiter can usually have the sibling, so it should rarely come to this. */
	u64 longest_wait = smt_width > 1 ? 100 * MS : 3 * SLICE;

	return waiter && now > max(waiter->queued_at, task->running_since) + longest_wait;
}

/*
 * Returns whether a waking thread that found no CPU may preempt a lower class of its own group. If
 * a plain thread did so while its waker was about to sleep, each message would displace a worker.
 */
static __always_inline bool preempts_own_group(const struct task_state *task)
{
	return group_spec(task->group)->has_roles &&
	       (task->class == CLASS_LATENCY ||
		(task->class == CLASS_PLAIN && !task->note.waker_will_sleep));
}

/* Returns a CPU of the domain where a thread of the same group runs in a lower class, or NO_CPU. */
global s32 find_lower_class(const struct task_state *task __arg_nonnull, u32 domain)
{
	u32 tier = group_spec(task->group)->tier;

	for_each_bit(index, running_from_tier(domain, tier) & allowed_in(task, domain)) {
		s32 cpu = cpu_at(domain, index);
		struct cpu_state *state = cpu_state(cpu);

		if (state->group == task->group && state->class > task->class) {
			/* This keeps the next waker from choosing the same CPU. */
			state->class = task->class;
			return cpu;
		}
	}
	return NO_CPU;
}

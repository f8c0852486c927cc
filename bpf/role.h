/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * How profiles and nice values order the threads of an entity. Nothing here changes its priority.
 */
#pragma once

#include "priority.h"
#include "task.h"

/* Returns the thread's dedicated CPU, or NO_CPU if it has none or cannot have it now. */
static __always_inline s32 dedicated_cpu_of(const struct task_state *task, u64 now)
{
	s32 cpu = (s32)task->dedicated_cpu - 1;

	if (cpu == NO_CPU || runs_real_time(cpu, now) || !may_use_own_cores(task->entity, now))
		return NO_CPU;
	return cpu;
}

/*
 * Returns the key that the thread is queued by. Its class shifts that by a bounded amount while the
 * entity's clock moves on, so no class can starve another.
 */
static __always_inline u64 queue_key(const struct task_state *task, bool waking)
{
	if (task->class == CLASS_YIELD)
		return task->vtime + 4 * TASK_LAG;
	/* At the head of the queue, a consumer would be woken again for every few messages. */
	if (task->class == CLASS_PLAIN && task->note.waits_for_batch)
		return account_state(task->entity)->task_clock + 2 * SLICE;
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
 * Returns whether a waking thread that found no CPU may preempt a lower class of its own entity. If
 * a plain thread did so while its waker was about to sleep, each message would displace a worker.
 */
static __always_inline bool preempts_own_entity(const struct task_state *task)
{
	return entity_spec(task->entity)->has_roles &&
	       (task->class == CLASS_LATENCY ||
		(task->class == CLASS_PLAIN && !task->note.waker_will_sleep));
}

/*
 * Returns a CPU of the domain where a lesser thread of the same entity runs, or NO_CPU. That is one
 * of a lower class or, if a weight is given, one of the same class that weighs less.
 */
global s32 find_lesser_thread(const struct task_state *task __arg_nonnull, u32 weight, u32 domain)
{
	u32 tier = entity_spec(task->entity)->tier;

	for_each_bit(index, running_from_tier(domain, tier) & allowed_in(task, domain)) {
		s32 cpu = cpu_at(domain, index);
		struct cpu_state *state = cpu_state(cpu);

		if (state->entity == task->entity &&
		    (weight ? state->class == task->class && state->weight < weight
			    : state->class > task->class)) {
			/* This keeps the next thread from choosing the same CPU. */
			state->class = task->class;
			state->weight = weight;
			return cpu;
		}
	}
	return NO_CPU;
}

/*
 * Returns a CPU that a queued thread should take from another of its entity, or NO_CPU.
 *
 * CPUs tick together, so one can dispatch while this thread is between another CPU and the queue,
 * and take a nicer thread in its place. That can recur at every tick, until this one has fallen
 * further behind than virtual time remembers.
 */
static __always_inline s32 victim_in_own_entity(const struct task_state *task, u32 domain,
						bool waking)
{
	if (waking)
		return preempts_own_entity(task) ? find_lesser_thread(task, 0, domain) : NO_CPU;
	if (task->yielded ||
	    (s64)(account_state(task->entity)->task_clock - task->vtime) < (s64)SLICE)
		return NO_CPU;
	return find_lesser_thread(task, task->weight, domain);
}

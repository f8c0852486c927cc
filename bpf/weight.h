/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * `cpu.weight` inside a container and between systemd units, which the kernel does not enforce.
 *
 * The threads of all those cgroups wait in one queue, as threads with nice values do. Each gets a
 * weight from the part that it is due: its part of its cgroup, times that cgroup's part among its
 * runnable siblings, and so on up to the container. So weights divide a container's time and never
 * add to it.
 */
#pragma once

#include "state.h"

/* The kernel gives a thread at nice 0 this weight, which is also the default of cpu.weight. */
#define DEFAULT_WEIGHT 100

/*
 * Adds to the runnable weight in a cgroup, and returns the change for its parent. The cgroup
 * remembers what it has added there, so the sums stay right if its weight changes meanwhile.
 */
static __always_inline s32 add_load(u32 cgroup, s32 change)
{
	u64 *word = &cgroup_load(cgroup)->word;

	while (may_loop()) {
		u64 before = READ_ONCE(*word);
		s32 load = (s32)before + change;
		/* A sum can be negative for a moment, when one CPU overtakes another. */
		u64 weight = load > 0 ? cgroup_weight(cgroup)->weight : 0;

		if (compare_and_swap(word, before, weight << 32 | (u32)load))
			return (s32)(weight - (before >> 32));
	}
	return 0;
}

/* Adds to the runnable weight in a cgroup, and carries what follows from that up the tree. */
global int propagate_load(u32 cgroup, s32 change)
{
	for_range(depth, MAX_WEIGHT_DEPTH + 1) {
		change = add_load(cgroup, change);
		cgroup = cgroup_weight(cgroup)->parent;
		if (!change || cgroup == NO_CGROUP)
			break;
	}
	return 0;
}

/* Counts a runnable thread of that weight in its cgroup, or with a negative weight uncounts it. */
static __always_inline void count_weight(u32 cgroup, s32 change)
{
	__sync_fetch_and_add(&cgroup_load(cgroup_weight(cgroup)->root)->nr_threads,
			     change > 0 ? 1 : -1);
	propagate_load(cgroup, change);
}

/* Returns the weight of a counted thread, on a scale where the average is DEFAULT_WEIGHT. */
global u32 weight_in_tree(u32 cgroup, u32 own_weight)
{
	u64 threads = cgroup_load(cgroup_weight(cgroup)->root)->nr_threads, part = 1 << 24;

	for_range(depth, MAX_WEIGHT_DEPTH + 1) {
		u64 word = READ_ONCE(cgroup_load(cgroup)->word);
		s32 load = (s32)word;

		if (load > (s32)own_weight)
			part = part * own_weight / (u32)load;
		own_weight = cgroup_weight(cgroup)->weight;
		/*
		 * Its weight has been changed, and threads that never sleep would not pass that on.
		 */
		if (word >> 32 != own_weight)
			propagate_load(cgroup, 0);
		cgroup = cgroup_weight(cgroup)->parent;
		if (cgroup == NO_CGROUP)
			break;
	}
	return max((part * threads * DEFAULT_WEIGHT + (1 << 23)) >> 24, 1);
}

/*
 * Works out the task's weight as its slice starts. At the end, every thread that has woken
 * meanwhile would be waiting, and so would count however little it runs.
 *
 * A kernel thread counts as nice 0 at worst: khugepaged is nice 19, and if it starves, it holds RCU
 * and some process's memory lock until we are ejected.
 */
static __always_inline void reweigh(const struct task_struct *p, struct task_state *task)
{
	if (task->weighed_in != NO_CGROUP)
		task->weight = weight_in_tree(task->weighed_in, task->counted_weight);
	else
		task->weight = max(p->scx.weight, p->flags & PF_KTHREAD ? DEFAULT_WEIGHT : 1);
}

/* Stops counting the task in the weights of its cgroups. */
static __always_inline void unweigh(struct task_state *task)
{
	if (task->weighed_in != NO_CGROUP)
		count_weight(task->weighed_in, -(s32)task->counted_weight);
	task->weighed_in = NO_CGROUP;
}

/* Makes sure that a runnable task is counted in the weights of its present cgroups. */
static __always_inline void weigh(const struct task_struct *p, struct task_state *task)
{
	if (task->weighed_in == task->weighted_cgroup)
		return;
	unweigh(task);
	task->weighed_in = task->weighted_cgroup;
	task->counted_weight = max(p->scx.weight, 1);
	if (task->weighed_in != NO_CGROUP)
		count_weight(task->weighed_in, (s32)task->counted_weight);
}

/* Converts the task's CPU time to virtual time. */
static __always_inline u64 by_weight(u64 cpu_time, const struct task_state *task)
{
	return cpu_time * DEFAULT_WEIGHT / max(task->weight, 1);
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A task that is held back inside the kernel keeps its locks, and other containers wait for those.
 * So it gets rescues until it seems to have released them.
 *
 * Most such tasks show a sign as they stop. One that is preempted just as it opens or closes a file
 * system transaction shows none, and yet the journal's thread waits for it. So a task that has
 * lately been in a transaction is a suspect, and runs when a kernel thread blocks.
 */
#pragma once

#include "queue.h"

/* Between two ordinary slices, a task gets at most this many rescues for each sign of a lock. */
#define RESCUES_IN_TRANSACTION 64
#define RESCUES_AFTER_SLEEP 4
/* A task is a suspect for this long after it was last seen in a transaction. */
#define SUSPICION_TIME SECOND
/* A CPU whose kernel thread has blocked runs suspects for this long at most. */
#define MAX_SUSPECTS_TIME (2 * MS)

/* Returns whether a limit or a low tier may keep the task waiting for many slices. */
static __always_inline bool is_held_back(const struct task_state *task, u32 rank)
{
	return rank == RANK_NONE || is_low_tier(group_spec(task->group)->tier);
}

/*
 * Returns whether a task that found no CPU may be holding up others inside the kernel. One sign is
 * an open file system transaction, which stops every fsync there. The other is waking from an
 * uninterruptible sleep, which is how a task is given a mutex or a page that others wait for too.
 */
static __always_inline bool may_hold_locks(const struct task_struct *p,
					   const struct task_state *task, u32 rank, bool waking)
{
	if (p->journal_info)
		return task->lock_rescues < RESCUES_IN_TRANSACTION;
	return waking && task->slept_uninterruptibly && task->lock_rescues < RESCUES_AFTER_SLEEP &&
	       is_held_back(task, rank);
}

/* Lists the queue that a preempted task is about to join, if the task is a suspect. */
static __always_inline void note_suspect(struct task_state *task, u32 rank, u32 domain, u64 now)
{
	task->is_suspect = now < task->transaction_seen_at + SUSPICION_TIME &&
			   task->lock_rescues < RESCUES_IN_TRANSACTION && is_held_back(task, rank);
	if (task->is_suspect)
		list_queue(task->group, domain, SUSPECTS_LIST);
}

/* Returns whether the task that has just gone to sleep is a kernel thread that waits for a task. */
static __always_inline bool has_blocked(const struct task_struct *p, const struct task_state *task)
{
	return task->group == KERNEL_GROUP && task->slept_uninterruptibly && !waits_for_io(p);
}

/*
 * Takes a suspect from the queue for a rescue, and returns whether there was one. Each runs once
 * for each time that a kernel thread blocks.
 */
global bool take_suspect_of(u32 group, u32 domain, s32 cpu)
{
	u32 number = queue_number(group, domain);
	bool has_suspects = false;
	struct task_struct *p;

	for_each_queued(p, it, number) {
		struct task_state *task = task_state(p);

		if (!task || !task->is_suspect)
			continue;
		has_suspects = true;
		if (task->queued_at > cpu_state(cpu)->blocked_at || !allowed_on(p, cpu) ||
		    !may_run_on(task, cpu))
			continue;
		task->needs_rescue = true;
		task->lock_rescues++;
		if (dsq_move(&it, p, SCX_DSQ_LOCAL))
			return true;
	}
	if (!has_suspects)
		unlist_queue(group, domain, SUSPECTS_LIST);
	return false;
}

/* Takes the next suspect that the CPU's last kernel thread may be waiting for, if there is one. */
global bool take_suspect(s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	for_range(domain, now < state->blocked_at + MAX_SUSPECTS_TIME ? nr_domains : 0) {
		if (!READ_ONCE(*list_summary(domain, SUSPECTS_LIST)))
			continue;
		for_each_listed(group, domain, SUSPECTS_LIST) {
			if (take_suspect_of(group, domain, cpu))
				return true;
		}
	}
	state->blocked_at = 0;
	return false;
}

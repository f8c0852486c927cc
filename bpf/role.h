/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Profiles: the order of threads inside their group. Nothing here changes a group's rank. */
#pragma once

#include "budget.h"
#include "cpu.h"
#include "task.h"

/* Where the thread belongs, unless it has no seat or real-time work sits there. */
static __always_inline s32 seat_of(const struct task_state *task, u64 now)
{
	s32 seat = (s32)task->seat - 1;

	return seat != NO_CPU && !is_taken(seat, now) ? seat : NO_CPU;
}

/* Its place in a lane. The shift is bounded and the lane's clock moves on, so nobody starves. */
static __always_inline u64 lane_key(const struct task_state *task, bool waking)
{
	if (task->class == CLASS_YIELD)
		return task->vtime + 4 * TASK_LAG;
	return task->vtime - (waking && task->class == CLASS_LATENCY ? 2 * TASK_LAG : 0);
}

/* A seat goes to another thread for one slice, when that has found no other CPU for this long. */
static __always_inline bool lends_seat(const struct task_state *task, struct task_struct *first,
				       u64 now)
{
	const struct task_state *waiter = task_state(first);
	u64 patience = smt_width > 1 ? 100 * MS : 3 * SLICE;

	return waiter && now > max(waiter->queued_at, task->running_since) + patience;
}

/* Without the exception, each message of an exchange would send a worker to another CPU. */
static __always_inline bool interrupts_fellows(const struct task_state *task)
{
	return group_spec(task->group)->has_roles &&
	       (task->class == CLASS_LATENCY ||
		(task->class == CLASS_PLAIN && !task->is_handed_over));
}

/* A nearby CPU where a thread of the same group runs in a lower class. */
global s32 find_lesser_fellow(struct task_struct *p __arg_trusted,
			      const struct task_state *task __arg_nonnull, u32 domain)
{
	u32 tier = group_spec(task->group)->tier;

	for_each_bit(index, running_from_tier(domain, tier)) {
		s32 cpu = cpu_at(domain, index);
		struct cpu_state *state = cpu_state(cpu);

		if (state->group == task->group && state->class > task->class &&
		    allowed_on(p, cpu)) {
			/* Hides it from the next waker. */
			state->class = task->class;
			return cpu;
		}
	}
	return NO_CPU;
}

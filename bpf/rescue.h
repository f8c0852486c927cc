/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A rescue is a very short slice for a task that the rules would keep waiting. It is charged like
 * any other, so the group pays for it later. locks.h gives some, and so does the sweep.
 *
 * The kernel ejects a scheduler that lets any task wait 30 s, even a throttled one. So a sweep
 * finds the tasks that have waited OVERDUE, and spreads their rescues over the time until the next
 * sweep.
 */
#pragma once

#include "locks.h"

#define OVERDUE (4 * SECOND)
#define SWEEP_PERIOD (400 * MS)
#define MAX_RESCUE_SLICE (800 * US)
/* The sweep's rescues take at most these millicores of a busy CPU, so the system still runs. */
#define RESCUE_RATE 667

/* Returns whether the task has waited so long that it must run, whatever its rank. */
static __always_inline bool is_overdue(const struct task_state *task, u64 now)
{
	return now > task->queued_at + OVERDUE;
}

/* Returns the length of a rescue. On a slow machine, the shortest would end inside the switch. */
static __always_inline u64 rescue_slice(const struct cpu_state *state, u64 now)
{
	u64 switch_cost = state->rescue_began ? now - state->rescue_began : 0;

	return min(max(32 * switch_cost, MIN_SLICE), MAX_RESCUE_SLICE);
}

/* Chooses the CPU for an overdue task: one that the fence admits it to, and that will dispatch. */
static __always_inline s32 rescuer_of(struct task_struct *p, const struct task_state *task,
				      s32 sweeper, u64 now)
{
	s32 cpu = waiting_place(task, scx_bpf_task_cpu(p));

	if (((!is_shared(cpu) && !owns(task->group, cpu)) || runs_real_time(cpu, now)) &&
	    allowed_on(p, sweeper))
		return sweeper;
	return allowed_on(p, cpu) ? cpu : scx_bpf_task_cpu(p);
}

/* Moves the tasks of one queue that cannot go on waiting to the rescue queues of their CPUs. */
global int sweep_queue(u32 number, s32 sweeper, u64 now)
{
	struct queue *queue = queue_at(number);
	struct task_struct *p;

	if (!queue || !queue_length(queue) || now < queue->filled_at + SWEEP_PERIOD / 2)
		return 0;
	for_each_queued(p, it, number) {
		struct task_state *task = task_state(p);
		s32 cpu;

		/* A killed task must run before it counts as exiting. The fence may have moved. */
		if (!task || !(is_overdue(task, now) || is_dying(p) ||
			       !fence_admits(task->group, task->home)))
			continue;
		cpu = rescuer_of(p, task, sweeper, now);
		task->needs_rescue = !is_dying(p);
		/* The queue counts the task until it runs, so dispatches should check the DSQ. */
		if (dsq_move(&it, p, RESCUE_QUEUE(cpu)))
			queue->missed_by = -1;
	}
	return 0;
}

/* Sweeps every listed queue of a domain. */
global int sweep_domain(u32 domain, s32 sweeper, u64 now)
{
	for_range(list, NR_LISTS) {
		for_each_listed(group, domain, list)
			sweep_queue(queue_number(group, domain), sweeper, now);
	}
	return 0;
}

/* Finds the overdue tasks, and paces each CPU so that a thousand rescues never run back to back. */
global int sweep(s32 sweeper, u64 now)
{
	for_range(domain, nr_domains)
		sweep_domain(domain, sweeper, now);

	for_range(cpu, nr_cpus) {
		struct cpu_state *state = cpu_state(cpu);
		s32 waiting = cpu_spec(cpu)->online ? scx_bpf_dsq_nr_queued(RESCUE_QUEUE(cpu)) : 0;

		/*
		 * A reservation stays if the kernel sends the task elsewhere, until the CPU
		 * dispatches.
		 */
		if (is_idle_and_reserved((s32)cpu))
			scx_bpf_kick_cpu((s32)cpu, SCX_KICK_IDLE);
		if (waiting <= 0)
			continue;
		/* A CPU that is behind with its rescues stays behind, so that it catches up. */
		if (!state->rescue_at)
			state->rescue_at = now;
		state->rescue_gap = SWEEP_PERIOD / (u32)waiting;
		scx_bpf_kick_cpu((s32)cpu, SCX_KICK_IDLE);
	}
	return 0;
}

/* Charges a rescue from dispatch to dispatch, since switching costs about as much as its slice. */
static __always_inline void charge_rescue(struct cpu_state *state, u64 now)
{
	u64 began = state->rescue_began;

	if (!began)
		return;
	spend(&state->rescue_clock, time_to_earn(now - began, RESCUE_RATE), began - SAVING_TIME / 4,
	      now + SAVING_TIME);
	state->rescue_began = 0;
}

/* Returns whether the CPU's next rescue should go before its other work. */
static __always_inline bool rescue_is_due(const struct cpu_state *state, u64 now)
{
	return state->rescue_at && max(state->rescue_at, state->rescue_clock) <= now;
}

/* Takes the next task from the CPU's rescue queue, and returns whether there was one. */
global bool take_rescue(s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (!dsq_take(RESCUE_QUEUE(cpu))) {
		state->rescue_at = 0;
		return false;
	}
	state->rescue_at = min(state->rescue_at, now) + state->rescue_gap;
	state->rescue_began = now;
	return true;
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A rescue is a very short slice for a task that the rules would keep waiting. It is charged like
 * any other, so the entity pays for it later. overrun.h gives some, and so does the sweep.
 *
 * The kernel ejects a scheduler that lets any task wait 30 s, even a throttled one. So a sweep
 * finds the tasks that have waited OVERDUE, and spreads their rescues over the time until the next
 * sweep.
 */
#pragma once

#include "overrun.h"

#define OVERDUE (4 * SECOND)
#define SWEEP_PERIOD (400 * MS)
#define MAX_RESCUE_SLICE (800 * US)
/* Rescues take at most these millicores of a busy CPU, so the system still runs. */
#define RESCUE_RATE 667

/* Returns whether the task has waited so long that it must run, whatever its priority. */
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
global s32 rescuer_of(const struct task_state *task __arg_nonnull, s32 cpu, u64 now)
{
	if (affinity_has(task, cpu) && (is_shared(cpu) || owns(task->entity, cpu)) &&
	    !runs_real_time(cpu, now))
		return cpu;
	for_each_domain(domain, task->domains, cpu_spec(cpu)->domain) {
		for_each_bit(index, allowed_in(task, domain) & domain_spec(domain)->shared) {
			if (!runs_real_time(cpu_at(domain, index), now))
				return cpu_at(domain, index);
		}
	}
	return waiting_place(task, cpu);
}

/* Moves the tasks of one queue that cannot go on waiting to the rescue queues of their CPUs. */
global int sweep_queue(u32 number, u64 now)
{
	struct queue *queue = queue_at(number);
	struct task_struct *p;

	if (!queue || !queue_length(queue) || now < queue->filled_at + SWEEP_PERIOD / 2)
		return 0;
	bpf_rcu_read_lock();
	for_each_queued(p, it, number) {
		struct task_state *task = task_state(p);
		s32 cpu = scx_bpf_task_cpu(p), rescuer;

		/* A killed task must run before it counts as exiting. The fence may have moved. */
		if (!task || !(is_overdue(task, now) || is_dying(p) ||
			       !fence_admits(task->entity, task->fallback_cpu)))
			continue;
		rescuer = rescuer_of(task, cpu, now);
		task->rescue = is_dying(p) ? NO_RESCUE : IS_OVERDUE;
		/* The queue counts the task until it runs, so dispatches should check the DSQ. */
		if (dsq_move(&it, p, RESCUE_QUEUE(allowed_on(p, rescuer) ? rescuer : cpu)))
			queue->missed_by = -1;
	}
	bpf_rcu_read_unlock();
	return 0;
}

/* Sweeps every listed queue of a domain. */
global int sweep_domain(u32 domain, u64 now)
{
	for_range(list, NR_LISTS) {
		for_each_listed(entity, domain, list)
			sweep_queue(queue_number(entity, domain), now);
	}
	return 0;
}

/*
 * Finds the overdue tasks, and paces each CPU so that a thousand rescues never run back to back. It
 * visits every task that waits, so it runs in a timer, where interrupts are on.
 */
global int sweep(u64 now)
{
	for_range(domain, nr_domains)
		sweep_domain(domain, now);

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
	spend(&state->rescue_clock, time_to_earn(now - began, RESCUE_RATE), began - longest_slice(),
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

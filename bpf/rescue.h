/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Nothing stalls: a sweep finds tasks that have waited too long, whatever the reason, and each gets
 * a very short slice. The worst wait is OVERDUE, a SWEEP_PERIOD to be found and another to be
 * served.
 */
#pragma once

#include "cpu.h"
#include "lane.h"

#define OVERDUE (4 * SECOND)
#define SWEEP_PERIOD (400 * MS)
#define MIN_RESCUE_SLICE (100 * US)
#define MAX_RESCUE_SLICE (800 * US)
/* What rescues may take of a CPU that has other work, so that a flood cannot starve the system. */
#define RESCUE_RATE 667
#define SWEEP_ALARM MAX_CPUS

static __always_inline bool is_overdue(const struct task_state *task, u64 now)
{
	return now > task->queued_at + OVERDUE;
}

/* On a slow machine the shortest slice would be over before the task left the kernel. */
static __always_inline u64 rescue_slice(s32 cpu, u64 now)
{
	u64 switch_cost = now - cpu_state(cpu)->now;

	return min(max(32 * switch_cost, MIN_RESCUE_SLICE), MAX_RESCUE_SLICE);
}

/* Prefers a CPU that the fence admits the task to, and that will get round to it. */
static __always_inline s32 rescuer_of(struct task_struct *p, const struct task_state *task,
				      s32 sweeper, u64 now)
{
	s32 cpu = waiting_place(p, task, scx_bpf_task_cpu(p));

	if (((!is_shared(cpu) && !owns(task->group, cpu)) || is_taken(cpu, now)) &&
	    allowed_on(p, sweeper))
		return sweeper;
	return allowed_on(p, cpu) ? cpu : scx_bpf_task_cpu(p);
}

global int sweep_lane(u32 number, s32 sweeper, u64 now)
{
	struct lane *lane = lane_at(number);
	struct task_struct *p;

	if (!lane || !lane_length(lane) || now < lane->filled_at + SWEEP_PERIOD / 2)
		return 0;
	for_each_queued(p, it, number) {
		struct task_state *task = task_state(p);
		s32 cpu;

		/* A killed task must run before it counts as exiting. The fence may have moved. */
		if (!task || !(is_overdue(task, now) || is_dying(p) ||
			       !fence_admits(task->group, task->home)))
			continue;
		cpu = rescuer_of(p, task, sweeper, now);
		task->overdue = !is_dying(p);
		if (dsq_move(&it, p, RESCUE_QUEUE(cpu)))
			lane->refused_by = -1;
	}
	return 0;
}

global int sweep_domain(u32 domain, s32 sweeper, u64 now)
{
	for_range(i, NR_TIERS * nr_backlog_words()) {
		u32 word = i / NR_TIERS;

		for_each_bit(bit, *backlog_word(domain, i % NR_TIERS, word))
			sweep_lane(lane_number(word * 64 + bit, domain), sweeper, now);
	}
	return 0;
}

global int sweep(s32 sweeper, u64 now)
{
	for_range(domain, nr_domains)
		sweep_domain(domain, sweeper, now);

	/* Spread each CPU's rescues over the period, so that a thousand never run back to back. */
	for_range(cpu, nr_cpus) {
		struct cpu_state *state = cpu_state(cpu);
		s32 waiting = cpu_spec(cpu)->online ? scx_bpf_dsq_nr_queued(RESCUE_QUEUE(cpu)) : 0;

		if (waiting <= 0)
			continue;
		/* A CPU that is behind keeps its arrears. */
		if (!state->rescue_at)
			state->rescue_at = now;
		state->rescue_gap = SWEEP_PERIOD / (u32)waiting;
		scx_bpf_kick_cpu((s32)cpu, SCX_KICK_IDLE);
	}
	return 0;
}

/* From dispatch to dispatch, since switching costs about as much as such a slice. */
static __always_inline void charge_rescue(struct cpu_state *state, u64 now)
{
	u64 began = state->rescue_began;

	if (!began)
		return;
	spend(&state->rescue_clock, time_to_earn(now - began, RESCUE_RATE), began - BURST / 4,
	      now + BURST);
	state->rescue_began = 0;
}

static __always_inline bool rescue_is_due(const struct cpu_state *state, u64 now)
{
	return state->rescue_at && max(state->rescue_at, state->rescue_clock) <= now;
}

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

/* The sweep needs a dispatch to run in, and on a node that is all throttled none may come. */
static int on_sweep_alarm(void *map, const u32 *key, struct alarm *alarm)
{
	sweep_due = 1;
	for_range(domain, nr_domains) {
		u64 idle = domain_state(domain)->running[RANK_IDLE] & domain_spec(domain)->shared;

		if (idle) {
			scx_bpf_kick_cpu(cpu_at(domain, lowest_bit(idle)), SCX_KICK_IDLE);
			break;
		}
	}
	bpf_timer_start(&alarm->timer, SWEEP_PERIOD, 0);
	return 0;
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What each CPU publishes about itself, and how the others reserve and preempt it. */
#pragma once

#include "domain.h"

/* A busy CPU that has not dispatched for this long is running real-time work. */
#define REAL_TIME_AFTER (50 * MS)

/* Returns the priority that the CPU last told wakers it runs at. */
static __always_inline u32 published_priority(const struct cpu_state *state)
{
	return PRIORITY_NONE - state->published;
}

/* Returns whether a higher scheduling class seems to have taken the CPU from us. */
static __always_inline bool runs_real_time(s32 cpu, u64 now)
{
	const struct cpu_state *state = cpu_state(cpu);

	return published_priority(state) != PRIORITY_IDLE && now > state->now + REAL_TIME_AFTER;
}

/*
 * Tells wakers what the CPU runs, which also undoes a reservation. A CPU that goes on at the same
 * priority writes nothing.
 */
static __always_inline void publish_priority(s32 cpu, u32 priority)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	struct domain_state *domain = domain_state(spec->domain);
	struct cpu_state *state = cpu_state(cpu);

	if (published_priority(state) != priority) {
		clear_bits(&running_at(domain, published_priority(state)), spec->bit);
		state->published = PRIORITY_NONE - priority;
	}
	if (priority != PRIORITY_NONE)
		set_bits(&running_at(domain, priority), spec->bit);
}

/*
 * Hides the CPU from other wakers. Fails if it no longer runs at `priority`, or one of them was
 * first.
 */
static __always_inline bool reserve_cpu(s32 cpu, u32 priority)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return clear_bits(&running_at(domain_state(spec->domain), priority), spec->bit);
}

/* Returns whether the CPU is idle, but hidden from wakers. */
static __always_inline bool is_idle_and_reserved(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return published_priority(cpu_state(cpu)) == PRIORITY_IDLE &&
	       !(domain_state(spec->domain)->running[PRIORITY_IDLE] & spec->bit);
}

/* Ends the CPU's turn and makes it dispatch, whether it is busy or idle. */
static __always_inline void preempt(s32 cpu)
{
	cpu_state(cpu)->turn_end = 0;
	scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
}

/* This is the number of no entity queue. It stands for the queue of the CPU that is kicked. */
#define ITS_OWN_QUEUE (MAX_DOMAINS * MAX_ENTITIES)

/* Preempts a CPU that the caller has reserved, and has it look at one queue. */
static __always_inline void kick_for(u32 queue_number, s32 cpu)
{
	cpu_state(cpu)->kicked_for = queue_number + 1;
	preempt(cpu);
}

/* Preempts some of a domain's CPUs. */
global int preempt_all(u32 domain, u64 mask)
{
	for_each_bit(index, mask)
		preempt(cpu_at(domain, index));
	return 0;
}

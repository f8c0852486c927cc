/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What each CPU shows to the others, and how it keeps its core's siblings clear. */
#pragma once

#include "state.h"

/* A busy CPU that has not dispatched for this long is running real-time work. */
#define TAKEN_AFTER (50 * MS)

/* Widens a domain's mask to the whole cores that it touches. */
static __always_inline u64 cores_touching(const struct domain_spec *spec, u64 mask)
{
	u64 inner = spec->all & ~spec->first_of_core;

	for (u32 step = 1; step < smt_width; step++)
		mask |= ((mask << 1) & inner) | ((mask & inner) >> 1);
	return mask;
}

/* Narrows it to the whole cores that it holds. */
static __always_inline u64 cores_inside(const struct domain_spec *spec, u64 mask)
{
	return spec->all & ~cores_touching(spec, spec->all & ~mask);
}

static __always_inline u64 siblings_of(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return cores_touching(domain_spec(spec->domain), BIT(spec->index)) & ~BIT(spec->index);
}

#define running_at(state, rank) (state)->running[within(rank, 16)]

/* The domain's CPUs that run `tier` or a lower one. */
global u64 running_from_tier(u32 domain, u32 tier)
{
	const u64 *running = domain_state(domain)->running;
	u64 mask = 0;

#pragma unroll
	for (u32 t = TIER_CRITICAL; t < NR_TIERS; t++) {
		if (t < tier)
			continue;
		mask |= running[RANK_SURPLUS + t];
		if (t <= TIER_NORMAL)
			mask |= running[RANK_REQUEST + t];
	}
	if (tier <= TIER_NORMAL)
		mask |= running[RANK_NORMAL_FLOOR];
	if (tier <= TIER_BACKGROUND)
		mask |= running[RANK_LOW_FLOOR];
	return mask;
}

static __always_inline u32 shown_rank(const struct cpu_state *state)
{
	return RANK_NONE - state->shown;
}

static __always_inline bool is_taken(s32 cpu, u64 now)
{
	const struct cpu_state *state = cpu_state(cpu);

	return shown_rank(state) != RANK_IDLE && now > state->now + TAKEN_AFTER;
}

/* Also undoes a reservation. A CPU that goes on at one rank writes nothing. */
static __always_inline void show(s32 cpu, u32 rank)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	struct domain_state *domain = domain_state(spec->domain);
	struct cpu_state *state = cpu_state(cpu);

	if (shown_rank(state) != rank) {
		clear_bits(&running_at(domain, shown_rank(state)), BIT(spec->index));
		state->shown = RANK_NONE - rank;
	}
	if (rank != RANK_NONE)
		set_bits(&running_at(domain, rank), BIT(spec->index));
}

/* Hides the CPU from other wakers, if it still shows `rank`. */
static __always_inline bool reserve(s32 cpu, u32 rank)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return clear_bits(&running_at(domain_state(spec->domain), rank), BIT(spec->index));
}

global int kick_all(u32 domain, u64 mask, u64 flags)
{
	for_each_bit(index, mask)
		scx_bpf_kick_cpu(cpu_at(domain, index), flags);
	return 0;
}

static __always_inline bool is_guarded(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return domain_state(spec->domain)->guarded & BIT(spec->index);
}

static __always_inline bool sibling_guards(s32 cpu)
{
	u64 guarded = domain_state(cpu_spec(cpu)->domain)->guarded;

	return guarded && (guarded & siblings_of(cpu));
}

/* Sends `low` and `background` off the CPU's siblings, or lets them back. */
global int guard_core(s32 cpu, bool guard)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	struct domain_state *domain = domain_state(spec->domain);
	u64 siblings = siblings_of(cpu);

	if (guard) {
		set_bits(&domain->guarded, BIT(spec->index));
		siblings &= running_from_tier(spec->domain, TIER_LOW);
		if (is_shared(cpu))
			siblings &= ~domain->running[RANK_LOW_FLOOR];
		return kick_all(spec->domain, siblings, SCX_KICK_PREEMPT);
	}
	if (clear_bits(&domain->guarded, BIT(spec->index)))
		kick_all(spec->domain, siblings & domain->running[RANK_IDLE], SCX_KICK_IDLE);
	return 0;
}

static __always_inline void set_guard(s32 cpu, bool guard)
{
	if (smt_width > 1 && (guard || is_guarded(cpu)))
		guard_core(cpu, guard);
}

/*
 * Called after a CPU shows a worse rank. A task that arrived during its dispatch saw the old one
 * and kicked nobody.
 */
static __always_inline void recheck_arrivals(s32 cpu)
{
	u64 arrivals = READ_ONCE(domain_state(cpu_spec(cpu)->domain)->arrivals);
	struct cpu_state *state = cpu_state(cpu);

	if (state->arrivals_seen != arrivals) {
		state->arrivals_seen = arrivals;
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	}
}

static __always_inline void show_idle(s32 cpu)
{
	show(cpu, RANK_IDLE);
	set_guard(cpu, false);
	recheck_arrivals(cpu);
}

static int on_alarm(void *map, const u32 *cpu, struct alarm *alarm)
{
	scx_bpf_kick_cpu((s32)*cpu, SCX_KICK_PREEMPT);
	return 0;
}

/* Makes the CPU dispatch again after `delay`, tick or no tick. */
static __always_inline void set_alarm(u32 cpu, u64 delay)
{
	struct alarm *alarm = bpf_map_lookup_elem(&alarms, &cpu);

	if (alarm)
		bpf_timer_start(&alarm->timer, delay, BPF_F_TIMER_CPU_PIN);
}

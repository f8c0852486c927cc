/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Sets of CPUs inside a domain, and finding the right domain on a large machine.
 *
 * A hint is the set of domains for which something may be true, such as having an idle CPU. Whoever
 * makes it true sets the bit. Whoever finds it false clears it, so a busy domain does not write the
 * shared word at each context switch.
 */
#pragma once

#include "state.h"

#define running_at(state, priority) (state)->running[within(priority, 16)]

static __always_inline s32 cpu_at(u32 domain, u32 index)
{
	return domain_spec(domain)->cpus[within(index, DOMAIN_CPUS)];
}

/* Returns whether two domains are in the same NUMA node. */
static __always_inline bool in_same_node(u32 domain, u32 other)
{
	return nr_domains == 1 || (domain_spec(domain)->same_node & BIT(other));
}

/* Widens a set of CPUs to the whole cores that it touches. */
static __always_inline u64 cores_touching(const struct domain_spec *spec, u64 mask)
{
	u64 inner = spec->all & ~spec->first_of_core;

	for (u32 step = 1; step < smt_width; step++)
		mask |= ((mask << 1) & inner) | ((mask & inner) >> 1);
	return mask;
}

/* Narrows a set of CPUs to the whole cores that it holds. */
static __always_inline u64 cores_inside(const struct domain_spec *spec, u64 mask)
{
	return spec->all & ~cores_touching(spec, spec->all & ~mask);
}

/* Returns the CPUs of the core that this one is on. */
static __always_inline u64 core_of(s32 cpu)
{
	return cpu_spec(cpu)->core;
}

/* Returns the other CPUs of the core that this one is on. */
static __always_inline u64 siblings_of(s32 cpu)
{
	return core_of(cpu) & ~cpu_spec(cpu)->bit;
}

/* Returns the domain's CPUs that run `low` or `background`. */
static __always_inline u64 running_low_tiers(const struct domain_state *state)
{
	return state->running[PRIORITY_LOW_FLOOR] | state->running[PRIORITY_SURPLUS + TIER_LOW] |
	       state->running[PRIORITY_SURPLUS + TIER_BACKGROUND];
}

/* Returns the domain's CPUs that run `tier` or a lower one. */
global u64 running_from_tier(u32 domain, u32 tier)
{
	const u64 *running = domain_state(domain)->running;
	u64 mask = 0;

#pragma unroll
	for (u32 t = TIER_CRITICAL; t < NR_TIERS; t++) {
		if (t < tier)
			continue;
		mask |= running[PRIORITY_SURPLUS + t];
		if (t <= TIER_NORMAL)
			mask |= running[PRIORITY_REQUEST + t];
	}
	if (tier <= TIER_NORMAL)
		mask |= running[PRIORITY_NORMAL_FLOOR];
	if (tier <= TIER_BACKGROUND)
		mask |= running[PRIORITY_LOW_FLOOR];
	return mask;
}

/* Returns the domain's CPUs that a tier may use without owning them. */
static __always_inline u64 open_to(u32 domain, u32 tier)
{
	const struct domain_spec *spec = domain_spec(domain);
	u64 claimed = domain_state(domain)->claimed;

	if (!is_low_tier(tier))
		return spec->shared;
	return (spec->shared | spec->lent) & ~(claimed ? cores_touching(spec, claimed) : 0);
}

/* Returns whether what the hint says of the domain is true at this moment. */
static __always_inline bool hint_holds(enum hint hint, u32 domain)
{
	/* The index of a machine's only domain needs no masking. */
	const struct domain_spec *spec =
		__builtin_constant_p(domain) ? &domain_specs[domain] : domain_spec(domain);
	const struct domain_state *state =
		__builtin_constant_p(domain) ? &domains[domain] : domain_state(domain);
	const volatile u64 *summary = state->list_summary;

	switch (hint) {
	case HAS_IDLE_CPU:
		return READ_ONCE(state->running[PRIORITY_IDLE]) & (spec->shared | spec->lent);
	case HAS_IDLE_CORE:
		return cores_inside(spec, READ_ONCE(state->running[PRIORITY_IDLE])) &
		       (spec->shared | spec->lent);
	case RUNS_LOW_TIERS:
		return running_low_tiers(state) & spec->shared;
	case HAS_UPPER_TIERS_WAITING:
		return summary[TIER_CRITICAL] | summary[TIER_HIGH] | summary[TIER_NORMAL];
	default:
		return summary[TIER_LOW] | summary[TIER_BACKGROUND];
	}
}

/* Returns the domains for which the hint may hold. A machine with one domain keeps no hints. */
static __always_inline u64 hinted(enum hint hint)
{
	return nr_domains == 1 ? hint_holds(hint, 0) : READ_ONCE(hints[hint].value);
}

/* Records that the hint has become true. Call it after the change that made it so. */
static __always_inline void set_hint(enum hint hint, u32 domain)
{
	if (nr_domains > 1)
		set_bits(&hints[hint].value, BIT(domain));
}

/*
 * Drops the hint if it is false. It may come true meanwhile, so this looks twice, and returns true
 * if it had to put the hint back. Another CPU may then have been misled, which the caller has to
 * make good.
 */
static __always_inline bool drop_stale_hint(enum hint hint, u32 domain)
{
	if (nr_domains == 1 || hint_holds(hint, domain) ||
	    !clear_bits(&hints[hint].value, BIT(domain)) || !hint_holds(hint, domain))
		return false;
	set_hint(hint, domain);
	return true;
}

/* Makes every idle CPU of a domain look for work. */
global int wake_idle_cpus(u32 domain)
{
	for_each_bit(index, READ_ONCE(domain_state(domain)->running[PRIORITY_IDLE]))
		scx_bpf_kick_cpu(cpu_at(domain, index), SCX_KICK_IDLE);
	return 0;
}

/*
 * Drops the hint that the domain has an idle CPU. Any that a waker overlooked meanwhile look again.
 */
static __always_inline void drop_stale_idle_hint(u32 domain)
{
	if (drop_stale_hint(HAS_IDLE_CPU, domain))
		wake_idle_cpus(domain);
}

/*
 * Returns the nearest of a non-empty set of domains: the origin, then its node, then its package.
 */
static __always_inline u32 nearest_of(u64 set, u32 origin)
{
	const struct domain_spec *spec = domain_spec(origin);

	if (nr_domains == 1)
		return 0;
	if (set & BIT(origin))
		return origin;
	return next_bit((set & spec->same_node) ?: (set & spec->same_package) ?: set, origin);
}

/* Visits a set of domains, nearest first. */
#define for_each_domain(domain, set, origin)                                                       \
	for (u64 left_##domain = (set), domain;                                                    \
	     left_##domain && may_loop() && (domain = nearest_of(left_##domain, origin), true);    \
	     left_##domain &= ~BIT(domain))

/* Makes the domain's timer fire no later than `time`. timers.h says what it then does. */
global int wake_domain_by(u32 domain, u64 time, u64 now)
{
	u64 *timer_at = &domain_state(domain)->timer_at, before = READ_ONCE(*timer_at);

	if ((!before || time < before) && compare_and_swap(timer_at, before, time))
		start_timer(DOMAIN_TIMER(domain), max(time, now + MIN_SLICE) - now);
	return 0;
}

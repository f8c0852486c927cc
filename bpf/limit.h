/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * CPU limits, which the kernel does not enforce under sched_ext.
 *
 * CPU time is charged after it is used. If many CPUs started a slice on the last of a small quota,
 * the entity would owe several periods and stand still while it repaid them. So each CPU reserves
 * its slice of such a quota first, and the slice is kept well below the quota.
 */
#pragma once

#include "budget.h"

/* A limited entity's slices are short enough for all its waiting threads to run in this time. */
#define LIMITED_ROUND (2 * SECOND)

/* Returns whether the entity or one of its ancestors has a limit. */
static __always_inline bool is_limited(const struct entity_spec *spec)
{
	return spec->limit || spec->parent;
}

/* Returns the CPU time that a limit allows in each period. Millicores times µs gives ns. */
static __always_inline u64 quota_of(const struct entity_spec *spec)
{
	return (u64)spec->limit * spec->period_us;
}

/*
 * Returns for how long a limit saves up credit: one period, and enough to earn its burst. A very
 * short period is lengthened, since a release can come a few milliseconds late.
 */
static __always_inline u64 saving_time(const struct entity_spec *spec)
{
	return max(spec->period_us * US, 2 * MAX_LOOK_AHEAD) +
	       time_to_earn(spec->burst_us * US, spec->limit);
}

/*
 * Returns whether the entity's own limit can hold it back. An owner with exactly its limit in
 * threads never earns credit. It cannot overdraw either, so an old debt must not confine it for
 * ever.
 */
static __always_inline bool own_limit_binds(u32 entity)
{
	const struct entity_spec *spec = entity_spec(entity);

	return spec->limit && !(spec->owned_domains && spec->account == entity &&
				entity_state(entity)->nr_runnable <= spec->limit / 1000);
}

/* Returns when its limits next let the entity use CPUs that it does not own. */
global u64 release_time(u32 entity, bool counts_reserved)
{
	u64 release = 0;

	for (u32 depth = 0; depth <= MAX_LIMIT_DEPTH && entity != SYSTEM_ENTITY; depth++) {
		const struct entity_state *state = entity_state(entity);

		if (own_limit_binds(entity))
			release =
				max(release, state->limit_clock +
						     (counts_reserved ? state->limit_reserved : 0));
		entity = entity_spec(entity)->parent;
	}
	return release;
}

/* Returns when the limits of cgroups inside an owner next let the entity use the owner's cores. */
global u64 release_time_on_own_cores(u32 entity)
{
	u32 owner = entity_spec(entity)->account;
	u64 release = 0;

	for (u32 depth = 0; depth < MAX_LIMIT_DEPTH && entity != owner; depth++) {
		release = max(release, entity_state(entity)->limit_clock);
		entity = entity_spec(entity)->parent;
	}
	return release;
}

/*
 * Returns whether the entity may run on its own cores now. An owner's own limit never stops that.
 */
static __always_inline bool may_use_own_cores(u32 entity, u64 now)
{
	return entity_spec(entity)->account == entity || release_time_on_own_cores(entity) <= now;
}

/* Returns whichever of the entity and its ancestors has the smallest quota, or SYSTEM_ENTITY. */
static __always_inline u32 tightest_limit(u32 entity)
{
	u32 tightest = own_limit_binds(entity) ? entity : SYSTEM_ENTITY;

	for_range(depth, MAX_LIMIT_DEPTH) {
		entity = entity_spec(entity)->parent;
		if (entity == SYSTEM_ENTITY)
			break;
		if (own_limit_binds(entity) &&
		    (tightest == SYSTEM_ENTITY ||
		     quota_of(entity_spec(entity)) < quota_of(entity_spec(tightest))))
			tightest = entity;
	}
	return tightest;
}

/* Gives back what the CPU had reserved. What it really used is charged separately. */
static __always_inline void release_quota(struct cpu_state *state)
{
	if (state->reserved_limit == SYSTEM_ENTITY)
		return;
	__sync_fetch_and_sub(&entity_state(state->reserved_limit)->limit_reserved,
			     state->reserved_amount);
	state->reserved_limit = SYSTEM_ENTITY;
}

/*
 * Sets the length of the CPU's next turn for a limited entity, and reserves that much of its quota.
 * Returns false if other CPUs have just taken all that there was.
 */
global bool reserve_quota(s32 cpu, u32 entity, u32 nr_waiting, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 tightest = tightest_limit(entity);
	const struct entity_spec *spec = entity_spec(tightest);
	struct entity_state *limit = entity_state(tightest);
	u64 length, before;

	/* A dispatch can drop its run queue's lock, and a task that restarts then reserves too. */
	release_quota(state);
	if (tightest == SYSTEM_ENTITY)
		return true;
	length = min(quota_of(spec) / 2,
		     LIMITED_ROUND / 1000 * spec->limit / (nr_waiting * nr_domains + 1));
	if (length < longest_slice())
		state->turn_length = length = min(max(length, MIN_SLICE), SLICE - 1);
	else
		length = max(SLICE, tick_ns);
	/* With a large quota, even a slice on every CPU is repaid within half a period. */
	if (2 * nr_cpus * length <= quota_of(spec))
		return true;

	spend(&limit->limit_clock, 0, now - saving_time(spec), now);
	state->reserved_limit = tightest;
	state->reserved_amount = time_to_earn(length, spec->limit);
	before = atomic_add(&limit->limit_reserved, state->reserved_amount);
	if (limit->limit_clock + before <= now + look_ahead(cpu, now))
		return true;
	release_quota(state);
	return false;
}

/* Counts the periods from `first` to `last` that are not counted yet. */
static __always_inline void count_periods(u64 *count, u64 *counted, u64 first, u64 last)
{
	u64 before = READ_ONCE(*counted);

	if (last > before && compare_and_swap(counted, before, last))
		__sync_fetch_and_add(count, last - max(before, first - 1));
}

/* Counts what cpu.stat would. The entity is held back from `from` to `until`, if that is later. */
global int count_throttling(u32 entity, u64 now, u64 from, u64 until)
{
	u64 period = max(entity_spec(entity)->period_us, 1) * US;
	struct entity_state *state = entity_state(entity);
	struct entity_stats *stats = stats_of(entity);

	if (!stats)
		return 0;
	count_periods(&stats->periods, &state->active_period, now / period,
		      max(now, until) / period);
	if (until <= from)
		return 0;
	__sync_fetch_and_add(&stats->throttled_ns, until - from);
	count_periods(&stats->throttled_periods, &state->throttled_period, from / period,
		      until / period);
	return 0;
}

/* Charges one limit, and returns the part of `used` that counted. Owned cores build no debt. */
global u64 charge_limit(u32 entity, u64 used, u64 now, bool on_own_core)
{
	const struct entity_spec *spec = entity_spec(entity);
	u64 *clock = &entity_state(entity)->limit_clock;
	u64 before = max(*clock, now), spent;

	spent = spend(clock, time_to_earn(used, spec->limit), now - used - saving_time(spec),
		      now + (on_own_core ? SPENT_MARGIN : MAX_DEBT));
	count_throttling(entity, now, before,
			 !on_own_core && release_time(entity, false) > now ? *clock : 0);
	return on_own_core ? spent * spec->limit / 1000 : used;
}

/* Charges the entity's limit and those of its ancestors. */
global int charge_limits(u32 entity, u64 used, u64 now, bool on_own_core, bool is_overrun)
{
	u32 account = entity_spec(entity)->account;
	bool is_below_account = true;

	for_range(depth, MAX_LIMIT_DEPTH + 1) {
		const struct entity_spec *spec = entity_spec(entity);

		is_below_account &= entity != account;
		if (spec->limit && is_overrun)
			spend_overrun(&entity_state(entity)->overrun_clock, used, spec->limit, now);
		/* A pod sees owned time only up to the owner's limit, so sidecars keep theirs. */
		if (spec->limit)
			used = charge_limit(entity, used, now, on_own_core && !is_below_account);
		else if (on_own_core)
			break;
		entity = spec->parent;
		if (entity == SYSTEM_ENTITY)
			break;
	}
	return 0;
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Requests, floors and shares: charging an entity for CPU time, and the priority that follows from
 * it.
 */
#pragma once

#include "limit.h"
#include "weight.h"

/* A request or a floor can be saved up for this long, and a floor overdrawn by this much. */
#define SAVING_TIME (100 * MS)
/*
 * Less CPU time than this stays uncharged for now, so that short runs write no shared cache line.
 */
#define MIN_CHARGE (200 * US)
/* An entity can fall behind its tier by this much of the CPU time of the entities that run. */
#define ENTITY_LAG (50 * MS)
/* A thread can fall this far behind its entity, which covers the turns it misses between queues. */
#define TASK_LAG (6 * SLICE)
/* These three rates are in millicores for each CPU. */
#define NORMAL_FLOOR 50
#define LOW_FLOOR 10
#define OUTSIDER_RATE 50
/* Recent usage halves at each epoch, which is about a quarter of a second. */
#define USAGE_EPOCH_SHIFT 28

/*
 * Returns how far the account may be ahead of its tier's clock before that has to follow. One slice
 * takes an entity with few shares far ahead, and a clock that followed at once would cost the
 * others their credit.
 */
static __always_inline u64 free_lead(const struct entity_spec *account)
{
	return ENTITY_LAG * 1024 / min(max(account->shares, 1), 1024);
}

/* Returns whether the account has had more than its share, as far as its tier's clock can tell. */
static __always_inline bool is_ahead_of_tier(u32 account)
{
	const struct entity_spec *spec = entity_spec(account);

	return (s64)(entity_state(account)->vtime - *tier_clock(spec->tier)) > (s64)free_lead(spec);
}

/* Returns the account's virtual time, which runs at its CPU time over its shares. */
global u64 entity_vtime(u32 account)
{
	const struct entity_spec *spec = entity_spec(account);
	u64 *vtime = &entity_state(account)->vtime, from = READ_ONCE(*vtime), to;
	u64 slice = longest_slice() * 1024 / max(spec->shares, 1);
	/* Every CPU may pick it at once, before any of them has charged it. */
	u64 ahead = max(2 * slice * (nr_cpus + 2), free_lead(spec) + slice);

	to = clamp_vtime(from, *tier_clock(spec->tier), 0, ahead);
	if (to != from)
		(void)compare_and_swap(vtime, from, to);
	return to;
}

/* Brings the thread's virtual time near its account's clock. */
static __always_inline void clamp_task_vtime(struct task_state *task)
{
	task->vtime = clamp_vtime(task->vtime, account_state(task->entity)->task_clock, TASK_LAG,
				  by_weight(TASK_LAG, task));
}

/*
 * Moves the account's clock up to a thread that is taken from its queue. Two CPUs that dispatch at
 * once can take one a slice before its turn. At a low weight that slice is long in virtual time,
 * and a clock that followed it would cost the other threads their credit.
 */
static __always_inline void advance_task_clock(const struct task_state *task)
{
	u64 lead = 0;

	if (task->weight < DEFAULT_WEIGHT)
		lead = by_weight(longest_slice(), task) - longest_slice();
	advance(&account_state(task->entity)->task_clock, task->vtime - lead);
}

/* Returns the CPU time that the entity has used lately, with older time counting for less. */
static __always_inline u64 recent_usage(const struct entity_state *state, u64 now)
{
	return state->usage >> min((now >> USAGE_EPOCH_SHIFT) - state->usage_epoch, 63);
}

/* Returns the millicores that the tier's floor has in a domain. */
static __always_inline u32 floor_rate(u32 domain, u32 tier)
{
	return domain_spec(domain)->nr_shared * (is_low_tier(tier) ? LOW_FLOOR : NORMAL_FLOOR);
}

static __always_inline struct floor *floor_of(u32 domain, u32 tier)
{
	return &domain_state(domain)->floors[within(is_low_tier(tier), 2)];
}

/* Returns whether the floor is so far overdrawn that no entity can run by it. */
static __always_inline bool floor_is_spent(u32 domain, u32 tier, u64 now)
{
	return floor_of(domain, tier)->clock > now + SAVING_TIME;
}

/*
 * Returns whether the account may run by its tier's floor. The less it has used, the further it may
 * overdraw the floor, so a busy container cannot make a small agent wait.
 */
static __always_inline bool floor_admits(u32 account, u32 tier, u32 domain, u64 now)
{
	u64 usage;

	if (floor_is_spent(domain, tier, now))
		return false;
	usage = time_to_earn(recent_usage(entity_state(account), now), floor_rate(domain, tier));
	return floor_of(domain, tier)->clock + min(usage / 4, SAVING_TIME) <= now + SAVING_TIME;
}

static __always_inline bool is_within_request(u32 account, u64 now)
{
	return entity_spec(account)->request && entity_state(account)->request_clock <= now;
}

/* Returns the entity's priority on the shared CPUs of a domain. */
global u32 priority_in(u32 entity, u32 domain, u64 now)
{
	const struct entity_spec *spec = entity_spec(entity);
	u32 account = spec->account, tier = min(spec->tier, TIER_BACKGROUND);

	if (is_limited(spec) && release_time(entity, true) > now)
		return PRIORITY_NONE;
	if (is_within_request(account, now))
		return PRIORITY_REQUEST + tier;
	if (tier >= TIER_NORMAL && floor_admits(account, tier, domain, now))
		return is_low_tier(tier) ? PRIORITY_LOW_FLOOR : PRIORITY_NORMAL_FLOOR;
	return PRIORITY_SURPLUS + tier;
}

/* Returns the entity's priority on one CPU. An owner is never throttled on its own cores. */
static __always_inline u32 priority_on(u32 entity, s32 cpu, u64 now)
{
	u32 priority;

	if (owns(entity, cpu))
		return may_use_own_cores(entity, now) ? PRIORITY_SURPLUS + TIER_CRITICAL
						      : PRIORITY_NONE;
	priority = priority_in(entity, cpu_spec(cpu)->domain, now + look_ahead(cpu, now));
	/* Requests and floors are parts of the shared pool, so they do not apply on a lent core. */
	return priority == PRIORITY_NONE || is_shared(cpu)
		       ? priority
		       : PRIORITY_SURPLUS + entity_spec(entity)->tier;
}

/*
 * Charges the account's request and its tier's floor. Only time that was won by one of them can put
 * it in debt. Time won by a request does not count against the floor at all, so a large container
 * cannot use up the floor that a small one lives on.
 */
global int charge_promises(const struct task_state *task __arg_nonnull, u32 domain, u64 used,
			   u64 now)
{
	u32 account = entity_spec(task->entity)->account, priority = task->priority;
	const struct entity_spec *spec = entity_spec(account);
	bool by_request = priority < PRIORITY_NORMAL_FLOOR,
	     by_floor = !by_request && priority < PRIORITY_SURPLUS;
	u32 tier = spec->tier;
	/* `low` has the surplus before `background`, so it must leave the floor to light users. */
	u64 surplus_reach = tier == TIER_LOW ? SAVING_TIME / 2 : 2 * SAVING_TIME;

	if (task->running_rescue == OVERRUNS_FLOOR) {
		spend_overrun(&floor_of(domain, tier)->overrun_clock, used,
			      floor_rate(domain, tier), now);
		surplus_reach = 2 * SAVING_TIME;
	}
	if (tier < TIER_NORMAL && !by_request)
		domain_state(domain)->normal_is_held_until = now + SAVING_TIME;
	if (spec->request)
		spend(&entity_state(account)->request_clock, time_to_earn(used, spec->request),
		      now - used - SAVING_TIME, now + (by_request ? MAX_DEBT : SPENT_MARGIN));
	if (tier >= TIER_NORMAL && !by_request)
		spend(&floor_of(domain, tier)->clock, time_to_earn(used, floor_rate(domain, tier)),
		      now - used - SAVING_TIME, now + (by_floor ? MAX_DEBT : surplus_reach));
	return 0;
}

/* Moves the account's virtual time and its recent usage on. */
global int charge_shares(u32 account, u64 used, u64 now)
{
	struct entity_state *state = entity_state(account);

	entity_vtime(account);
	__sync_fetch_and_add(&state->vtime, used * 1024 / max(entity_spec(account)->shares, 1));
	state->usage = recent_usage(state, now) + used;
	state->usage_epoch = now >> USAGE_EPOCH_SHIFT;
	return 0;
}

/*
 * Charges the task's CPU time since the last call, and returns it. This is the time that the kernel
 * counts in cpu.stat, so a yield or an interrupt costs the entity nothing extra.
 */
static __always_inline u64 charge(const struct task_struct *p, struct task_state *task, s32 cpu)
{
	const struct entity_spec *spec = entity_spec(task->entity);
	u64 used = p->se.sum_exec_runtime - task->charged_runtime, now;
	bool on_own_core;

	if (used < MIN_CHARGE && !task->running_rescue && !(p->flags & PF_EXITING))
		return 0;
	now = bpf_ktime_get_ns();
	on_own_core = owns(task->entity, cpu);
	task->charged_runtime += used;
	clamp_task_vtime(task);
	task->vtime += by_weight(used, task);
	if (is_limited(spec))
		charge_limits(task->entity, used, now, on_own_core,
			      task->running_rescue >= OVERRUNS_LIMIT);
	if (is_shared(cpu))
		charge_promises(task, cpu_spec(cpu)->domain, used, now);
	if (task->fallback_cpu == NO_CPU)
		spend(&cpu_state(cpu)->outsider_clock, time_to_earn(used, OUTSIDER_RATE),
		      now - used, now + SAVING_TIME);
	else if (!on_own_core)
		charge_shares(spec->account, used, now);
	return used;
}

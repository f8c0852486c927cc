/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Requests, floors and shares: charging a group for CPU time, and the rank that follows from it. */
#pragma once

#include "limit.h"

/* A request or a floor can be saved up for this long, and a floor overdrawn by this much. */
#define SAVING_TIME (100 * MS)
/*
 * Less CPU time than this stays uncharged for now, so that short runs write no shared cache line.
 */
#define MIN_CHARGE (200 * US)
/*
 * Threads that meet at barriers are charged less often as they stop, since each one's delay holds
 * up the rest.
 */
#define MIN_CRITICAL_CHARGE (2 * MS)
/* A group can fall this far behind its tier, in virtual time. */
#define GROUP_LAG (50 * MS)
/* A thread can fall this far behind its group, which covers the turns it misses between queues. */
#define TASK_LAG (6 * SLICE)
/* These three rates are in millicores for each CPU. */
#define NORMAL_FLOOR 50
#define LOW_FLOOR 10
#define OUTSIDER_RATE 50
/* Recent usage halves at each epoch, which is about a quarter of a second. */
#define USAGE_EPOCH_SHIFT 28

/* Returns the account's virtual time, which runs at its CPU time over its shares. */
global u64 group_vtime(u32 account)
{
	const struct group_spec *spec = group_spec(account);
	u64 *vtime = &group_state(account)->vtime, from = READ_ONCE(*vtime), to;
	/* Every CPU may pick it at once, before any of them has charged it. */
	u64 ahead = 2 * longest_slice() * (nr_cpus + 2) * 1024 / max(spec->shares, 1);

	to = clamp_vtime(from, *tier_clock(spec->tier), GROUP_LAG, ahead);
	if (to != from)
		(void)compare_and_swap(vtime, from, to);
	return to;
}

/*
 * Scales CPU time by the task's nice value. A kernel thread counts as nice 0 at worst: khugepaged
 * is nice 19, and if it starves, it holds RCU and some process's memory lock until we are ejected.
 */
static __always_inline u64 by_nice(u64 cpu_time, const struct task_struct *p)
{
	u32 least = p->flags & PF_KTHREAD ? 100 : 1;

	return cpu_time * 100 / max(p->scx.weight, least);
}

/* Brings the thread's virtual time near its group's clock, and returns it. */
static __always_inline u64 task_vtime(const struct task_struct *p, struct task_state *task)
{
	task->vtime = clamp_vtime(task->vtime, group_state(task->group)->task_clock, TASK_LAG,
				  by_nice(TASK_LAG, p));
	return task->vtime;
}

/*
 * Moves the group's clock up to a thread that is taken from its queue. Two CPUs that dispatch at
 * once can take one a slice before its turn. At a high nice value that slice is long in virtual
 * time, and a clock that followed it would cost the other threads their credit.
 */
static __always_inline void advance_task_clock(const struct task_struct *p,
					       const struct task_state *task)
{
	u64 lead = p->scx.weight < 100 ? by_nice(longest_slice(), p) - longest_slice() : 0;

	advance(&group_state(task->group)->task_clock, task->vtime - lead);
}

/* Returns the CPU time that the group has used lately, with older time counting for less. */
static __always_inline u64 recent_usage(const struct group_state *state, u64 now)
{
	return state->usage >> min((now >> USAGE_EPOCH_SHIFT) - state->usage_epoch, 63);
}

/* Returns the millicores that the tier's floor has in a domain. */
static __always_inline u32 floor_rate(u32 domain, u32 tier)
{
	return domain_spec(domain)->nr_shared * (is_low_tier(tier) ? LOW_FLOOR : NORMAL_FLOOR);
}

static __always_inline u64 *floor_clock(u32 domain, u32 tier)
{
	return &domain_state(domain)->floor_clock[within(is_low_tier(tier), 2)];
}

/* Returns whether the floor is so far overdrawn that no group can run by it. */
static __always_inline bool floor_is_spent(u32 domain, u32 tier, u64 now)
{
	return *floor_clock(domain, tier) > now + SAVING_TIME;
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
	usage = time_to_earn(recent_usage(group_state(account), now), floor_rate(domain, tier));
	return *floor_clock(domain, tier) + min(usage / 4, SAVING_TIME) <= now + SAVING_TIME;
}

/* Returns the group's rank on the shared CPUs of a domain. */
global u32 rank_in(u32 group, u32 domain, u64 now)
{
	const struct group_spec *spec = group_spec(group);
	u32 account = spec->account, tier = min(spec->tier, TIER_BACKGROUND);

	if (is_limited(spec) && release_time(group, true) > now)
		return RANK_NONE;
	if (group_spec(account)->request && group_state(account)->request_clock <= now)
		return RANK_REQUEST + tier;
	if (tier >= TIER_NORMAL && floor_admits(account, tier, domain, now))
		return is_low_tier(tier) ? RANK_LOW_FLOOR : RANK_NORMAL_FLOOR;
	return RANK_SURPLUS + tier;
}

/* Returns the group's rank on one CPU. An owner is never throttled on its own cores. */
static __always_inline u32 rank_on(u32 group, s32 cpu, u64 now)
{
	u32 rank;

	if (owns(group, cpu))
		return RANK_SURPLUS + TIER_CRITICAL;
	rank = rank_in(group, cpu_spec(cpu)->domain, now + look_ahead(cpu, now));
	/* Requests and floors are parts of the shared pool, so they do not apply on a lent core. */
	return rank == RANK_NONE || is_shared(cpu) ? rank : RANK_SURPLUS + group_spec(group)->tier;
}

/*
 * Charges the account's request and its tier's floor. Only time that was won by one of them can put
 * it in debt. Time won by a request does not count against the floor at all, so a large container
 * cannot use up the floor that a small one lives on.
 */
global int charge_promises(u32 account, u32 domain, u32 rank, u64 used, u64 now)
{
	const struct group_spec *spec = group_spec(account);
	bool by_request = rank < RANK_NORMAL_FLOOR, by_floor = !by_request && rank < RANK_SURPLUS;
	u32 tier = spec->tier;
	/* `low` has the surplus before `background`, so it must leave the floor to light users. */
	u64 surplus_reach = tier == TIER_LOW ? SAVING_TIME / 2 : 2 * SAVING_TIME;

	if (spec->request)
		spend(&group_state(account)->request_clock, time_to_earn(used, spec->request),
		      now - used - SAVING_TIME, now + (by_request ? MAX_DEBT : SPENT_MARGIN));
	if (tier >= TIER_NORMAL && !by_request)
		spend(floor_clock(domain, tier), time_to_earn(used, floor_rate(domain, tier)),
		      now - used - SAVING_TIME, now + (by_floor ? MAX_DEBT : surplus_reach));
	return 0;
}

/* Moves the account's virtual time and its recent usage on. */
global int charge_shares(u32 account, u64 used, u64 now)
{
	struct group_state *state = group_state(account);

	group_vtime(account);
	__sync_fetch_and_add(&state->vtime, used * 1024 / max(group_spec(account)->shares, 1));
	state->usage = recent_usage(state, now) + used;
	state->usage_epoch = now >> USAGE_EPOCH_SHIFT;
	return 0;
}

/*
 * Charges the task's CPU time since the last call, and returns it. This is the time that the kernel
 * counts in cpu.stat, so a yield or an interrupt costs the group nothing extra. A task whose turn
 * is over is about to be compared with others, and uncharged time would win it extra turns.
 */
static __always_inline u64 charge(const struct task_struct *p, struct task_state *task, s32 cpu,
				  bool turn_is_over)
{
	const struct group_spec *spec = group_spec(task->group);
	u64 used = p->se.sum_exec_runtime - task->charged_runtime, now;
	u64 least = spec->spread && !turn_is_over ? MIN_CRITICAL_CHARGE : MIN_CHARGE;
	bool on_own_core;

	if (used < least && !(p->flags & PF_EXITING))
		return 0;
	now = bpf_ktime_get_ns();
	on_own_core = owns(task->group, cpu);
	task->charged_runtime += used;
	task->vtime = task_vtime(p, task) + by_nice(used, p);
	if (is_limited(spec))
		charge_limits(task->group, used, now, on_own_core);
	if (is_shared(cpu))
		charge_promises(spec->account, cpu_spec(cpu)->domain, task->rank, used, now);
	if (task->home == NO_CPU)
		spend(&cpu_state(cpu)->outsider_clock, time_to_earn(used, OUTSIDER_RATE),
		      now - used, now + SAVING_TIME);
	else if (!on_own_core)
		charge_shares(spec->account, used, now);
	return used;
}

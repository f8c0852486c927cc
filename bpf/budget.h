/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Requests, limits, floors and shares: charging for CPU time, and the rank that follows.
 *
 * A budget is one number, the time until which its rate is already spent. It has credit while that
 * is in the past, so nothing needs refilling and nothing needs a lock.
 */
#pragma once

#include "state.h"

/* How long a request or floor can be saved up. */
#define BURST (100 * MS)
/* How far time that builds no debt can push a budget: just enough to show it as spent. */
#define SPENT_MARGIN (16 * MS)
#define MAX_DEBT (10 * SECOND)
/* Less than this stays with the task for now, so that short runs share no cache line. */
#define MIN_BILL (200 * US)
/* How far, in virtual time, a group can fall behind its tier. */
#define GROUP_LAG (50 * MS)
/* And a thread behind its group: enough for the turns that it misses while it changes queues. */
#define TASK_LAG (6 * SLICE)
#define NORMAL_FLOOR_PER_CPU 50
#define LOW_FLOOR_PER_CPU 10
/* What a busy owner leaves to the visitors on each of its CPUs. */
#define VISITOR_RATE 50
/* Usage halves at each epoch, about a quarter of a second. */
#define USAGE_EPOCH_SHIFT 28

static __always_inline u64 time_to_earn(u64 cpu_time, u32 millicores)
{
	return cpu_time * 1000 / max(millicores, 1);
}

/* Adds `cost` to a clock that lies between `earliest` and `latest`, and returns what it added. */
static __always_inline u64 spend(u64 *clock, u64 cost, u64 earliest, u64 latest)
{
	u64 from = READ_ONCE(*clock);

	if ((s64)(from - earliest) < 0) {
		(void)compare_and_swap(clock, from, earliest);
		from = earliest;
	}
	if ((s64)(from - latest) >= 0)
		return 0;
	cost = min(cost, latest - from);
	__sync_fetch_and_add(clock, cost);
	return cost;
}

/* Keeps a virtual time near its clock, so that neither sleeping nor running alone counts for long.
 */
static __always_inline u64 tether(u64 *vtime, u64 clock, u64 behind, u64 ahead)
{
	u64 from = READ_ONCE(*vtime), to = from;
	s64 lead = (s64)(from - clock);

	if (lead < -(s64)behind)
		to = clock - behind;
	else if (lead > (s64)ahead)
		to = clock + ahead;
	if (to != from)
		(void)compare_and_swap(vtime, from, to);
	return to;
}

static __always_inline void advance(u64 *clock, u64 to)
{
	if ((s64)(to - READ_ONCE(*clock)) > 0)
		*clock = to;
}

global u64 group_vtime(u32 account)
{
	const struct group_spec *spec = group_spec(account);
	/* Every CPU may pick it at once, before any of them has charged it. */
	u64 ahead = 2 * SLICE * (nr_cpus + 2) * 1024 / max(spec->shares, 1);

	return tether(&group_state(account)->vtime, tier_clocks[within(spec->tier, 8)], GROUP_LAG,
		      ahead);
}

/*
 * A kernel thread counts as nice 0 at worst. khugepaged is nice 19, and starved of its turns it
 * holds RCU and some process's memory lock until the kernel ejects the scheduler.
 */
static __always_inline u64 by_nice(u64 cpu_time, const struct task_struct *p)
{
	u32 least = p->flags & PF_KTHREAD ? 100 : 1;

	return cpu_time * 100 / max(p->scx.weight, least);
}

static __always_inline u64 task_vtime(const struct task_struct *p, struct task_state *task)
{
	u64 clock = group_state(task->group)->task_clock;
	u64 vtime = task->vtime;
	s64 lead = (s64)(vtime - clock), ahead = (s64)by_nice(TASK_LAG, p);

	if (lead < -(s64)TASK_LAG)
		vtime = clock - TASK_LAG;
	else if (lead > ahead)
		vtime = clock + ahead;
	task->vtime = vtime;
	return vtime;
}

static __always_inline u64 recent_usage(const struct group_state *state, u64 now)
{
	return state->usage >> min((now >> USAGE_EPOCH_SHIFT) - state->usage_epoch, 63);
}

static __always_inline u32 floor_rate(u32 domain, u32 tier)
{
	return domain_spec(domain)->nr_shared *
	       (is_scavenger(tier) ? LOW_FLOOR_PER_CPU : NORMAL_FLOOR_PER_CPU);
}

static __always_inline u64 *floor_clock(u32 domain, u32 tier)
{
	return &domain_state(domain)->floor_clock[within(is_scavenger(tier), 2)];
}

/* The less a group has used, the further it may overdraw, so a hog cannot make an agent wait. */
static __always_inline bool floor_is_open(u32 account, u32 tier, u32 domain, u64 now)
{
	u64 clock = *floor_clock(domain, tier), usage;

	if (clock > now + BURST)
		return false;
	usage = time_to_earn(recent_usage(group_state(account), now), floor_rate(domain, tier));
	return clock + min(usage / 4, BURST) <= now + BURST;
}

/* When its limits next let the group use CPUs that it does not own. */
global u64 release_time(u32 group)
{
	const struct group_spec *spec = group_spec(group);
	const struct group_state *state = group_state(group);
	u64 release = 0;

	/*
	 * An owner with exactly its limit in threads never earns credit. It cannot overdraw either,
	 * so an old burst must not keep it stacked on its own cores for ever.
	 */
	if (spec->limit && !(spec->owned_domains && state->nr_runnable <= spec->limit / 1000))
		release = state->limit_clock;
	for (u32 depth = 0; depth < MAX_LIMIT_DEPTH && spec->parent != SYSTEM_GROUP; depth++) {
		release = max(release, group_state(spec->parent)->limit_clock);
		spec = group_spec(spec->parent);
	}
	return release;
}

/* The group's rank on CPUs of `domain` that it does not own. */
global u32 rank_in(u32 group, u32 domain, u64 now)
{
	const struct group_spec *spec = group_spec(group);
	u32 account = spec->account, tier = min(spec->tier, TIER_BACKGROUND);

	if ((spec->limit || spec->parent) && release_time(group) > now)
		return RANK_NONE;
	if (group_spec(account)->request && group_state(account)->request_clock <= now)
		return RANK_REQUEST + tier;
	if (tier >= TIER_NORMAL && floor_is_open(account, tier, domain, now))
		return is_scavenger(tier) ? RANK_LOW_FLOOR : RANK_NORMAL_FLOOR;
	return RANK_SURPLUS + tier;
}

/*
 * CPUs tick together, so the same one would always be first to see a budget's new credit, and the
 * group's tasks elsewhere would starve. Each looks up to 4 ms ahead, by an amount that keeps
 * changing.
 */
static __always_inline u64 foresight(s32 cpu, u64 now)
{
	u64 mixed = ((now >> 25) * MAX_CPUS + cpu) * 0x9e3779b97f4a7c15ULL;

	return ((mixed ^ (mixed >> 32)) * 0x9e3779b97f4a7c15ULL) >> 42;
}

static __always_inline u32 rank_on(u32 group, s32 cpu, u64 now)
{
	u32 rank;

	if (owns(group, cpu))
		return RANK_SURPLUS + TIER_CRITICAL;
	rank = rank_in(group, cpu_spec(cpu)->domain, now + foresight(cpu, now));
	/* Requests and floors are parts of the shared pool. */
	return rank == RANK_NONE || is_shared(cpu) ? rank : RANK_SURPLUS + group_spec(group)->tier;
}

/* Whether a thread may keep a shared core to itself. Brief helpers do not cost a hot one that. */
static __always_inline bool may_spread(u32 group, u32 rank, bool is_hot)
{
	const struct group_spec *spec = group_spec(group);
	const struct group_state *state = group_state(group);

	return spec->spread && (is_hot ? state->nr_hot : state->nr_runnable) <= spec->spread &&
	       (spec->owned_domains || rank == RANK_REQUEST + TIER_CRITICAL);
}

/* Counts the periods from `first` to `last` that are not counted yet. */
static __always_inline void count_periods(u64 *count, u64 *counted, u64 first, u64 last)
{
	u64 before = READ_ONCE(*counted);

	if (last > before && compare_and_swap(counted, before, last))
		__sync_fetch_and_add(count, last - max(before, first - 1));
}

/* What cpu.stat would show. The group is held back from `from` until `until`, if that is later. */
global int count_throttling(u32 group, u64 now, u64 from, u64 until)
{
	u64 period = max(group_spec(group)->period_us, 1) * US;
	struct group_state *state = group_state(group);
	struct group_stats *stats = stats_of(group);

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

/* Returns the part of `used` that counted. */
global u64 charge_limit(u32 group, u64 used, u64 now, bool on_own_core)
{
	const struct group_spec *spec = group_spec(group);
	u64 *clock = &group_state(group)->limit_clock;
	u64 before = max(*clock, now), spent;

	spent = spend(clock, time_to_earn(used, spec->limit), now - used - spec->period_us * US,
		      now + (on_own_core ? SPENT_MARGIN : MAX_DEBT));
	count_throttling(group, now, before,
			 !on_own_core && release_time(group) > now ? *clock : 0);
	return on_own_core ? spent * spec->limit / 1000 : used;
}

global int charge_limits(u32 group, u64 used, u64 now, bool on_own_core)
{
	const struct group_spec *spec = group_spec(group);

	/* The pod sees own-core time only up to the owner's limit, which leaves sidecars theirs. */
	if (spec->limit)
		used = charge_limit(group, used, now, on_own_core);
	else if (on_own_core)
		return 0;
	for (u32 depth = 0; depth < MAX_LIMIT_DEPTH && spec->parent != SYSTEM_GROUP; depth++) {
		charge_limit(spec->parent, used, now, on_own_core);
		spec = group_spec(spec->parent);
	}
	return 0;
}

/* Only time that was won by a request or a floor can put that budget in debt. */
global int charge_promises(u32 account, u32 domain, u32 rank, u64 used, u64 now)
{
	const struct group_spec *spec = group_spec(account);
	bool by_request = rank < RANK_NORMAL_FLOOR, by_floor = !by_request && rank < RANK_SURPLUS;
	u32 tier = spec->tier;

	if (spec->request)
		spend(&group_state(account)->request_clock, time_to_earn(used, spec->request),
		      now - used - BURST, now + (by_request ? MAX_DEBT : SPENT_MARGIN));
	if (tier >= TIER_NORMAL && !by_request)
		spend(floor_clock(domain, tier), time_to_earn(used, floor_rate(domain, tier)),
		      now - used, now + (by_floor ? MAX_DEBT : 2 * BURST));
	return 0;
}

global int charge_shares(u32 account, u64 used, u64 now)
{
	struct group_state *state = group_state(account);

	group_vtime(account);
	__sync_fetch_and_add(&state->vtime, used * 1024 / max(group_spec(account)->shares, 1));
	state->usage = recent_usage(state, now) + used;
	state->usage_epoch = now >> USAGE_EPOCH_SHIFT;
	return 0;
}

/* Charges what the kernel counts in cpu.stat, so a yield or an interrupt costs nothing extra. */
static __always_inline u64 charge(const struct task_struct *p, struct task_state *task, s32 cpu)
{
	const struct group_spec *spec = group_spec(task->group);
	u64 used = p->se.sum_exec_runtime - task->billed_runtime, now;
	bool on_own_core = owns(task->group, cpu);

	if (used < MIN_BILL && !(p->flags & PF_EXITING))
		return 0;
	now = bpf_ktime_get_ns();
	task->billed_runtime += used;
	task->vtime = task_vtime(p, task) + by_nice(used, p);
	if (spec->limit || spec->parent)
		charge_limits(task->group, used, now, on_own_core);
	if (is_shared(cpu))
		charge_promises(spec->account, cpu_spec(cpu)->domain, task->rank, used, now);
	if (task->home == NO_CPU)
		spend(&cpu_state(cpu)->visitor_clock, time_to_earn(used, VISITOR_RATE), now - used,
		      now + BURST);
	else if (!on_own_core)
		charge_shares(spec->account, used, now);
	return used;
}

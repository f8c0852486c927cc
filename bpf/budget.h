/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The arithmetic of budgets and of virtual time.
 *
 * A budget (a request, a limit or a floor) is one number, its clock: the time until which its rate
 * is already spent. Running moves the clock forward, and the budget has credit while the clock lies
 * in the past. So nothing needs refilling, and nothing needs a lock.
 */
#pragma once

#include "state.h"

/* Time that builds no debt can push a clock this far ahead, which is enough to show it as spent. */
#define SPENT_MARGIN (16 * MS)
#define MAX_DEBT (10 * SECOND)
/* Overruns get this much of a limit or a floor, which leaves some for threads in user mode. */
#define OVERRUN_PERCENT 75
#define LOOK_AHEAD_BITS 22
#define MAX_LOOK_AHEAD (1ULL << LOOK_AHEAD_BITS)

/* Returns how long a budget of that rate takes to earn that much CPU time. */
static __always_inline u64 time_to_earn(u64 cpu_time, u32 millicores)
{
	return cpu_time * 1000 / max(millicores, 1);
}

/* Returns how long a limit or a floor takes to earn that much time for overruns. */
static __always_inline u64 time_to_overrun(u64 cpu_time, u32 millicores)
{
	return time_to_earn(cpu_time, millicores) * 100 / OVERRUN_PERCENT;
}

/*
 * Adds `cost` to a clock, and returns what it added. Credit from before `earliest` is lost, and
 * debt beyond `latest` is forgiven.
 */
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

/* Charges a budget for overruns, which saves up no credit and is forgiven no debt. */
static __always_inline void spend_overrun(u64 *clock, u64 used, u32 millicores, u64 now)
{
	u64 cost = time_to_overrun(used, millicores);

	spend(clock, cost, now - used, READ_ONCE(*clock) + now + cost);
}

/* Moves a clock of virtual time forward, never back. */
static __always_inline void advance(u64 *clock, u64 to)
{
	if ((s64)(to - READ_ONCE(*clock)) > 0)
		*clock = to;
}

/*
 * Keeps a virtual time near its clock, so that neither sleeping nor running alone counts for long.
 */
static __always_inline u64 clamp_vtime(u64 vtime, u64 clock, u64 behind, u64 ahead)
{
	s64 lead = (s64)(vtime - clock);

	if (lead < -(s64)behind)
		return clock - behind;
	return lead > (s64)ahead ? clock + ahead : vtime;
}

/*
 * Returns how far ahead of the present this CPU judges budgets. CPUs tick together, so the same one
 * would always be first to see new credit, and the entity's tasks on the others would starve. The
 * amount is up to 4 ms, and changes about 30 times a second.
 */
static __always_inline u64 look_ahead(s32 cpu, u64 now)
{
	u64 mixed = ((now >> 25) * MAX_CPUS + cpu) * 0x9e3779b97f4a7c15ULL;

	return ((mixed ^ (mixed >> 32)) * 0x9e3779b97f4a7c15ULL) >> (64 - LOOK_AHEAD_BITS);
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* When a queue that a limit holds back returns to its tier's list. timers.h brings it back. */
#pragma once

#include "limit.h"
#include "list.h"

/* Throttled queues are looked at this often at least, in case user space has raised a limit. */
#define THROTTLED_RECHECK (100 * MS)
/* They return at multiples of this, so that one firing of the timer serves many. */
#define RELISTING_STEP (MAX_LOOK_AHEAD / 2)

/*
 * Returns when a throttled group's queue should be back in its tier's list, or 0 if it need not
 * leave.
 *
 * A group with a CPU or more keeps running some thread, which would take all new credit if the
 * waiting ones were out of sight, so its queue returns early. A smaller group's returns a little
 * late, by an amount that varies so that no domain is always first. An owner's stays, as its
 * release depends on its runnable threads.
 */
global u64 relisting_time(u32 group, u32 domain, u64 now)
{
	u64 release = release_time(group, false);

	if (group_spec(group)->owned_domains)
		return 0;
	if (group_spec(tightest_limit(group))->limit >= 1000)
		return max(release, MAX_LOOK_AHEAD) - MAX_LOOK_AHEAD;
	/* Nobody knows when a running slice will end and give back what it has reserved. */
	if (release <= now && release_time(group, true) > now)
		return now + 1;
	return release + (nr_domains > 1 ? look_ahead((s32)domain, now) : 0);
}

/*
 * Puts off a queue's return until the group has earned a slice for the queue before it. Otherwise
 * each release would bring back its queues in every domain, though only one can use the credit. A
 * limit saves up a whole period's credit, so a delay of a quarter of one costs it no CPU time. A
 * queue that has waited a whole period is not put off, and so gets ahead of the others.
 */
static __always_inline u64 after_other_domains(u32 group, u32 domain, u64 until, u64 waiting_since)
{
	const struct group_spec *limit = group_spec(tightest_limit(group));
	struct group_state *state = group_state(group);
	u64 period = limit->period_us * US;

	if (limit->limit >= 1000)
		return until;
	if (state->last_throttled_domain != domain && until < waiting_since + period)
		until = min(max(until, state->last_relisting + time_to_earn(SLICE, limit->limit)),
			    until + period / 4);
	state->last_throttled_domain = domain;
	state->last_relisting = until;
	return until;
}

/* Lists the queue where no dispatch looks, and sets the domain's timer to bring it back then. */
global int list_as_throttled(u32 group, u32 domain, u64 until, u64 now)
{
	struct queue *queue = queue_at(queue_number(group, domain));
	u64 time;

	if (!queue)
		return 0;
	if (nr_domains > 1)
		until = after_other_domains(group, domain, until, queue->served_at);
	time = (min(until, now + THROTTLED_RECHECK) | (RELISTING_STEP - 1)) + 1;
	/* If the domains' timers fired together, the same one would always get the credit. */
	if (nr_domains > 1)
		time += look_ahead((s32)domain, time) / 16;
	/* Tasks that keep joining must not put off the ones that are already waiting. */
	if (queue->review_at <= now || time < queue->review_at)
		queue->review_at = time;
	list_queue(group, domain, THROTTLED_LIST);
	return wake_domain_by(domain, time, now);
}

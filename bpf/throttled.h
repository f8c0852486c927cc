/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* When a queue that a limit holds back returns to its tier's list. timers.h brings it back. */
#pragma once

#include "limit.h"
#include "list.h"

/* Throttled queues are looked at this often at least, in case user space has raised a limit. */
#define THROTTLED_RECHECK (100 * MS)
/* They return at multiples of this, so that one firing of the timer serves many. */
#define RELISTING_STEP (MAX_LOOK_AHEAD / 2)

/* Returns how long the queue's tasks have gone unserved, all together. */
static __always_inline u64 total_wait(const struct queue *queue, u64 now)
{
	return (max(now, queue->served_at) - queue->served_at) * queue_length(queue);
}

/* Returns in how many other domains the entity's tasks have waited for longer. */
global u32 queues_ahead(u32 entity, u32 domain, u64 now)
{
	const struct queue *queue = queue_at(queue_number(entity, domain));
	u64 own = queue ? total_wait(queue, now) : 0;
	u32 count = unknown_zero;

	for_each_bit(other, READ_ONCE(entity_state(entity)->queued_domains) & ~BIT(domain)) {
		queue = queue_at(queue_number(entity, other));
		if (queue && still_queued_in(entity, other, queue) && total_wait(queue, now) > own)
			count = successor(count);
	}
	return count;
}

/*
 * Returns when a throttled entity's queue should be back in its tier's list, or 0 if it need not
 * leave. An owner's stays, as its release depends on its runnable threads.
 *
 * An entity with a CPU or more keeps running some thread, which would take all new credit if the
 * waiting ones were out of sight, so its queue returns early. A smaller entity's queues return in
 * the order in which they have waited, each when there is credit for the ones ahead of it too. A
 * limit saves up a whole period's credit, so a delay of half of one costs it no CPU time.
 */
global u64 relisting_time(u32 entity, u32 domain, u64 now)
{
	const struct entity_spec *limit = entity_spec(tightest_limit(entity));
	u64 release = release_time(entity, false);

	if (entity_spec(entity)->owned_domains)
		return 0;
	if (limit->limit >= 1000)
		return max(release, MAX_LOOK_AHEAD) - MAX_LOOK_AHEAD;
	if (nr_domains > 1)
		release +=
			min(queues_ahead(entity, domain, now) * time_to_earn(SLICE, limit->limit),
			    limit->period_us * US / 2);
	/* Nobody knows when a running slice will end and give back what it has reserved. */
	return release <= now && release_time(entity, true) > now ? now + 1 : release;
}

/* Lists the queue where no dispatch looks, and sets the domain's timer to bring it back then. */
global int list_as_throttled(u32 entity, u32 domain, u64 until, u64 now)
{
	struct queue *queue = queue_at(queue_number(entity, domain));
	u64 time;

	if (!queue)
		return 0;
	time = (min(until, now + THROTTLED_RECHECK) | (RELISTING_STEP - 1)) + 1;
	/* Tasks that keep joining must not put off the ones that are already waiting. */
	if (queue->review_at <= now || time < queue->review_at)
		queue->review_at = time;
	list_queue(entity, domain, THROTTLED_LIST);
	return wake_domain_by(domain, time, now);
}

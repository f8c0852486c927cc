/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Finding the queues that hold tasks. Each domain lists those that may, in one bitmap for each tier
 * and one for throttled entities.
 */
#pragma once

#include "domain.h"

/* A CPU that already has something to run looks at this many queues of a list. */
#define MAX_QUEUES_PER_TIER 4

static __always_inline u32 queue_number(u32 entity, u32 domain)
{
	return domain * MAX_ENTITIES + entity;
}

static __always_inline struct queue *queue_at(u32 number)
{
	return bpf_map_lookup_elem(&queues, &number);
}

/* Returns the number of tasks, with those that are just joining and those that are about to run. */
static __always_inline u32 queue_length(const struct queue *queue)
{
	return (u32)READ_ONCE(queue->cpus);
}

/* Returns whether one of the entity's `queued_domains` has tasks, and otherwise takes it out. */
static __always_inline bool still_queued_in(u32 entity, u32 domain, const struct queue *queue)
{
	u64 *queued = &entity_state(entity)->queued_domains;

	if (queue_length(queue))
		return true;
	/* A task may join meanwhile, so this looks twice. */
	if (!clear_bits(queued, BIT(domain)) || !queue_length(queue))
		return false;
	set_bits(queued, BIT(domain));
	return true;
}

static __always_inline u64 *list_word(u32 domain, u32 list, u32 word)
{
	return &domain_state(domain)->lists[within(list * ENTITY_WORDS + word, 8 * ENTITY_WORDS)];
}

static __always_inline u64 *list_summary(u32 domain, u32 list)
{
	return &domain_state(domain)->list_summary[within(list, 8)];
}

/* Returns the place where the next scan of the list starts. */
static __always_inline u32 *list_cursor(u32 domain, u32 list)
{
	return &domain_state(domain)->cursors[within(list, 8)];
}

/* Returns the first entity of the list from `from` on, or NO_ENTITY. */
global u32 next_listed(u32 domain, u32 list, u32 from)
{
	while (from < nr_entities && may_loop()) {
		u32 word = from / 64;
		u64 bits = READ_ONCE(*list_word(domain, list, word)) & BITS_FROM(from);

		if (bits)
			return word * 64 + lowest_bit(bits);
		from = (word + 1) * 64;
		if (from % 128 || from >= nr_entities)
			continue;
		bits = READ_ONCE(*list_summary(domain, list)) & BITS_FROM(from / 128);
		if (!bits)
			break;
		from = lowest_bit(bits) * 128;
	}
	return NO_ENTITY;
}

/* Visits the entities of a list. `break` would leave only the innermost of these loops. */
#define for_each_listed(entity, domain, list)                                                      \
	for_range(word, (nr_entities + 63) / 64)                                                   \
		for (u64 left = READ_ONCE(*list_word(domain, list, word)), entity;                 \
		     left && may_loop() && (entity = word * 64 + lowest_bit(left), true);          \
		     left &= left - 1)

/* Marks the entity's part of the list as not empty, in the summary and in the hints. */
static __always_inline void summarise(u32 entity, u32 domain, u32 list)
{
	set_bits(list_summary(domain, list), BIT(entity / 128));
	if (list < TIER_LOW)
		set_hint(HAS_UPPER_TIERS_WAITING, domain);
	else if (list < NR_TIERS)
		set_hint(HAS_LOW_TIERS_WAITING, domain);
}

/* Adds the entity's queue to a list of its domain. */
static __always_inline void list_queue(u32 entity, u32 domain, u32 list)
{
	set_bits(list_word(domain, list, entity / 64), BIT(entity));
	summarise(entity, domain, list);
}

/*
 * Takes the queue off a list. The caller then lists it elsewhere, unless it sees it empty. Returns
 * true if that hid another queue for a moment.
 */
global bool unlist_queue(u32 entity, u32 domain, u32 list)
{
	u64 *word = list_word(domain, list, entity / 64);
	u64 *pair = list_word(domain, list, (entity / 64) ^ 1);

	clear_bits(word, BIT(entity));
	if ((READ_ONCE(*word) | READ_ONCE(*pair)) ||
	    !clear_bits(list_summary(domain, list), BIT(entity / 128)) ||
	    !(READ_ONCE(*word) | READ_ONCE(*pair)))
		return false;
	summarise(entity, domain, list);
	return true;
}

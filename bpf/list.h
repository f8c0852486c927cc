/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Finding the queues that hold tasks. Each domain lists those that may, in one bitmap for each tier
 * and one for throttled groups.
 */
#pragma once

#include "domain.h"

static __always_inline u32 queue_number(u32 group, u32 domain)
{
	return domain * MAX_GROUPS + group;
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

static __always_inline u64 *list_word(u32 domain, u32 list, u32 word)
{
	return &domain_state(domain)->lists[within(list * GROUP_WORDS + word, 8 * GROUP_WORDS)];
}

static __always_inline u64 *list_summary(u32 domain, u32 list)
{
	return &domain_state(domain)->list_summary[within(list, 8)];
}

/* Returns the first group of the list from `from` on, or NO_GROUP. */
global u32 next_listed(u32 domain, u32 list, u32 from)
{
	while (from < nr_groups && may_loop()) {
		u32 word = from / 64;
		u64 bits = READ_ONCE(*list_word(domain, list, word)) & BITS_FROM(from);

		if (bits)
			return word * 64 + lowest_bit(bits);
		from = (word + 1) * 64;
		if (from % 128 || from >= nr_groups)
			continue;
		bits = READ_ONCE(*list_summary(domain, list)) & BITS_FROM(from / 128);
		if (!bits)
			break;
		from = lowest_bit(bits) * 128;
	}
	return NO_GROUP;
}

/* Visits the groups of a list. `break` would leave only the innermost of these loops. */
#define for_each_listed(group, domain, list)                                                       \
	for_range(word, (nr_groups + 63) / 64)                                                     \
		for (u64 left = READ_ONCE(*list_word(domain, list, word)), group;                  \
		     left && may_loop() && (group = word * 64 + lowest_bit(left), true);           \
		     left &= left - 1)

/* Marks the group's part of the list as not empty, in the summary and in the hints. */
static __always_inline void summarise(u32 group, u32 domain, u32 list)
{
	set_bits(list_summary(domain, list), BIT(group / 128));
	if (list < TIER_LOW)
		set_hint(HAS_UPPER_TIERS_WAITING, domain);
	else if (list < NR_TIERS)
		set_hint(HAS_LOW_TIERS_WAITING, domain);
}

/* Adds the group's queue to a list of its domain. */
static __always_inline void list_queue(u32 group, u32 domain, u32 list)
{
	set_bits(list_word(domain, list, group / 64), BIT(group));
	summarise(group, domain, list);
}

/*
 * Takes the queue off a list. The caller then lists it elsewhere, unless it sees it empty. Returns
 * true if that hid another queue for a moment.
 */
global bool unlist_queue(u32 group, u32 domain, u32 list)
{
	u64 *word = list_word(domain, list, group / 64);
	u64 *pair = list_word(domain, list, (group / 64) ^ 1);

	clear_bits(word, BIT(group));
	if ((READ_ONCE(*word) | READ_ONCE(*pair)) ||
	    !clear_bits(list_summary(domain, list), BIT(group / 128)) ||
	    !(READ_ONCE(*word) | READ_ONCE(*pair)))
		return false;
	summarise(group, domain, list);
	return true;
}

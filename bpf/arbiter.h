/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Choosing which group a CPU serves next. Ranks are worked out here, so they are never stale. */
#pragma once

#include "cpu.h"
#include "lane.h"

/* With a candidate in hand, a dispatch looks at no more of a tier's lanes than this. */
#define MAX_LANES_PER_TIER 32
/* How far behind a group in another domain must be for its tasks to lose their caches. */
#define STEAL_MARGIN (GROUP_LAG / 2)
/* How long one request may be kept waiting by those of higher tiers. */
#define REQUEST_PATIENCE (5 * SLICE)

static __always_inline u64 dispatch_id(s32 cpu)
{
	return cpu_state(cpu)->dispatches * MAX_CPUS + cpu;
}

static __always_inline void note_release(struct cpu_state *state, u32 group)
{
	state->next_release = min(state->next_release, release_time(group));
}

/* Whether the CPUs that the group has now already give it more than it requests. */
global bool has_enough_cpus(u32 group, u32 domain)
{
	const struct group_spec *spec = group_spec(group);
	u32 millicores = unknown_zero;

	for_each_bit(index, running_from_tier(domain, spec->tier)) {
		if (cpu_state(cpu_at(domain, index))->group == group)
			millicores += 1000;
		if (millicores > group_spec(spec->account)->request)
			return true;
	}
	return false;
}

/* Fills in the candidate's rank and key, and keeps it if it is the best so far. */
global int weigh(s32 cpu, struct candidate *candidate __arg_nonnull)
{
	struct cpu_state *state = cpu_state(cpu);
	struct candidate *best = &state->best;
	const struct group_spec *spec = group_spec(candidate->group);
	u32 rank = rank_on(candidate->group, cpu, state->now), tier = within(spec->tier, 8);

	if (rank == RANK_NONE) {
		note_release(state, candidate->group);
		return 0;
	}
	if (is_scavenger(tier) && rank != RANK_LOW_FLOOR && sibling_guards(cpu))
		return 0;
	/* One account in several lanes is no contest. */
	if (!state->rivals[tier])
		state->rivals[tier] = spec->account + 1;
	else if (state->rivals[tier] != spec->account + 1)
		state->rivals[tier] = -1;
	/* Requests fit the pool, but not what is left when rescues or real-time work have had
	 * theirs. */
	if (rank < RANK_NORMAL_FLOOR && candidate->is_passed_over)
		rank = RANK_REQUEST;
	if (rank > best->rank)
		return 0;
	/* Saved-up credit lets a burst of threads claim every CPU, but a guarded one is spared. */
	if (state->keeps_core && tier != TIER_CRITICAL &&
	    has_enough_cpus(candidate->group, candidate->domain))
		return 0;

	candidate->rank = rank;
	if (rank == RANK_NORMAL_FLOOR || rank == RANK_LOW_FLOOR)
		candidate->key += recent_usage(group_state(spec->account), state->now);
	else
		candidate->key += group_vtime(spec->account);
	if (rank < best->rank || (s64)(candidate->key - best->key) < 0 ||
	    (candidate->key == best->key && candidate->served_at < best->served_at))
		*best = *candidate;
	return 0;
}

/* `listed_tier` is the backlog that named the lane, or NR_TIERS. */
global int weigh_lane(s32 cpu, u32 group, u32 domain, u32 listed_tier)
{
	const struct cpu_state *state = cpu_state(cpu);
	const struct lane *lane = lane_at(lane_number(group, domain)), *local;
	struct candidate candidate = { .group = group, .domain = domain };
	u32 here = cpu_spec(cpu)->domain, tier = group_spec(group)->tier;

	if (!lane)
		return 0;
	if (listed_tier != NR_TIERS && (!lane_length(lane) || listed_tier != tier))
		unlist_lane(lane, group, domain, listed_tier);
	if (!lane_reaches(lane, cpu) || lane->refused_by == dispatch_id(cpu) ||
	    !fence_admits(group, cpu))
		return 0;
	/* Its count includes tasks that are on their way out. */
	if (lane->refused_by && scx_bpf_dsq_nr_queued(lane_number(group, domain)) <= 0)
		return 0;
	/* A task that has only just arrived has another CPU on its way, and this one is precious.
	 */
	if (state->keeps_core && state->summoned != group + 1 && tier != TIER_CRITICAL &&
	    state->now < lane->filled_at + 3 * SLICE)
		return 0;
	candidate.served_at = lane->served_at;
	candidate.is_passed_over = state->now > lane->served_at + REQUEST_PATIENCE;

	if (domain != here && !owns(group, cpu) && state->best.rank != RANK_NONE &&
	    tier >= group_spec(state->best.group)->tier) {
		local = lane_at(lane_number(group, here));
		if (local && lane_length(lane) > lane_length(local) + 1)
			candidate.served_at = 0;
		else if (state->now > lane->served_at + SLICE)
			candidate.key = STEAL_MARGIN;
		else
			return 0;
	}
	return weigh(cpu, &candidate);
}

/* Starts where the last cut-short scan ended, so that every lane is seen in turn. */
global int weigh_tier(s32 cpu, u32 domain, u32 tier)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 *cursor = &state->cursors[within(tier, 8)];
	u32 words = nr_backlog_words(), start = *cursor, seen = unknown_zero;
	u64 before_start = BIT(start) - 1;

	for_range(i, words + 1) {
		u32 word = (start / 64 + i) % words;
		u64 part = i == 0 ? ~before_start : i == words ? before_start : ~0ULL;

		for_each_bit(bit, *backlog_word(domain, tier, word) & part) {
			if (++seen > MAX_LANES_PER_TIER && state->best.rank != RANK_NONE) {
				*cursor = word * 64 + bit;
				return 0;
			}
			weigh_lane(cpu, word * 64 + bit, domain, tier);
		}
	}
	return 0;
}

global int weigh_domain(s32 cpu, u32 domain, u32 top_tier)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 here = cpu_spec(cpu)->domain;

	for_range(tier, NR_TIERS) {
		if (tier < top_tier || (nr_groups <= 64 && !*backlog_word(domain, tier, 0)))
			continue;
		/* Scavengers can beat a higher tier only by their floor. */
		if (is_scavenger(tier) && state->best.rank < RANK_SURPLUS + tier &&
		    *floor_clock(here, tier) > state->now + BURST)
			break;
		weigh_tier(cpu, domain, tier);
	}
	return 0;
}

/* A CPU with work glances at one other domain: three times in four, one on its own node. */
static __always_inline u32 domain_to_glance_at(u32 here, u64 turn)
{
	u32 nr_near = domain_spec(here)->nr_near;

	if (turn % 4 == 0)
		return nth_nearest(here, 1 + (turn / 4) % (nr_domains - 1));
	return nth_nearest(here, nr_near > 1 ? 1 + (turn - turn / 4) % (nr_near - 1) : 0);
}

/* Leaves the winner in the CPU's `best`. `current` is its running task's group, plus one. */
static __always_inline int arbitrate(s32 cpu, u32 current)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 here = cpu_spec(cpu)->domain, owner = cpu_spec(cpu)->owner;
	u32 top_tier = owner == SYSTEM_GROUP ? TIER_CRITICAL : TIER_LOW;

	state->best.rank = RANK_NONE;
	state->keeps_core = false;
	__builtin_memset(state->rivals, 0, sizeof(state->rivals));
	if (current && fence_admits(current - 1, cpu)) {
		struct candidate candidate = { .group = current - 1,
					       .served_at = -1,
					       .is_current = true };

		weigh(cpu, &candidate);
	}
	state->keeps_core = state->best.rank != RANK_NONE && is_guarded(cpu);
	if (owner != SYSTEM_GROUP) {
		for_range(n, nr_domains)
			weigh_lane(cpu, owner, nth_nearest(here, n), NR_TIERS);
		if (!is_lent(cpu) || (state->best.rank != RANK_NONE && state->best.group == owner))
			return 0;
	} else if (state->summoned) {
		weigh_lane(cpu, state->summoned - 1, here, NR_TIERS);
	}

	weigh_domain(cpu, here, top_tier);
	if (nr_domains > 1 && state->best.rank != RANK_NONE) {
		u32 other = domain_to_glance_at(here, state->dispatches + cpu);

		return other == here ? 0 : weigh_domain(cpu, other, top_tier);
	}
	for_range(n, nr_domains - 1) {
		if (state->best.rank != RANK_NONE)
			break;
		weigh_domain(cpu, nth_nearest(here, n + 1), top_tier);
	}
	return 0;
}

/* A tier's clock follows the winners of its contests, so a group running alone cannot drag it. */
static __always_inline void record_win(const struct cpu_state *state)
{
	const struct group_spec *spec = group_spec(state->best.group);
	u32 tier = within(spec->tier, 8);
	bool by_surplus = state->best.rank >= RANK_SURPLUS;

	if (state->rivals[tier] == (u32)-1 && by_surplus)
		advance(&tier_clocks[tier], group_state(spec->account)->vtime);
}

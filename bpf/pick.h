/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Choosing which group a CPU serves next. Ranks are worked out here, so they are never stale. */
#pragma once

#include "queue.h"

/* Once it has a candidate, a dispatch compares no more of a tier's queues than this. */
#define MAX_QUEUES_PER_TIER 4
/* An idle CPU looks for work in this many of the domains that have idle CPUs of their own. */
#define MAX_IDLE_DOMAINS 3
/*
 * A group in another domain must be this far behind, in virtual time, to be worth its cold caches.
 */
#define STEAL_MARGIN (GROUP_LAG / 2)
/* A domain takes a task from another NUMA node this seldom, if only shares are at stake. */
#define NODE_CHANGE_INTERVAL (2 * SECOND)
/* The domain that lost the task waits longer, or an odd thread would go back and forth. */
#define NODE_RETURN_INTERVAL (10 * SECOND)
/* A group within its request waits this long at most for the requests of higher tiers. */
#define MAX_REQUEST_WAIT (5 * SLICE)
/* This marks a queue that a dispatch looks at without having found it in a list. */
#define NO_LIST NR_LISTS

/* Returns a number that names the CPU's current dispatch. */
static __always_inline u64 dispatch_id(s32 cpu)
{
	return cpu_state(cpu)->dispatches * MAX_CPUS + cpu;
}

/* Notes when the CPU should dispatch again for a throttled group, in case it goes idle. */
global int retry_at_release(s32 cpu, u32 group)
{
	struct cpu_state *state = cpu_state(cpu);

	state->retry_at =
		min(state->retry_at, release_time(group, true) - look_ahead(cpu, state->now));
	return 0;
}

/* Returns whether the CPUs that the group has now already give it more than it requests. */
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

/* Ranks a candidate, and keeps it if it is the best so far. Returns false if it is throttled. */
global bool consider(s32 cpu, struct candidate *candidate __arg_nonnull)
{
	struct cpu_state *state = cpu_state(cpu);
	struct candidate *best = &state->best;
	const struct group_spec *spec = group_spec(candidate->group);
	u32 rank = rank_on(candidate->group, cpu, state->now), tier = within(spec->tier, 8);

	if (rank == RANK_NONE)
		return false;
	if (is_low_tier(tier) && rank != RANK_LOW_FLOOR && is_kept_clear(cpu, state->now))
		return true;
	if (!state->accounts_seen[tier])
		state->accounts_seen[tier] = spec->account + 1;
	else if (state->accounts_seen[tier] != spec->account + 1)
		state->accounts_seen[tier] = -1;
	/*
	 * Requests fit the pool, but not always what rescues and real-time work leave of it. A
	 * request that has waited long gets the top rank, so that higher tiers cannot starve it.
	 */
	if (rank < RANK_NORMAL_FLOOR && candidate->has_waited_long)
		rank = RANK_REQUEST;
	if (rank > best->rank)
		return true;
	/* Saved-up credit lets a burst of threads take every CPU, but a claimed one is spared. */
	if (state->defends_claim && tier != TIER_CRITICAL &&
	    has_enough_cpus(candidate->group, candidate->domain))
		return true;
	if (rank < best->rank)
		candidate->changes_node = false;
	else if (candidate->changes_node &&
		 state->now < domain_state(cpu_spec(cpu)->domain)->next_node_change)
		return true;

	candidate->rank = rank;
	if (rank == RANK_NORMAL_FLOOR || rank == RANK_LOW_FLOOR)
		candidate->key += recent_usage(group_state(spec->account), state->now);
	else
		candidate->key += group_vtime(spec->account);
	if (rank < best->rank || (s64)(candidate->key - best->key) < 0 ||
	    (candidate->key == best->key && candidate->served_at < best->served_at))
		*best = *candidate;
	return true;
}

/*
 * Returns whether a CPU that has other work should compare a queue of another domain with it, and
 * sets the terms. A higher tier always competes. The same tier does if it has clearly more threads
 * waiting there than here, or if it is not being served and is well behind.
 */
global bool is_worth_stealing(s32 cpu, const struct queue *queue __arg_nonnull,
			      struct candidate *candidate __arg_nonnull)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 here = cpu_spec(cpu)->domain;
	const struct queue *local;

	if (group_spec(candidate->group)->tier < group_spec(state->best.group)->tier)
		return true;
	candidate->changes_node = !in_same_node(here, candidate->domain);
	local = queue_at(queue_number(candidate->group, here));
	if (local && queue_length(queue) > queue_length(local) + 1) {
		candidate->served_at = 0;
		candidate->changes_node &= queue_length(local) > 0;
		return true;
	}
	candidate->key = STEAL_MARGIN;
	return state->now > queue->served_at + SLICE;
}

/*
 * Leaves a queue to its own NUMA node until that time. If the CPU has nothing else to run, the
 * timer of the queue's domain then wakes an idle CPU for whatever still waits there.
 */
global int leave_to_its_node(s32 cpu, u32 domain, u64 until)
{
	const struct cpu_state *state = cpu_state(cpu);

	if (state->best.rank != RANK_NONE)
		return 0;
	domain_state(domain)->has_kept_work = true;
	return wake_domain_by(domain, until, state->now);
}

/* Takes an empty queue off its list, or moves it if its group has changed tier. */
global int correct_list(s32 cpu, u32 group, u32 domain, u32 list)
{
	const struct queue *queue = queue_at(queue_number(group, domain));
	bool has_hidden_work = unlist_queue(group, domain, list);

	/* A task that joined meanwhile may have found the queue still listed. */
	if (queue && queue_length(queue)) {
		list_queue(group, domain, group_spec(group)->tier);
		has_hidden_work = true;
	}
	cpu_state(cpu)->has_hidden_work |= has_hidden_work;
	return 0;
}

/* Moves a throttled queue out of its tier's list, or else has the CPU look at it again in time. */
global int set_aside(s32 cpu, u32 group, u32 domain, u32 list)
{
	struct cpu_state *state = cpu_state(cpu);
	u64 until = list == group_spec(group)->tier ? relisting_time(group, domain, state->now) : 0;

	if (until <= state->now)
		return retry_at_release(cpu, group);
	state->has_hidden_work |= unlist_queue(group, domain, list);
	return list_as_throttled(group, domain, until, state->now);
}

/* Considers one queue, and corrects the list that named it. Returns whether it holds any task. */
global bool consider_queue(s32 cpu, u32 group, u32 domain, u32 list)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 number = queue_number(group, domain), tier = group_spec(group)->tier;
	const struct queue *queue = queue_at(number);
	struct candidate candidate = { .group = group, .domain = domain };
	bool was_kicked_for_it = state->kicked_for == number + 1;

	if (!queue)
		return false;
	if (list != NO_LIST && (!queue_length(queue) || list != tier))
		correct_list(cpu, group, domain, list);
	if (!queue_length(queue))
		return false;
	if (!queue_reaches(queue, domain, cpu) || !fence_admits(group, cpu))
		return true;
	/* The count includes tasks that the sweep has moved out, and that have not run yet. */
	if (queue->missed_by &&
	    (queue->missed_by == dispatch_id(cpu) ||
	     (state->now > queue->joined_at + SLICE && scx_bpf_dsq_nr_queued(number) <= 0)))
		return true;
	/*
	 * A task that has only just arrived has another CPU on its way, so a claimed one leaves it.
	 */
	if (state->defends_claim && !was_kicked_for_it && tier != TIER_CRITICAL &&
	    state->now < queue->filled_at + 3 * SLICE)
		return true;
	if (!in_same_node(domain, cpu_spec(cpu)->domain) && state->now < queue->keeps_node_until) {
		leave_to_its_node(cpu, domain, queue->keeps_node_until);
		return true;
	}
	candidate.served_at = queue->served_at;
	if (nr_domains > 1 && domain != cpu_spec(cpu)->domain && !owns(group, cpu) &&
	    state->best.rank != RANK_NONE && !was_kicked_for_it &&
	    !is_worth_stealing(cpu, queue, &candidate))
		return true;

	candidate.has_waited_long = state->now > queue->served_at + MAX_REQUEST_WAIT;
	if (!consider(cpu, &candidate))
		set_aside(cpu, group, domain, list);
	return true;
}

/*
 * Considers the queues of one tier in a domain. Once it has a candidate it stops after `most` of
 * them, and the domain's next scan goes on from there, so every queue is seen in turn.
 */
global int consider_tier(s32 cpu, u32 domain, u32 tier, u32 most)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 *cursor = &domain_state(domain)->cursors[within(tier, 8)];
	u32 start = READ_ONCE(*cursor), from = start, end = NO_GROUP, seen = unknown_zero;

	while (may_loop()) {
		u32 group = next_listed(domain, tier, from);

		if (group >= end) {
			if (end == start || !start)
				break;
			from = unknown_zero;
			end = start;
			continue;
		}
		from = group + 1;
		if (consider_queue(cpu, group, domain, tier))
			seen = successor(seen);
		if (seen >= most && state->best.rank != RANK_NONE) {
			*cursor = from;
			break;
		}
	}
	return 0;
}

/* Returns whether anything of `low` or `background` could win the CPU now. */
static __always_inline bool low_tiers_can_win(s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);

	if (!is_shared(cpu) && !is_lent(cpu))
		return false;
	if (is_shared(cpu) && state->best.rank >= RANK_LOW_FLOOR &&
	    !floor_is_spent(cpu_spec(cpu)->domain, TIER_LOW, state->now))
		return true;
	return state->best.rank >= RANK_SURPLUS + TIER_LOW && !is_kept_clear(cpu, state->now);
}

/* Returns how many of a tier's queues are worth comparing with the best candidate so far. */
static __always_inline u32 queues_to_compare(s32 cpu, u32 domain, u32 tier)
{
	const struct candidate *best = &cpu_state(cpu)->best;
	u32 rank = best->rank;

	/* Such a queue seldom wins: only by its floor, by a long wait, or from another domain. */
	if (rank != RANK_NONE && (domain != cpu_spec(cpu)->domain ||
				  rank < (is_low_tier(tier) ? RANK_SURPLUS : RANK_REQUEST) + tier))
		return 1;
	/*
	 * A request ranks above a higher tier's surplus, and has its saved credit while it goes
	 * unseen.
	 */
	return rank != RANK_NONE && group_spec(best->group)->tier < tier ? 2 : MAX_QUEUES_PER_TIER;
}

/* Considers the queues of a domain, tier by tier. */
global int consider_domain(s32 cpu, u32 domain)
{
	const u64 *summary = domain_state(domain)->list_summary;
	struct cpu_state *state = cpu_state(cpu);

#pragma unroll
	for (u32 tier = TIER_CRITICAL; tier < NR_TIERS; tier++) {
		if (READ_ONCE(summary[tier]) &&
		    (is_low_tier(tier) ? low_tiers_can_win(cpu) : is_shared(cpu)))
			consider_tier(cpu, domain, tier, queues_to_compare(cpu, domain, tier));
	}
	state->has_hidden_work |= drop_stale_hint(HAS_UPPER_TIERS_WAITING, domain);
	state->has_hidden_work |= drop_stale_hint(HAS_LOW_TIERS_WAITING, domain);
	if (state->has_hidden_work) {
		state->has_hidden_work = false;
		wake_cpus_for_domain(domain);
	}
	return 0;
}

/*
 * Considers other domains. A CPU with nothing to run tries them all, nearest first. A CPU with work
 * looks at one of them on every fourth dispatch, or on each if it could be serving a higher tier.
 */
static __always_inline int consider_other_domains(s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 here = cpu_spec(cpu)->domain, turn = state->dispatches + cpu;
	u64 upper = is_shared(cpu) ? hinted(HAS_UPPER_TIERS_WAITING) & ~BIT(here) : 0;
	u64 all = upper | (low_tiers_can_win(cpu) ? hinted(HAS_LOW_TIERS_WAITING) & ~BIT(here) : 0);

	if (state->best.rank == RANK_NONE) {
		u32 visits = unknown_zero;

		for_each_domain(domain, all, here) {
			/* What a domain's own idle CPUs leave is nearly always throttled. */
			if ((hinted(HAS_IDLE_CPU) & BIT(domain)) && ++visits > MAX_IDLE_DOMAINS)
				continue;
			consider_domain(cpu, domain);
			if (state->best.rank != RANK_NONE)
				break;
		}
	} else if (upper && is_low_tier(group_spec(state->best.group)->tier)) {
		consider_domain(cpu, next_bit(upper, turn % nr_domains));
	} else if (all && turn % 4 == 0) {
		consider_domain(cpu, next_bit(all, turn / 4 % nr_domains));
	}
	return 0;
}

/* Considers the queues of the CPU's owner, in whichever domains its threads wait. */
global int consider_owner(s32 cpu, u32 owner)
{
	u64 *queued = &group_state(owner)->queued_domains;

	for_each_domain(domain, READ_ONCE(*queued), cpu_spec(cpu)->domain) {
		const struct queue *queue = queue_at(queue_number(owner, domain));

		/* A task may join meanwhile, so this looks twice. */
		if (!consider_queue(cpu, owner, domain, NO_LIST) && queue &&
		    clear_bits(queued, BIT(domain)) && queue_length(queue)) {
			set_bits(queued, BIT(domain));
			consider_queue(cpu, owner, domain, NO_LIST);
		}
	}
	return 0;
}

/* Leaves the winner in the CPU's `best`. `current` is its running task's group, or NO_GROUP. */
static __always_inline int pick_group(s32 cpu, u32 current)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 owner = cpu_spec(cpu)->owner, kicked_for = state->kicked_for;

	state->best.rank = RANK_NONE;
	state->defends_claim = false;
	__builtin_memset(state->accounts_seen, 0, sizeof(state->accounts_seen));
	if (current != NO_GROUP && fence_admits(current, cpu)) {
		struct candidate candidate = { .group = current,
					       .served_at = -1,
					       .is_current = true };

		if (!consider(cpu, &candidate))
			retry_at_release(cpu, current);
		state->defends_claim =
			state->best.rank != RANK_NONE && has_firm_claim(current, cpu);
	}
	if (owner != SYSTEM_GROUP) {
		consider_owner(cpu, owner);
		if (!is_lent(cpu) || (state->best.rank != RANK_NONE && state->best.group == owner))
			return 0;
	}
	if (kicked_for)
		consider_queue(cpu, (kicked_for - 1) % MAX_GROUPS, (kicked_for - 1) / MAX_GROUPS,
			       NO_LIST);
	consider_domain(cpu, cpu_spec(cpu)->domain);
	return nr_domains > 1 ? consider_other_domains(cpu) : 0;
}

/*
 * Moves the tier's clock up to the winner, if it had competition. A group alone cannot drag it on.
 */
static __always_inline void record_win(s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	const struct group_spec *spec = group_spec(state->best.group);

	if (state->accounts_seen[within(spec->tier, 8)] == (u32)-1 &&
	    state->best.rank >= RANK_SURPLUS)
		advance(tier_clock(spec->tier), group_state(spec->account)->vtime);
	if (!state->best.changes_node)
		return;
	domain_state(cpu_spec(cpu)->domain)->next_node_change = state->now + NODE_CHANGE_INTERVAL;
	domain_state(state->best.domain)->next_node_change = state->now + NODE_RETURN_INTERVAL;
}

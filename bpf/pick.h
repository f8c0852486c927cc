/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Choosing which entity a CPU serves next. Priorities are worked out here, so they are never stale.
 */
#pragma once

#include "queue.h"

/* An idle CPU looks for work in this many of the domains that have idle CPUs of their own. */
#define MAX_IDLE_DOMAINS 3
/*
 * An entity in another domain must be this far behind, in virtual time, to be worth its cold
 * caches.
 */
#define STEAL_MARGIN (ENTITY_LAG / 2)
/* A domain takes a task from another NUMA node this seldom, if only shares are at stake. */
#define NODE_CHANGE_INTERVAL (2 * SECOND)
/* The domain that lost the task waits longer, or an odd thread would go back and forth. */
#define NODE_RETURN_INTERVAL (10 * SECOND)
/* An entity within its request waits this long at most for the requests of higher tiers. */
#define MAX_REQUEST_WAIT (5 * SLICE)
/* This marks a queue that a dispatch looks at without having found it in a list. */
#define NO_LIST (-1U)

/* Returns a number that names the CPU's current dispatch. */
static __always_inline u32 dispatch_id(s32 cpu)
{
	return cpu_state(cpu)->dispatches * MAX_CPUS + cpu;
}

/* Returns whether the CPUs that the entity has now already give it more than it requests. */
global bool has_enough_cpus(u32 entity, u32 domain)
{
	const struct entity_spec *spec = entity_spec(entity);
	u32 millicores = unknown_zero;

	for_each_bit(index, running_from_tier(domain, spec->tier)) {
		if (cpu_state(cpu_at(domain, index))->entity == entity)
			millicores += 1000;
		if (millicores > entity_spec(spec->account)->request)
			return true;
	}
	return false;
}

/* Returns whether a candidate goes before another of the same priority. */
static __always_inline bool goes_before(const struct candidate *one, const struct candidate *other)
{
	if (one->key != other->key)
		return (s64)(one->key - other->key) < 0;
	if (one->entity != other->entity &&
	    entity_spec(one->entity)->account == entity_spec(other->entity)->account)
		return (s64)(one->thread_key - other->thread_key) < 0;
	return one->served_at < other->served_at;
}

/*
 * Works out a candidate's priority, and keeps it if it is the best so far. Returns false if it is
 * throttled.
 */
global bool consider(s32 cpu, struct candidate *candidate __arg_nonnull)
{
	struct cpu_state *state = cpu_state(cpu);
	struct candidate *best = &state->best;
	const struct entity_spec *spec = entity_spec(candidate->entity);
	u32 priority = priority_on(candidate->entity, cpu, state->now),
	    tier = within(spec->tier, 8);

	if (priority == PRIORITY_NONE)
		return false;
	if (is_low_tier(tier) && priority != PRIORITY_LOW_FLOOR && is_kept_clear(cpu, state->now))
		return true;
	if (!state->accounts_seen[tier])
		state->accounts_seen[tier] = spec->account + 1;
	else if (state->accounts_seen[tier] != spec->account + 1)
		state->accounts_seen[tier] = -1;
	/*
	 * Requests fit the pool, but not always what rescues and real-time work leave of it. A
	 * request that has waited long gets the top priority, so that higher tiers cannot starve
	 * it.
	 */
	if (priority < PRIORITY_NORMAL_FLOOR && candidate->has_waited_long)
		priority = PRIORITY_REQUEST;
	if (priority > best->priority)
		return true;
	/* Saved-up credit lets a burst of threads take every CPU, but a claimed one is spared. */
	if (state->defends_claim && tier != TIER_CRITICAL &&
	    has_enough_cpus(candidate->entity, candidate->domain))
		return true;
	if (priority < best->priority)
		candidate->changes_node = false;
	else if (candidate->changes_node &&
		 state->now < domain_state(cpu_spec(cpu)->domain)->next_node_change)
		return true;

	candidate->priority = priority;
	if (priority == PRIORITY_NORMAL_FLOOR || priority == PRIORITY_LOW_FLOOR)
		candidate->key += recent_usage(entity_state(spec->account), state->now);
	else
		candidate->key += entity_vtime(spec->account);
	if (priority < best->priority || goes_before(candidate, best))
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

	if (entity_spec(candidate->entity)->tier < entity_spec(state->best.entity)->tier)
		return true;
	candidate->changes_node = !in_same_node(here, candidate->domain);
	local = queue_at(queue_number(candidate->entity, here));
	if (local && queue_length(queue) > queue_length(local) + 1) {
		candidate->served_at = 0;
		candidate->changes_node &= queue_length(local) > 0;
		return true;
	}
	candidate->key = STEAL_MARGIN;
	return state->now > queue->served_at + SLICE;
}

/*
 * Leaves a queue alone until that time. If the CPU has nothing else to run, the timer of the
 * queue's domain then wakes one idle CPU for whatever still waits there.
 */
global int defer_queue(s32 cpu, u32 domain, u64 until)
{
	const struct cpu_state *state = cpu_state(cpu);

	if (state->best.priority != PRIORITY_NONE)
		return 0;
	domain_state(domain)->has_deferred_work = true;
	return wake_domain_by(domain, until, state->now);
}

/* Takes an empty queue off its list, or moves it if its entity has changed tier. */
global int correct_list(s32 cpu, u32 entity, u32 domain, u32 list)
{
	const struct queue *queue = queue_at(queue_number(entity, domain));
	bool has_hidden_work = unlist_queue(entity, domain, list);

	/* A task that joined meanwhile may have found the queue still listed. */
	if (queue && queue_length(queue)) {
		list_queue(entity, domain, entity_spec(entity)->tier);
		has_hidden_work = true;
	}
	cpu_state(cpu)->has_hidden_work |= has_hidden_work;
	return 0;
}

/* Moves a throttled queue out of its tier's list, or else has it looked at again in time. */
global int set_aside(s32 cpu, u32 entity, u32 domain, u32 list)
{
	struct cpu_state *state = cpu_state(cpu);
	u64 until =
		list == entity_spec(entity)->tier ? relisting_time(entity, domain, state->now) : 0;

	if (owns(entity, cpu))
		return defer_queue(cpu, domain, release_time_on_own_cores(entity));
	if (until <= state->now)
		return defer_queue(cpu, domain,
				   release_time(entity, true) - look_ahead(cpu, state->now));
	state->has_hidden_work |= unlist_queue(entity, domain, list);
	return list_as_throttled(entity, domain, until, state->now);
}

/* Considers one queue, and corrects the list that named it. Returns whether it holds any task. */
global bool consider_queue(s32 cpu, u32 entity, u32 domain, u32 list)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 number = queue_number(entity, domain), tier = entity_spec(entity)->tier;
	const struct queue *queue = queue_at(number);
	struct candidate candidate = { .entity = entity, .domain = domain };
	bool was_kicked_for_it = state->kicked_for == number + 1;

	if (!queue)
		return false;
	if (list != NO_LIST && (!queue_length(queue) || list != tier))
		correct_list(cpu, entity, domain, list);
	if (!queue_length(queue))
		return false;
	if (!queue_reaches(queue, domain, cpu) || !fence_admits(entity, cpu))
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
	if (!in_same_node(domain, cpu_spec(cpu)->domain) && queue->keeps_node &&
	    state->now < queue->filled_at + NODE_WAIT) {
		defer_queue(cpu, domain, queue->filled_at + NODE_WAIT);
		return true;
	}
	candidate.served_at = queue->served_at;
	if (nr_domains > 1 && domain != cpu_spec(cpu)->domain && !owns(entity, cpu) &&
	    state->best.priority != PRIORITY_NONE && !was_kicked_for_it &&
	    !is_worth_stealing(cpu, queue, &candidate))
		return true;

	if (entity_spec(entity_spec(entity)->account)->next_in_account)
		candidate.thread_key = first_key(number);
	candidate.has_waited_long = state->now > queue->served_at + MAX_REQUEST_WAIT;
	if (!consider(cpu, &candidate))
		set_aside(cpu, entity, domain, list);
	return true;
}

/* Returns whether the best of several accounts that compete for the tier's surplus is ahead. */
static __always_inline bool best_is_ahead(const struct cpu_state *state, u32 tier)
{
	return state->best.priority == PRIORITY_SURPLUS + tier &&
	       state->accounts_seen[within(tier, 8)] == (u32)-1 &&
	       is_ahead_of_tier(entity_spec(state->best.entity)->account);
}

/*
 * Considers the queues of one tier in a domain. Once it has a candidate it stops after `most` of
 * them, and the domain's next scan goes on from there, so every queue is seen in turn. It does not
 * settle for a candidate that is ahead, or a few small containers would get as much as a few large.
 */
global int consider_tier(s32 cpu, u32 domain, u32 tier, u32 most)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 *cursor = list_cursor(domain, tier);
	u32 start = READ_ONCE(*cursor), from = start, end = NO_ENTITY, seen = unknown_zero;

	while (may_loop()) {
		u32 entity = next_listed(domain, tier, from);

		if (entity >= end) {
			if (end == start || !start)
				break;
			from = unknown_zero;
			end = start;
			continue;
		}
		from = entity + 1;
		if (consider_queue(cpu, entity, domain, tier))
			seen = successor(seen);
		if (seen >= most && state->best.priority != PRIORITY_NONE &&
		    !(most == MAX_QUEUES_PER_TIER && best_is_ahead(state, tier))) {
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
	if (is_shared(cpu) && state->best.priority >= PRIORITY_LOW_FLOOR &&
	    !floor_is_spent(cpu_spec(cpu)->domain, TIER_LOW, state->now))
		return true;
	return state->best.priority >= PRIORITY_SURPLUS + TIER_LOW &&
	       !is_kept_clear(cpu, state->now);
}

/* Returns how many of a tier's queues are worth comparing with the best candidate so far. */
static __always_inline u32 queues_to_compare(s32 cpu, u32 domain, u32 tier)
{
	const struct candidate *best = &cpu_state(cpu)->best;
	u32 priority = best->priority;

	/* Such a queue seldom wins: only by its floor, by a long wait, or from another domain. */
	if (priority != PRIORITY_NONE &&
	    (domain != cpu_spec(cpu)->domain ||
	     priority < (is_low_tier(tier) ? PRIORITY_SURPLUS : PRIORITY_REQUEST) + tier))
		return 1;
	/*
	 * A request goes before a higher tier's surplus, and has its saved credit while it goes
	 * unseen.
	 */
	return priority != PRIORITY_NONE && entity_spec(best->entity)->tier < tier
		       ? 2
		       : MAX_QUEUES_PER_TIER;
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

	if (state->best.priority == PRIORITY_NONE) {
		u32 visits = unknown_zero;

		for_each_domain(domain, all, here) {
			/* What a domain's own idle CPUs leave is nearly always throttled. */
			if ((hinted(HAS_IDLE_CPU) & BIT(domain)) && ++visits > MAX_IDLE_DOMAINS)
				continue;
			consider_domain(cpu, domain);
			if (state->best.priority != PRIORITY_NONE)
				break;
		}
	} else if (upper && is_low_tier(entity_spec(state->best.entity)->tier)) {
		consider_domain(cpu, next_bit(upper, turn % nr_domains));
	} else if (all && turn % 4 == 0) {
		consider_domain(cpu, next_bit(all, turn / 4 % nr_domains));
	}
	return 0;
}

/* Considers the queues of one entity of the CPU's owner, in whichever domains its threads wait. */
global int consider_owner(s32 cpu, u32 owner)
{
	u64 queued = READ_ONCE(entity_state(owner)->queued_domains);

	for_each_domain(domain, queued, cpu_spec(cpu)->domain) {
		const struct queue *queue = queue_at(queue_number(owner, domain));

		if (queue && still_queued_in(owner, domain, queue))
			consider_queue(cpu, owner, domain, NO_LIST);
	}
	return 0;
}

/* Leaves the winner in the CPU's `best`. `task` is its running task, if that could go on. */
static __always_inline int pick_entity(s32 cpu, const struct task_state *task)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 owner = cpu_spec(cpu)->owner, kicked_for = state->kicked_for;

	state->best.priority = PRIORITY_NONE;
	state->defends_claim = false;
	__builtin_memset(state->accounts_seen, 0, sizeof(state->accounts_seen));
	if (task && fence_admits(task->entity, cpu)) {
		struct candidate candidate = { .entity = task->entity,
					       .domain = cpu_spec(cpu)->domain,
					       .thread_key = queue_key(task, false),
					       .served_at = -1,
					       .is_current = true };

		consider(cpu, &candidate);
		state->defends_claim = state->best.priority != PRIORITY_NONE &&
				       has_lasting_claim(task->entity, cpu);
	}
	if (owner != SYSTEM_ENTITY) {
		for (u32 entity = owner; entity != SYSTEM_ENTITY && may_loop();
		     entity = entity_spec(entity)->next_in_account)
			consider_owner(cpu, entity);
		if (!is_lent(cpu) ||
		    (state->best.priority != PRIORITY_NONE && owns(state->best.entity, cpu)))
			return 0;
	}
	if (kicked_for)
		consider_queue(cpu, (kicked_for - 1) % MAX_ENTITIES,
			       (kicked_for - 1) / MAX_ENTITIES, NO_LIST);
	consider_domain(cpu, cpu_spec(cpu)->domain);
	return nr_domains > 1 ? consider_other_domains(cpu) : 0;
}

/*
 * Moves the tier's clock on if even the winner is ahead of it, and by enough that the next few
 * dispatches need not compare every queue again. An entity alone cannot drag the clock on.
 */
static __always_inline void record_win(s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	const struct entity_spec *spec = entity_spec(state->best.entity);

	if (best_is_ahead(state, spec->tier))
		advance(tier_clock(spec->tier), entity_state(spec->account)->vtime -
							free_lead(entity_spec(spec->account)) / 2);
	if (!state->best.changes_node)
		return;
	domain_state(cpu_spec(cpu)->domain)->next_node_change = state->now + NODE_CHANGE_INTERVAL;
	domain_state(state->best.domain)->next_node_change = state->now + NODE_RETURN_INTERVAL;
}

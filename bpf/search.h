/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Finding a CPU for a task. Each step is a few operations on a domain's masks, so the work does not
 * depend on how many tasks or containers there are.
 */
#pragma once

#include "role.h"

/* A preference is tried in this many domains. Only the search for any idle CPU tries them all. */
#define MAX_DOMAINS_PER_CHOICE 3

/*
 * A thread on a shared core that it has claimed moves once a whole core has been better this long.
 */
#define SLICES_BEFORE_MOVING 3
/* Whatever runs on its sibling is mostly gone in a moment, so it waits longer to share a core. */
#define SLICES_BEFORE_STACKING 64

/* The kinds of CPU that a task can get without displacing its own tier, from best to worst. */
enum choice {
	OWN_CORE,
	/* An idle or else a clearable core that is not reserved. Pinned daemons ignore a claim. */
	UNRESERVED_CORE,
	IDLE_CORE,
	/* A core that runs only `low` and `background`, which a claim will send away. */
	CLEARABLE_CORE,
	OWN_CPU,
	IDLE_BESIDE_LOWER_TIER,
	IDLE_BESIDE_SAME_TIER,
	/* Preempting `low` or `background` is better than taking an idle CPU of a claimed core. */
	LOW_TIER_CPU,
	IDLE_CPU,
	/* This takes the place of OWN_CPU in an entity whose cores each have a dedicated thread. */
	BESIDE_DEDICATED_CPU,
};

struct search {
	u64 now;
	/* The domains in which it looks. */
	u64 domains;
	u32 tier;
	/* With PRIORITY_NONE, it looks only at the entity's own cores. */
	u32 priority;
	/* This CPU wins among equals, since the task's caches are there. */
	s32 previous;
	/* The domain to start in: that of `previous`, unless the entity's devices are elsewhere. */
	u32 origin;
	/* Any claim of `previous` is the task's own. */
	bool has_previous;
	/* The task has `previous` now, and preempts only what a claim would send away. */
	bool is_running;
};

/* Returns whether the CPU is away from the devices of the task's entity. */
static __always_inline bool is_far(const struct task_state *task, s32 cpu)
{
	return task->near &&
	       !(entity_spec(task->entity)->near_domains & BIT(cpu_spec(cpu)->domain));
}

/* Describes a search for a task that last ran on `cpu`. */
static __always_inline struct search search_from(const struct task_state *task, s32 cpu, u64 now)
{
	u32 domain = cpu_spec(cpu)->domain, origin = is_far(task, cpu) ? task->near - 1 : domain;

	return (struct search){
		.now = now,
		.domains = task->domains,
		.tier = entity_spec(task->entity)->tier,
		.priority = priority_in(task->entity, domain, now),
		.previous = cpu,
		.origin = origin,
	};
}

/* Returns the bit of the search's previous CPU, if that is in the domain. */
static __always_inline u64 previous_in(const struct search *search, u32 domain)
{
	const struct cpu_spec *previous = cpu_spec(search->previous);

	return previous->online && previous->domain == domain ? previous->bit : 0;
}

/*
 * Returns the domain's CPUs of one kind. For the kinds of own CPU, those of any owner are returned.
 */
global u64 cpus_offering(const struct search *search __arg_nonnull, u32 choice, u32 domain)
{
	const struct domain_spec *spec = domain_spec(domain);
	const struct domain_state *state = domain_state(domain);
	u64 own = search->has_previous ? previous_in(search, domain) : 0;
	u64 idle = state->running[PRIORITY_IDLE] | (search->is_running ? own : 0);
	u64 open = open_to(domain, search->tier);
	/* A core whose thread is asleep for a moment does not count as free. */
	u64 free = idle & (~state->claimed | own);

	switch (choice) {
	case OWN_CORE:
		return cores_inside(spec, free | running_low_tiers(state)) & ~spec->shared;
	case UNRESERVED_CORE:
		open &= ~cores_touching(spec, spec->reserved);
		return (cores_inside(spec, free) & open)
			       ?: cores_inside(spec, free | running_low_tiers(state)) & open;
	case IDLE_CORE:
		return cores_inside(spec, free) & open;
	case CLEARABLE_CORE:
		return cores_inside(spec, free | running_low_tiers(state)) & open;
	case OWN_CPU:
	case BESIDE_DEDICATED_CPU:
		return (idle | running_from_tier(domain, TIER_HIGH)) & ~spec->shared;
	case IDLE_BESIDE_LOWER_TIER:
		return cores_inside(spec, free | running_from_tier(domain, search->tier + 1)) &
		       free & open;
	case IDLE_BESIDE_SAME_TIER:
		return cores_inside(spec, free | running_from_tier(domain, search->tier)) & free &
		       open;
	case LOW_TIER_CPU:
		if (!(idle & open & cores_touching(spec, state->claimed)))
			return 0;
		return running_low_tiers(state) & open;
	default:
		return idle & open;
	}
}

/* Returns one CPU of `mask` that the task may run on, its previous one if it can, or NO_CPU. */
global s32 pick_cpu(const struct task_state *task __arg_nonnull,
		    const struct search *search __arg_nonnull, u32 domain, u64 mask)
{
	mask &= allowed_in(task, domain);
	if ((mask & previous_in(search, domain)) && fence_admits(task->entity, search->previous))
		return search->previous;
	/* If every search started at the first CPU, wakers that run at once would all collide. */
	while (mask && may_loop()) {
		u32 index = next_bit(mask, lowest_bit(cpu_spec(search->previous)->bit));
		s32 cpu = cpu_at(domain, index);

		if (fence_admits(task->entity, cpu))
			return cpu;
		mask &= ~BIT(index);
	}
	return NO_CPU;
}

/*
 * Returns a CPU that the task may preempt, or NO_CPU. That is the nearest one that runs `low` or
 * `background`, or else the one with the worst priority in its own domain.
 */
global s32 find_victim(const struct task_state *task __arg_nonnull,
		       const struct search *search __arg_nonnull, u32 domain)
{
	const struct domain_state *state = domain_state(domain);
	u64 usable = open_to(domain, search->tier) & allowed_in(task, domain), worst = 0;
	/* A floor gives `low` and `background` a turn, not the right to preempt. */
	u32 own_priority = search->priority == PRIORITY_LOW_FLOOR ? PRIORITY_SURPLUS + search->tier
								  : search->priority;

	if (nr_domains > 1 && !is_low_tier(search->tier) && !(running_low_tiers(state) & usable)) {
		u64 others = hinted(RUNS_LOW_TIERS) & search->domains & ~BIT(domain);

		if (others) {
			u32 other = nearest_of(others, domain);
			u64 mask = running_low_tiers(domain_state(other)) &
				   allowed_in(task, other) & domain_spec(other)->shared;

			if (mask)
				return cpu_at(other, lowest_bit(mask));
			drop_stale_hint(RUNS_LOW_TIERS, other);
		}
	}
#pragma unroll
	for (u32 priority = PRIORITY_IDLE - 1; priority > PRIORITY_REQUEST; priority--) {
		if (priority > own_priority && !worst)
			worst = state->running[priority] & usable;
	}
	return worst ? pick_cpu(task, search, domain, worst) : NO_CPU;
}

/* Returns the set of choices that apply to the search, leaving out those that cannot succeed. */
static __always_inline u64 choices_for(const struct task_state *task, const struct search *search)
{
	const struct entity_spec *spec = entity_spec(task->entity);
	const struct domain_state *origin = domain_state(search->origin);
	u64 choices = 0;

	if (spec->owned_domains && may_use_own_cores(task->entity, search->now))
		choices |= BIT(OWN_CORE) |
			   BIT(spec->has_dedicated_cpus ? BESIDE_DEDICATED_CPU : OWN_CPU);
	if (search->priority == PRIORITY_NONE)
		return choices;
	if (may_claim(task->entity, search->priority, task->is_hot))
		choices |= BIT(UNRESERVED_CORE) | BIT(CLEARABLE_CORE);
	else if (spec->claims_while_running)
		choices |= BIT(CLEARABLE_CORE);
	if (!search->is_running && !(hinted(HAS_IDLE_CPU) & search->domains))
		return choices;
	if (search->is_running || (hinted(HAS_IDLE_CORE) & search->domains))
		choices |= BIT(IDLE_CORE);
	if (smt_width > 1 && (search->is_running || origin->running[PRIORITY_IDLE]))
		choices |= BIT(IDLE_BESIDE_LOWER_TIER) | BIT(IDLE_BESIDE_SAME_TIER);
	if (origin->claimed && !search->is_running && !is_low_tier(search->tier))
		choices |= BIT(LOW_TIER_CPU);
	return choices | BIT(IDLE_CPU);
}

/* Returns the domains that are worth trying for a choice. */
static __always_inline u64 domains_for(const struct task_state *task, const struct search *search,
				       u32 choice)
{
	/* No hint counts a running task's own CPU as idle. */
	u64 at_hand = search->is_running ? BIT(cpu_spec(search->previous)->domain) : 0;

	switch (choice) {
	case OWN_CORE:
	case OWN_CPU:
	case BESIDE_DEDICATED_CPU:
		return entity_spec(task->entity)->owned_domains;
	case UNRESERVED_CORE:
	case CLEARABLE_CORE:
		return (at_hand | hinted(HAS_IDLE_CORE) | hinted(RUNS_LOW_TIERS)) & search->domains;
	case IDLE_CORE:
		return (at_hand | hinted(HAS_IDLE_CORE)) & search->domains;
	case IDLE_CPU:
		return (at_hand | hinted(HAS_IDLE_CPU)) & search->domains;
	default:
		/* A better sibling is not worth a cold cache. */
		return BIT(search->origin);
	}
}

/* Returns the nearest CPU of one kind on a machine with several domains, or NO_CPU. */
global s32 find_across_domains(const struct task_state *task __arg_nonnull,
			       const struct search *search __arg_nonnull, u32 choice)
{
	bool is_preference = choice >= UNRESERVED_CORE && choice <= CLEARABLE_CORE;
	u32 tries = unknown_zero;

	for_each_domain(domain, domains_for(task, search, choice), search->origin) {
		u64 mask = cpus_offering(search, choice, domain);
		s32 cpu = mask ? pick_cpu(task, search, domain, mask) : NO_CPU;

		if (cpu != NO_CPU)
			return cpu;
		if (choice == IDLE_CPU) {
			drop_stale_idle_hint(domain);
			watch_claims(domain, search->now);
		}
		if (choice == IDLE_CORE)
			drop_stale_hint(HAS_IDLE_CORE, domain);
		if (is_preference && ++tries >= MAX_DOMAINS_PER_CHOICE)
			break;
	}
	return NO_CPU;
}

/* Returns the best CPU that the task could have now, or NO_CPU. It does not reserve it. */
global s32 find_cpu(const struct task_state *task __arg_nonnull,
		    const struct search *search __arg_nonnull)
{
	u32 previous_domain = cpu_spec(search->previous)->domain;
	s32 cpu;

	if (claimed_by_sleepers(search->origin))
		expire_claims(search->origin, search->now);
	for_each_bit(choice, choices_for(task, search)) {
		if (nr_domains > 1) {
			cpu = find_across_domains(task, search, choice);
		} else {
			u64 mask = cpus_offering(search, choice, 0);

			cpu = mask ? pick_cpu(task, search, 0, mask) : NO_CPU;
		}
		if (cpu != NO_CPU)
			return cpu;
	}
	if (search->priority == PRIORITY_NONE || search->is_running)
		return NO_CPU;
	cpu = find_victim(task, search, search->origin);
	if (cpu == NO_CPU && search->origin != previous_domain)
		cpu = find_victim(task, search, previous_domain);
	return cpu;
}

/*
 * Returns the CPU that a new thread's search starts from: one in the domain with the most idle
 * CPUs. It has no cache to lose yet, and threads that fill one domain after another would share a
 * small part of the machine's caches and memory bandwidth.
 */
global s32 cpu_for_new_thread(const struct task_state *task __arg_nonnull, s32 cpu)
{
	u64 near = task->domains & entity_spec(task->entity)->near_domains;
	u32 most = unknown_zero, origin = cpu_spec(cpu)->domain;

	for_each_domain(domain, (near ?: task->domains) & hinted(HAS_IDLE_CPU), origin) {
		u64 idle = domain_state(domain)->running[PRIORITY_IDLE] &
			   domain_spec(domain)->shared & allowed_in(task, domain);

		if (count_bits(idle) <= most)
			continue;
		most = count_bits(idle);
		if (domain != origin)
			cpu = cpu_at(domain, lowest_bit(idle));
	}
	return cpu;
}

/*
 * Reserves an owned core whose owner is not using it, for an unbound kernel thread that finds no
 * shared core idle. Returns one of its CPUs, or NO_CPU. The owner may be waiting for that thread.
 */
global s32 borrow_idle_core(const struct task_state *task __arg_nonnull, s32 previous)
{
	u32 domain = cpu_spec(previous)->domain;
	const struct domain_spec *spec = domain_spec(domain);
	const struct domain_state *state = domain_state(domain);
	u64 free = cores_inside(spec, READ_ONCE(state->running[PRIORITY_IDLE]) & ~state->claimed);
	u64 allowed = allowed_in(task, domain);
	u64 owned = free & ~spec->shared & allowed;
	s32 cpu = cpu_at(domain, next_bit(owned, lowest_bit(cpu_spec(previous)->bit)));

	if (!owned || (free & spec->shared & allowed))
		return NO_CPU;
	return reserve_cpu(cpu, PRIORITY_IDLE) ? cpu : NO_CPU;
}

/*
 * Returns whether a running task is where it should be: alone on a core, and on its own if it has
 * any.
 */
static __always_inline bool is_well_placed(const struct task_state *task, s32 cpu)
{
	u64 idle = domain_state(cpu_spec(cpu)->domain)->running[PRIORITY_IDLE];

	return !is_far(task, cpu) && !(siblings_of(cpu) & ~idle) &&
	       (!entity_spec(task->entity)->owned_domains || owns(task->entity, cpu));
}

/* Returns whether a thread that has claimed a shared core has had a better CPU for long enough. */
static __always_inline bool gives_up_claim(struct task_state *task, s32 better)
{
	u32 domain = cpu_spec(better)->domain;
	const struct domain_state *state = domain_state(domain);
	u64 busy = ~(state->running[PRIORITY_IDLE] & ~state->claimed) & ~running_low_tiers(state);

	return ++task->misplaced_slices >=
	       (core_of(better) & busy ? SLICES_BEFORE_STACKING : SLICES_BEFORE_MOVING);
}

/* Returns whether a task at the end of its slice should leave its CPU for a better one. */
global bool has_better_cpu(struct task_state *task __arg_nonnull, s32 cpu, u64 now)
{
	s32 better = dedicated_cpu_of(task, now);
	struct search search;
	u64 *departure, last;

	if (better != NO_CPU)
		return better != cpu;
	/* With no idle CPU anywhere, only an entity that can claim a core has anything to gain. */
	if (!is_well_placed(task, cpu) &&
	    (entity_spec(task->entity)->max_claims || hinted(HAS_IDLE_CPU))) {
		search = search_from(task, cpu, now);
		search.has_previous = search.is_running = true;
		better = find_cpu(task, &search);
	}
	if (better == NO_CPU || better == cpu) {
		task->misplaced_slices = 0;
		return false;
	}
	if (has_lasting_claim(task->entity, cpu) && is_shared(cpu) && !gives_up_claim(task, better))
		return false;

	/* Siblings tick together, and only one of them needs to leave. */
	departure =
		&cpu_state(cpu_at(cpu_spec(cpu)->domain, lowest_bit(core_of(cpu))))->last_departure;
	last = READ_ONCE(*departure);
	return now > last + SLICE && compare_and_swap(departure, last, now);
}

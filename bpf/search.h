/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Finding a CPU for a task. The work depends on the machine, never on how many tasks it runs. */
#pragma once

#include "role.h"

/* Preemption looks no further than this many domains; stealing evens out the rest. */
#define MAX_PREEMPT_DOMAINS 4

/* In slices. */
#define PATIENCE 64
#define RESERVED_PATIENCE 3

/* From best to worst. */
enum choice {
	OWN_CORE,
	/* Idle or else clearable, and not reserved: no guard keeps pinned daemons off a core. */
	QUIET_CORE,
	IDLE_CORE,
	/* Runs only `low` and `background`, which will be sent off it. */
	CLEARABLE_CORE,
	OWN_CPU,
	IDLE_BESIDE_LOWER_TIER,
	IDLE_BESIDE_SAME_TIER,
	/* Sending one scavenger away is better than disturbing a guarded core. */
	SCAVENGED_CPU,
	IDLE_CPU,
	/* Where OWN_CPU comes for a group whose cores are seats. */
	BESIDE_SEAT,
};

struct search {
	u64 domains;
	u32 group;
	/* RANK_NONE keeps it to its own cores. */
	u32 rank;
	/* Wins among equals, for its caches. */
	s32 previous;
	/* The domain to start in: that of `previous`, unless the group's devices are elsewhere. */
	u32 origin;
	/* The task is running on `previous`, so count that as idle. */
	bool vacating;
	bool only_idle;
	bool is_hot;
};

static __always_inline u64 open_to(u32 domain, u32 tier)
{
	const struct domain_spec *spec = domain_spec(domain);
	u64 guarded = domain_state(domain)->guarded;

	if (!is_scavenger(tier))
		return spec->shared;
	return (spec->shared | spec->lent) & ~(guarded ? cores_touching(spec, guarded) : 0);
}

static __always_inline u64 previous_in(const struct search *search, u32 domain)
{
	const struct cpu_spec *previous = cpu_spec(search->previous);

	return previous->online && previous->domain == domain ? BIT(previous->index) : 0;
}

global u64 cpus_offering(const struct search *search __arg_nonnull, u32 choice, u32 domain)
{
	const struct domain_spec *spec = domain_spec(domain);
	u32 tier = group_spec(search->group)->tier;
	u64 idle = domain_state(domain)->running[RANK_IDLE], open = open_to(domain, tier);

	if (search->vacating)
		idle |= previous_in(search, domain);
	switch (choice) {
	case OWN_CORE:
		return cores_inside(spec, idle | running_from_tier(domain, TIER_LOW)) &
		       ~spec->shared;
	case QUIET_CORE:
		open &= ~cores_touching(spec, spec->reserved);
		return (cores_inside(spec, idle) & open)
			       ?: cores_inside(spec, idle | running_from_tier(domain, TIER_LOW)) &
					  open;
	case IDLE_CORE:
		return cores_inside(spec, idle) & open;
	case CLEARABLE_CORE:
		return cores_inside(spec, idle | running_from_tier(domain, TIER_LOW)) & open;
	case OWN_CPU:
	case BESIDE_SEAT:
		return (idle | running_from_tier(domain, TIER_HIGH)) & ~spec->shared;
	case IDLE_BESIDE_LOWER_TIER:
		return cores_inside(spec, idle | running_from_tier(domain, tier + 1)) & idle & open;
	case IDLE_BESIDE_SAME_TIER:
		return cores_inside(spec, idle | running_from_tier(domain, tier)) & idle & open;
	case SCAVENGED_CPU:
		if (!(idle & open & cores_touching(spec, domain_state(domain)->guarded)))
			return 0;
		return running_from_tier(domain, TIER_LOW) & open;
	default:
		return idle & open;
	}
}

global s32 first_allowed(struct task_struct *p __arg_trusted,
			 const struct search *search __arg_nonnull, u32 domain, u64 mask, bool own)
{
	if ((mask & previous_in(search, domain)) && allowed_on(p, search->previous) &&
	    (!own || owns(search->group, search->previous)))
		return search->previous;
	if (p->nr_cpus_allowed == 1)
		return NO_CPU;
	for_each_bit(index, mask) {
		s32 cpu = cpu_at(domain, index);

		if ((!own || owns(search->group, cpu)) && allowed_on(p, cpu))
			return cpu;
	}
	return NO_CPU;
}

/* The nearby CPU with the worst rank, if that is worse than the task's. */
global s32 find_victim(struct task_struct *p __arg_trusted,
		       const struct search *search __arg_nonnull, u32 home)
{
	u32 tier = group_spec(search->group)->tier;
	u32 nr_near = min(domain_spec(home)->nr_near, MAX_PREEMPT_DOMAINS);
	/* A floor gives scavengers a turn, not the right to interrupt. */
	u32 own_rank = search->rank == RANK_LOW_FLOOR ? RANK_SURPLUS + tier : search->rank;

	for_range(step, RANK_IDLE - 1 - own_rank) {
		for_range(n, nr_near) {
			u32 domain = nth_nearest(home, n);
			u64 mask = running_at(domain_state(domain), RANK_IDLE - 1 - step);
			s32 cpu;

			if (!mask || !(search->domains & BIT(domain)))
				continue;
			cpu = first_allowed(p, search, domain, mask & open_to(domain, tier), false);
			if (cpu != NO_CPU)
				return cpu;
		}
	}
	return NO_CPU;
}

static __always_inline u64 choices_for(const struct search *search)
{
	u64 choices = 0;

	if (group_spec(search->group)->owned_domains)
		choices |= BIT(OWN_CORE) |
			   BIT(group_spec(search->group)->has_seats ? BESIDE_SEAT : OWN_CPU);
	if (search->rank == RANK_NONE)
		return choices;
	if (may_spread(search->group, search->rank, search->is_hot))
		choices |= BIT(QUIET_CORE) | BIT(CLEARABLE_CORE);
	if (smt_width > 1)
		choices |= BIT(IDLE_BESIDE_LOWER_TIER) | BIT(IDLE_BESIDE_SAME_TIER) | BIT(IDLE_CPU);
	if (smt_width > 1 && !search->vacating && !is_scavenger(group_spec(search->group)->tier))
		choices |= BIT(SCAVENGED_CPU);
	return choices | BIT(IDLE_CORE);
}

global s32 find_cpu(struct task_struct *p __arg_trusted, const struct search *search __arg_nonnull)
{
	u32 home = cpu_spec(search->previous)->domain;
	s32 victim;

	for_each_bit(choice, choices_for(search)) {
		bool own = choice == OWN_CORE || choice == OWN_CPU || choice == BESIDE_SEAT;
		/* A better sibling is not worth a cold cache. */
		bool stays = choice >= IDLE_BESIDE_LOWER_TIER && choice < IDLE_CPU;
		u64 domains = own ? group_spec(search->group)->owned_domains : search->domains;

		for_range(n, stays ? 1 : nr_domains) {
			u32 domain = nth_nearest(search->origin, n);
			u64 mask =
				domains & BIT(domain) ? cpus_offering(search, choice, domain) : 0;
			s32 cpu = mask ? first_allowed(p, search, domain, mask, own) : NO_CPU;

			if (cpu != NO_CPU)
				return cpu;
		}
	}
	if (search->rank == RANK_NONE || search->only_idle)
		return NO_CPU;
	victim = find_victim(p, search, search->origin);
	return victim != NO_CPU || search->origin == home ? victim : find_victim(p, search, home);
}

static __always_inline bool is_far(const struct task_state *task, s32 cpu)
{
	return task->near && !(group_spec(task->group)->near_domains & BIT(cpu_spec(cpu)->domain));
}

static __always_inline struct search search_from(const struct task_state *task, s32 cpu, u64 now)
{
	return (struct search){
		.domains = task->domains,
		.group = task->group,
		.rank = rank_in(task->group, cpu_spec(cpu)->domain, now),
		.previous = cpu,
		.is_hot = task->is_hot,
		.origin = is_far(task, cpu) ? task->near - 1 : cpu_spec(cpu)->domain,
	};
}

/*
 * How long a thread that guards a shared core must have had a better CPU. A stranger on its sibling
 * is mostly gone in a moment, and not worth stacking for. But daemons flee the guard to the very
 * core that it would leave a reserved one for, so that is never quiet for long.
 */
static __always_inline u32 slices_before_leaving(const struct search *search, s32 better)
{
	const struct cpu_spec *from = cpu_spec(search->previous), *to = cpu_spec(better);
	const struct domain_spec *domain = domain_spec(from->domain);

	if ((cores_touching(domain, domain->reserved) & BIT(from->index)) &&
	    (cpus_offering(search, QUIET_CORE, to->domain) & BIT(to->index)))
		return RESERVED_PATIENCE;
	return PATIENCE;
}

/* Whether a running task should leave a crowded core, or go back to its own, its seat or its
 * devices. */
global bool has_better_cpu(struct task_struct *p __arg_trusted,
			   struct task_state *task __arg_nonnull, s32 cpu, u64 now)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	u64 siblings = siblings_of(cpu), *departure, last;
	struct search search;
	s32 better = seat_of(task, now);

	if (better != NO_CPU)
		return better != cpu;
	if (!is_far(task, cpu) &&
	    !(siblings && (siblings & running_from_tier(spec->domain, TIER_CRITICAL))) &&
	    (!group_spec(task->group)->owned_domains || owns(task->group, cpu))) {
		task->restless = 0;
		return false;
	}
	search = search_from(task, cpu, now);
	search.vacating = search.only_idle = true;
	better = find_cpu(p, &search);
	if (better == NO_CPU || better == cpu) {
		task->restless = 0;
		return false;
	}
	if (is_guarded(cpu) && is_shared(cpu) &&
	    ++task->restless < slices_before_leaving(&search, better))
		return false;

	/* Siblings tick together, and only one of them needs to go. */
	departure = &cpu_state(cpu_at(spec->domain, lowest_bit(siblings | BIT(spec->index))))
			     ->last_departure;
	last = READ_ONCE(*departure);
	return now > last + SLICE && compare_and_swap(departure, last, now);
}

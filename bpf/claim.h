/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Claims on whole cores. A `critical` thread that runs beside a busy sibling loses up to half its
 * speed, so it claims its core, and `low` and `background` leave the other CPUs of that core idle.
 * Its claim outlasts a short sleep, so that threads that meet at a barrier each keep their core. A
 * thread of a `high` container with a profile claims its core too, but only while it runs.
 */
#pragma once

#include "cpu.h"

/* A thread whose last sleep was shorter than this keeps its claim through the next one. */
#define BRIEF_SLEEP (500 * US)
/* If it sleeps for longer after all, this is the most that its core stays idle for. */
#define CLAIM_AFTER_SLEEP (2 * MS)

/* Returns whether this CPU's thread has claimed the core. */
static __always_inline bool has_claim(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return domain_state(spec->domain)->claimed & spec->bit;
}

/* Returns whether the core is claimed for a thread that slept on this CPU a moment ago. */
static __always_inline bool awaits_sleeper(s32 cpu, u64 now)
{
	return now < cpu_state(cpu)->claimed_until;
}

/* Returns whether the CPU keeps its core claimed for this very thread. */
static __always_inline bool is_claimed_for(const struct task_struct *p, s32 cpu, u64 now)
{
	return cpu_state(cpu)->pid == p->pid && awaits_sleeper(cpu, now);
}

/* Returns whether `low` and `background` must stay off this CPU. */
static __always_inline bool is_kept_clear(s32 cpu, u64 now)
{
	u64 claimed = domain_state(cpu_spec(cpu)->domain)->claimed;

	return claimed && (awaits_sleeper(cpu, now) || (claimed & siblings_of(cpu)));
}

/*
 * Returns whether a thread of the entity may claim a core. A hot thread counts only the other hot
 * ones, so that a helper thread that wakes for a moment does not cost it its core.
 */
static __always_inline bool may_claim(u32 entity, u32 priority, bool is_hot)
{
	const struct entity_spec *spec = entity_spec(entity);
	const struct entity_state *state = entity_state(spec->account);

	return spec->max_claims &&
	       (is_hot ? state->nr_hot : state->nr_runnable) <= spec->max_claims &&
	       (spec->owned_domains || priority == PRIORITY_REQUEST + TIER_CRITICAL);
}

/*
 * Returns whether the running thread has a claim that it should hold on to. An entity that claims
 * with any number of threads gains no advantage by it over anything but `low` and `background`.
 */
static __always_inline bool has_lasting_claim(u32 entity, s32 cpu)
{
	return has_claim(cpu) && !entity_spec(entity)->claims_while_running;
}

/*
 * Claims the CPU's core, and preempts `low` and `background` on it unless they run by their floor.
 */
global int claim_core(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	struct domain_state *domain = domain_state(spec->domain);
	u64 unwanted;

	set_bits(&domain->claimed, spec->bit);
	unwanted = siblings_of(cpu) & running_low_tiers(domain);
	if (is_shared(cpu))
		unwanted &= ~domain->running[PRIORITY_LOW_FLOOR];
	return unwanted ? preempt_all(spec->domain, unwanted) : 0;
}

/* Gives up the CPU's claim, and wakes the core's idle CPUs if that lets anything run on them. */
global int release_claim(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);
	struct domain_state *domain = domain_state(spec->domain);

	if (!clear_bits(&domain->claimed, spec->bit) || !hinted(HAS_LOW_TIERS_WAITING) ||
	    !(is_shared(cpu) || is_lent(cpu)))
		return 0;
	for_each_bit(index, core_of(cpu) & READ_ONCE(domain->running[PRIORITY_IDLE]))
		scx_bpf_kick_cpu(cpu_at(spec->domain, index), SCX_KICK_IDLE);
	return 0;
}

/* Returns the domain's CPUs that are idle, but claimed for a sleeping thread. */
static __always_inline u64 claimed_by_sleepers(u32 domain)
{
	const struct domain_state *state = domain_state(domain);

	return state->claimed & state->running[PRIORITY_IDLE];
}

/*
 * Releases the claims of threads that have slept too long. Nothing does so on time unless somebody
 * waits, since a timer for each sleep would interrupt the very threads that claims are for.
 */
global int expire_claims(u32 domain, u64 now)
{
	for_each_bit(index, claimed_by_sleepers(domain)) {
		s32 cpu = cpu_at(domain, index);

		if (!awaits_sleeper(cpu, now))
			release_claim(cpu);
	}
	return 0;
}

/* Has the domain's timer expire claims, if `low` or `background` may be waiting for one. */
static __always_inline void watch_claims(u32 domain, u64 now)
{
	const struct domain_spec *spec = domain_spec(domain);

	if (hinted(HAS_LOW_TIERS_WAITING) &&
	    (claimed_by_sleepers(domain) & (spec->shared | spec->lent)))
		wake_domain_by(domain, now + CLAIM_AFTER_SLEEP, now);
}

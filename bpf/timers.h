/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What the timers do when they fire. Each CPU has one, each domain has one, and so has the sweep.
 */
#pragma once

#include "rescue.h"

/* Ends a slice that is shorter than a tick, or makes an idle CPU look for work again. */
static int on_cpu_timer(void *map, const u32 *key, struct timer *entry)
{
	preempt((s32)*key);
	return 0;
}

/* Brings a throttled queue back to its tier's list, if its limit is about to release it. */
global int release_if_due(u32 entity, u32 domain, u64 now)
{
	const struct queue *queue = queue_at(queue_number(entity, domain));
	u64 throttled_until;

	if (!queue)
		return 0;
	throttled_until = queue_length(queue) ? relisting_time(entity, domain, now) : 0;
	if (throttled_until > now)
		return list_as_throttled(entity, domain, throttled_until, now);
	unlist_queue(entity, domain, THROTTLED_LIST);
	if (!queue_length(queue))
		return 0;
	list_queue(entity, domain, entity_spec(entity)->tier);
	atomic_add(&domain_state(domain)->arrivals, 1);
	return wake_cpu_for(queue_number(entity, domain), now);
}

/*
 * Ends the claims, the throttling and the waits for a NUMA node whose time is up, and sets the
 * domain's timer for the rest.
 */
global int review_domain(u32 domain)
{
	u64 now = bpf_ktime_get_ns(), next = NEVER;

	ordered(__sync_lock_test_and_set(&domain_state(domain)->timer_at, 0));
	expire_claims(domain, now);
	watch_claims(domain, now);
	if (domain_state(domain)->has_deferred_work) {
		domain_state(domain)->has_deferred_work = false;
		wake_cpus_for_domain(domain);
	}
	for_each_listed(entity, domain, THROTTLED_LIST) {
		const struct queue *queue = queue_at(queue_number(entity, domain));
		u64 review_at = queue ? READ_ONCE(queue->review_at) : 0;

		if (review_at <= now)
			release_if_due(entity, domain, now);
		else
			next = min(next, review_at);
	}
	for (u32 state = WOKEN; state <= INTERRUPTED; state++) {
		if (READ_ONCE(*list_summary(domain, KERNEL_LIST(state))))
			next = min(next, review_overruns(domain, state, now));
	}
	return next == NEVER ? 0 : wake_domain_by(domain, next, now);
}

/* Fires when a claim or a queue of the domain needs another look. */
static int on_domain_timer(void *map, const u32 *key, struct timer *entry)
{
	review_domain(*key - DOMAIN_TIMER(0));
	return 0;
}

/* Sweeps the queues. If that has delayed an owner, the next shared CPU to dispatch takes over. */
static int on_sweep_timer(void *map, const u32 *key, struct timer *entry)
{
	bpf_timer_start(&entry->timer, SWEEP_PERIOD, BPF_F_TIMER_CPU_PIN);
	sweep_is_on_owned_cpu.value = !is_shared((s32)bpf_get_smp_processor_id());
	/* A domain's timer can fail to start, or be left at the later of two times. */
	for_range(domain, nr_domains) {
		if (domain_state(domain)->timer_at)
			review_domain(domain);
	}
	sweep(bpf_ktime_get_ns());
	return 0;
}

static __always_inline struct bpf_timer *new_timer(u32 key)
{
	struct timer *entry = bpf_map_lookup_elem(&timers, &key);

	if (!entry || bpf_timer_init(&entry->timer, &timers, CLOCK_MONOTONIC))
		return NULL;
	return &entry->timer;
}

/* Creates every timer and starts the sweep's. Returns whether that worked. */
static __always_inline bool create_timers(void)
{
	struct bpf_timer *timer;

	for_range(cpu, nr_cpus) {
		timer = new_timer(CPU_TIMER(cpu));
		if (!timer || bpf_timer_set_callback(timer, on_cpu_timer))
			return false;
	}
	for_range(domain, nr_domains) {
		timer = new_timer(DOMAIN_TIMER(domain));
		if (!timer || bpf_timer_set_callback(timer, on_domain_timer))
			return false;
	}
	timer = new_timer(SWEEP_TIMER);
	return timer && !bpf_timer_set_callback(timer, on_sweep_timer) &&
	       !bpf_timer_start(timer, SWEEP_PERIOD, 0);
}

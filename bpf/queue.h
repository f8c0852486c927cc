/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Where a task waits when it finds no CPU.
 *
 * Each entity has a queue in each domain, ordered by its threads' virtual time. CPUs choose between
 * queues and not between tasks, so starting more threads gains a container nothing.
 */
#pragma once

#include "role.h"
#include "throttled.h"

/*
 * A preempted thread waits this long for a CPU of its own NUMA node. What preempted it is usually
 * gone by then, and its memory would not follow it to another node.
 */
#define NODE_WAIT MS

/* Fits a set of a domain's CPUs into 32 bits. In a wider domain, two CPUs share each bit. */
static __always_inline u32 fold_cpus(u64 mask)
{
	return mask | mask >> 32;
}

/* Returns the domains in which some task of the queue is allowed, on a machine with several. */
static __always_inline u64 queue_domains(const struct queue *queue)
{
	return READ_ONCE(queue->domains) >> 32;
}

/* Returns the CPUs of `domain` on which some task of a queue in `queue_domain` may be allowed. */
static __always_inline u64 queue_affinity(const struct queue *queue, u32 queue_domain, u32 domain)
{
	u64 folded = READ_ONCE(queue->cpus) >> 32;

	if (domain == queue_domain)
		return folded | folded << 32;
	return queue_domains(queue) & BIT(domain) ? ~0ULL : 0;
}

/* Returns false if none of the queue's tasks may run on the CPU. True is only likely. */
static __always_inline bool queue_reaches(const struct queue *queue, u32 domain, s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return queue_affinity(queue, domain, spec->domain) & spec->bit;
}

/* Takes one task off a queue's word. The last to leave also empties the union of affinities. */
static __always_inline void count_leaving(u64 *word)
{
	u64 left = atomic_add(word, -1) - 1;

	if (!(u32)left)
		(void)compare_and_swap(word, left, 0);
}

/* Adds one task and its affinity to a queue's word, and returns the word as it was. */
static __always_inline u64 count_joining(u64 *word, u32 affinity)
{
	u64 before = atomic_add(word, 1);

	set_bits(word, (u64)affinity << 32);
	return before;
}

static __always_inline u32 *in_kernel_count(struct queue *queue, enum kernel_state state)
{
	return &queue->nr_in_kernel[within(state - WOKEN, 2)];
}

/* Stops counting the task as one that waits inside the kernel. */
static __always_inline void uncount_in_kernel(struct task_state *task, struct queue *queue)
{
	if (task->counted_as != IN_USER_MODE)
		__sync_fetch_and_sub(in_kernel_count(queue, task->counted_as), 1);
	task->counted_as = IN_USER_MODE;
}

/* Stops counting the task as waiting, in whichever queue it was. */
static __always_inline void leave_queue(struct task_state *task)
{
	struct queue *queue = task->queue ? queue_at(task->queue - 1) : NULL;

	if (task->cpu_queue)
		__sync_fetch_and_sub(&cpu_state(task->cpu_queue - 1)->cpu_queue_length, 1);
	task->queue = task->cpu_queue = 0;
	if (!queue)
		return;
	uncount_in_kernel(task, queue);
	if (nr_domains > 1)
		count_leaving(&queue->domains);
	count_leaving(&queue->cpus);
}

/*
 * Puts the task in its entity's queue. Returns false if the queue is listed as throttled, in which
 * case no CPU needs to hear of it.
 */
static __always_inline bool join_queue(struct task_struct *p, struct task_state *task, u32 domain,
				       bool waking, u64 now)
{
	u32 entity = task->entity, number = queue_number(entity, domain);
	u32 affinity = fold_cpus(allowed_in(task, domain));
	const struct entity_spec *spec = entity_spec(entity);
	struct queue *queue = queue_at(number);
	u64 before, throttled_until = 0;

	if (!queue) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return false;
	}
	task->queue = number + 1;
	clamp_task_vtime(task);
	/*
	 * The kernel carries this out after the callback returns, and before it delivers any kick.
	 */
	dsq_sort_in(p, number, SLICE, queue_key(task, waking));

	queue->joined_at = now;
	if (nr_domains > 1)
		count_joining(&queue->domains, task->domains);
	before = count_joining(&queue->cpus, affinity);
	queue->missed_by = 0;
	if (!(u32)before)
		queue->filled_at = queue->served_at = now;
	queue->keeps_node = task->note.keeps_node && (queue->keeps_node || !(u32)before);
	if (spec->max_claims || is_limited(spec))
		set_bits(&entity_state(entity)->queued_domains, BIT(domain));
	if (is_limited(spec) && release_time(entity, true) > now)
		throttled_until = relisting_time(entity, domain, now);
	if (throttled_until > now) {
		list_as_throttled(entity, domain, throttled_until, now);
		return false;
	}
	list_queue(entity, domain, spec->tier);
	if (affinity & ~(before >> 32)) {
		atomic_add(&domain_state(domain)->arrivals, 1);
		/* The CPU that has just chosen another task over this one need not think again. */
		if (!waking)
			cpu_state((s32)bpf_get_smp_processor_id())->arrivals_seen++;
	}
	return true;
}

/*
 * Puts the task in a queue that only that CPU takes from. A task that was sent there goes before
 * the pinned outsiders, since it has passed up other CPUs and they have no other.
 */
static __always_inline void join_cpu_queue(struct task_struct *p, struct task_state *task, s32 cpu)
{
	atomic_add(&cpu_state(cpu)->cpu_queue_length, 1);
	task->cpu_queue = cpu + 1;
	dsq_sort_in(p, CPU_QUEUE(cpu), SLICE,
		    task->queued_at + (task->fallback_cpu == NO_CPU ? SECOND : 0));
}

/*
 * Returns the domain's idle CPUs that the entity may use, those on wholly idle cores if there are
 * any.
 */
static __always_inline u64 idle_cpus_for(u32 entity, u32 domain, u64 allowed)
{
	const struct domain_state *state = domain_state(domain);
	const struct entity_spec *spec = entity_spec(entity);
	u64 idle = READ_ONCE(state->running[PRIORITY_IDLE]), usable = open_to(domain, spec->tier);

	if (spec->owned_domains & BIT(domain)) {
		for_each_bit(index, idle & allowed & ~usable) {
			if (owns(entity, cpu_at(domain, index)))
				return BIT(index);
		}
	}
	usable &= idle & allowed;
	return (usable & cores_inside(domain_spec(domain), idle & ~state->claimed)) ?: usable;
}

/*
 * Wakes an idle CPU for a queue's tasks, if there is one. This is for tasks that can run although
 * they did not just wake: their limit has new credit, or the CPU that was meant for them is in use.
 */
global int wake_cpu_for(u32 number, u64 now)
{
	u32 entity = number % MAX_ENTITIES, origin = number / MAX_ENTITIES;
	const struct queue *queue = queue_at(number);

	if (!queue || !queue_length(queue))
		return 0;
	for_each_domain(domain, hinted(HAS_IDLE_CPU) | entity_spec(entity)->owned_domains, origin) {
		/* Starting at a changing place gives threads that are pinned to each CPU a turn. */
		u32 start =
			look_ahead(0, now) % (lowest_bit(~domain_spec(domain)->all) ?: DOMAIN_CPUS);

		for_range(searches, DOMAIN_CPUS) {
			u64 idle = idle_cpus_for(entity, domain,
						 queue_affinity(queue, origin, domain));
			s32 cpu = cpu_at(domain, next_bit(idle, start));

			if (!idle)
				break;
			if (reserve_cpu(cpu, PRIORITY_IDLE)) {
				kick_for(number, cpu);
				return 0;
			}
		}
		drop_stale_idle_hint(domain);
	}
	return 0;
}

/* Wakes one idle CPU that some task of the queue may really run on, unlike the last one woken. */
global int wake_cpu_for_a_waiter(u32 number)
{
	struct task_struct *p;

	for_each_queued(p, it, number) {
		const struct task_state *task = task_state(p);

		if (!task)
			continue;
		for_each_domain(domain, task->domains, number / MAX_ENTITIES) {
			u64 idle = idle_cpus_for(task->entity, domain, allowed_in(task, domain));
			s32 cpu = cpu_at(domain, lowest_bit(idle));

			if (idle && reserve_cpu(cpu, PRIORITY_IDLE)) {
				kick_for(number, cpu);
				return 0;
			}
		}
	}
	return 0;
}

/* Wakes a CPU for each listed queue of a domain, after they were out of some CPUs' sight. */
global int wake_cpus_for_domain(u32 domain)
{
	for_range(tier, NR_TIERS) {
		for_each_listed(entity, domain, tier)
			wake_cpu_for(queue_number(entity, domain), bpf_ktime_get_ns());
	}
	return 0;
}

/* Returns the key of the queue's first task, or NEVER if it has none. */
global u64 first_key(u32 number)
{
	struct task_struct *first;

	for_each_queued(first, it, number)
		return first->scx.dsq_vtime;
	return NEVER;
}

/* Creates the DSQs of a range of entities. They are never destroyed, since slots are used again. */
static __always_inline s32 create_queues(u32 from_entity, u32 to_entity)
{
	s32 error = 0;

	for_range(i, (to_entity - from_entity) * nr_domains) {
		u32 number = queue_number(from_entity + i / nr_domains, i % nr_domains);

		error = scx_bpf_create_dsq(number, -1);
		if (error)
			break;
	}
	return error;
}

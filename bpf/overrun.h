/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * A limit or a low tier holds a task back only in user mode.
 *
 * A task that waits inside the kernel may hold a lock or be in an RCU read section, and then the
 * whole node waits for it. So it overruns: it gets one very short slice after another, until one of
 * them ends in user mode. sched_ext cannot stop a task exactly as it leaves the kernel, which is
 * why the slices are short.
 *
 * Overruns are charged like any other time, so the entity pays for them later. A task that never
 * leaves the kernel would never pay, so each limit and each floor also has a budget for overruns.
 */
#pragma once

#include "queue.h"

/* This much CPU time can be overrun at once, which is enough to finish a long system call. */
#define OVERRUN_BURST (50 * MS)

/*
 * Returns whether the entity's tier can keep its tasks waiting for many slices. That is so for
 * `normal` only where a higher tier takes more than its request.
 */
static __always_inline bool is_held_back_by_tier(const struct entity_spec *spec, u32 domain,
						 u64 now)
{
	return is_low_tier(spec->tier) ||
	       (spec->tier == TIER_NORMAL && now < domain_state(domain)->normal_is_held_until);
}

/*
 * Returns how far a task in that state may overdraw a budget for overruns, in CPU time. The more
 * likely it is that somebody waits for the task, the more it may, so some is always left for those.
 * One that has woken from an interruptible sleep seldom has a lock, and would take one next.
 */
static __always_inline u64 burst_for(enum kernel_state state, u64 now)
{
	if (state == WOKEN)
		return SLICE;
	/* The others get nothing until this extra part is repaid, so it is small. */
	return OVERRUN_BURST + (now < READ_ONCE(blocked_kthread.until) ? SLICE : 0);
}

/* Returns when a budget for overruns is next within that burst. */
static __always_inline u64 overrun_release(u64 clock, u32 millicores, u64 burst)
{
	return clock - min(clock, time_to_overrun(burst, millicores));
}

/* Returns when all of the entity's limits next let one of its tasks overrun. */
global u64 limits_admit_overrun_at(u32 entity, u32 state, u64 now)
{
	u64 release = 0, burst = burst_for(state, now);

	for (u32 depth = 0; depth <= MAX_LIMIT_DEPTH && entity != SYSTEM_ENTITY; depth++) {
		const struct entity_spec *spec = entity_spec(entity);

		if (spec->limit)
			release = max(release, overrun_release(entity_state(entity)->overrun_clock,
							       spec->limit, burst));
		entity = spec->parent;
	}
	return release;
}

/*
 * Counts a task that waits inside the kernel in its queue, if its entity can be held back. An owner
 * cannot, since it has its own cores. Returns whether a CPU should be woken for it.
 */
global bool note_waiting_in_kernel(struct task_state *task __arg_nonnull, u64 now)
{
	u32 number = task->queue - 1, entity = number % MAX_ENTITIES,
	    domain = number / MAX_ENTITIES;
	const struct entity_spec *spec = entity_spec(entity);
	u32 state = task->kernel_state;
	struct queue *queue;
	u64 release;

	if (!task->queue || state == IN_USER_MODE ||
	    (spec->owned_domains && spec->account == entity) ||
	    !(is_limited(spec) || is_held_back_by_tier(spec, domain, now)))
		return false;
	queue = queue_at(number);
	if (!queue)
		return false;
	uncount_in_kernel(task, queue);
	task->counted_as = state;
	atomic_add(in_kernel_count(queue, state), 1);
	list_queue(entity, domain, KERNEL_LIST(state));
	if (!is_limited(spec) || release_time(entity, true) <= now)
		return false;
	release = limits_admit_overrun_at(entity, state, now);
	if (release > now)
		wake_domain_by(domain, release, now);
	return release <= now;
}

/*
 * Handles a task that the kernel has just preempted inside the kernel. By then it is in a queue.
 * `goes_idle` says that its CPU has nothing else to run.
 */
static __always_inline void task_stopped_in_kernel(struct task_state *task, bool goes_idle)
{
	s32 cpu = (s32)bpf_get_smp_processor_id();
	u32 number = task->queue - 1;
	u64 now;

	task->kernel_state = INTERRUPTED;
	if (!task->queue)
		return;
	now = bpf_ktime_get_ns();
	if (!note_waiting_in_kernel(task, now))
		return;
	if (goes_idle && cpu_spec(cpu)->domain == number / MAX_ENTITIES && may_run_on(task, cpu))
		scx_bpf_kick_cpu(cpu, 0);
	else
		wake_cpu_for(number, now);
}

/* Returns when the first of the queue's tasks that are in that state and may use the CPU joined. */
global u64 earliest_in_kernel(u32 number, u32 state, u32 count, s32 cpu)
{
	u64 earliest = NEVER;
	struct task_struct *p;

	for_each_queued(p, it, number) {
		const struct task_state *task = task_state(p);

		if (!task || task->counted_as != state)
			continue;
		if (may_run_on(task, cpu))
			earliest = min(earliest, task->queued_at);
		if (!--count)
			break;
	}
	return earliest;
}

/*
 * Takes the queue's task that has waited longest in that state, and returns whether there was one.
 * Virtual time would not do: a task that has just had a whole slice would wait for many overruns.
 */
global bool take_in_kernel(u32 number, u32 state, u32 rescue, s32 cpu)
{
	struct queue *queue = queue_at(number);
	u32 count = queue ? READ_ONCE(*in_kernel_count(queue, state)) : 0;
	u64 earliest = count > 1 ? earliest_in_kernel(number, state, count, cpu) : NEVER;
	struct task_struct *p;

	for_each_queued(p, it, number) {
		struct task_state *task = task_state(p);

		if (!task || task->counted_as != state || task->queued_at > earliest ||
		    !allowed_on(p, cpu) || !may_run_on(task, cpu))
			continue;
		task->rescue = rescue;
		if (!dsq_move(&it, p, SCX_DSQ_LOCAL))
			continue;
		/* With no other task left in the kernel, the kick need not be passed on. */
		if (count == 1 && cpu_state(cpu)->kicked_for == number + 1)
			cpu_state(cpu)->kicked_for = 0;
		return true;
	}
	return false;
}

/*
 * Returns whether an overrun would cost less on another of the domain's CPUs that the queue
 * reaches. It costs least where `low` or `background` runs, and most on a core that is claimed.
 */
global bool has_cheaper_cpu(const struct queue *queue __arg_nonnull, u32 domain, s32 cpu,
			    bool is_spare)
{
	const struct domain_state *state = domain_state(domain);
	const struct domain_spec *spec = domain_spec(domain);
	u64 unclaimed = spec->shared & ~cores_touching(spec, state->claimed) &
			queue_affinity(queue, domain, domain);
	u64 cheapest = (unclaimed & running_low_tiers(state)) ?: unclaimed;

	if (cpu_spec(cpu)->domain != domain || !is_shared(cpu))
		return false;
	return unclaimed && !((is_spare ? unclaimed : cheapest) & cpu_spec(cpu)->bit);
}

/*
 * Lets one task of a listed queue overrun, if its entity is held back and has the budget. Returns
 * whether it did. Time on a CPU that has nothing else to run takes nothing from a higher tier.
 */
global bool take_overrun_of(u32 number, u32 state, s32 cpu, bool is_spare)
{
	u32 entity = number % MAX_ENTITIES, domain = number / MAX_ENTITIES, rescue = OVERRUNS_LIMIT;
	const struct entity_spec *spec = entity_spec(entity);
	struct queue *queue = queue_at(number);
	u64 now = cpu_state(cpu)->now, release;
	bool is_throttled;

	if (!queue)
		return false;
	if (!READ_ONCE(*in_kernel_count(queue, state))) {
		unlist_queue(entity, domain, KERNEL_LIST(state));
		/* A task that joined meanwhile may have found the queue still listed. */
		if (!READ_ONCE(*in_kernel_count(queue, state)))
			return false;
		list_queue(entity, domain, KERNEL_LIST(state));
	}
	is_throttled = is_limited(spec) && release_time(entity, true) > now;
	if (!queue_reaches(queue, domain, cpu) || !fence_admits(entity, cpu) ||
	    !(is_throttled || is_held_back_by_tier(spec, domain, now)) ||
	    has_cheaper_cpu(queue, domain, cpu, is_spare))
		return false;
	if (spec->tier >= TIER_NORMAL && !is_within_request(spec->account, now) &&
	    (!is_spare || (is_low_tier(spec->tier) && is_kept_clear(cpu, now)))) {
		if (!is_shared(cpu) ||
		    overrun_release(floor_of(domain, spec->tier)->overrun_clock,
				    floor_rate(domain, spec->tier), burst_for(state, now)) > now)
			return false;
		rescue = OVERRUNS_FLOOR;
	} else if (!is_throttled) {
		return false;
	}
	release = is_throttled ? limits_admit_overrun_at(entity, state, now) : 0;
	if (release <= now)
		return take_in_kernel(number, state, rescue, cpu);
	if (is_spare)
		wake_domain_by(domain, release, now);
	return false;
}

/* Tries the queues of one list in turn. A CPU that has other work tries only a few. */
global bool take_overrun_from(u32 domain, u32 state, s32 cpu, bool is_spare)
{
	u32 list = KERNEL_LIST(state), *cursor = list_cursor(domain, list), first = NO_ENTITY;

	for_range(tries, is_spare ? nr_entities : MAX_QUEUES_PER_TIER) {
		u32 entity = next_listed(domain, list, READ_ONCE(*cursor));

		if (entity == NO_ENTITY)
			entity = next_listed(domain, list, 0);
		if (entity == NO_ENTITY || entity == first)
			break;
		if (first == NO_ENTITY)
			first = entity;
		*cursor = entity + 1;
		if (take_overrun_of(queue_number(entity, domain), state, cpu, is_spare))
			return true;
	}
	return false;
}

/* Gives the CPU to a task that is held back inside the kernel. Returns whether there was one. */
static __always_inline bool take_overrun(u32 domain, s32 cpu, bool is_spare)
{
	return (READ_ONCE(*list_summary(domain, KERNEL_LIST(INTERRUPTED))) &&
		take_overrun_from(domain, INTERRUPTED, cpu, is_spare)) ||
	       (READ_ONCE(*list_summary(domain, KERNEL_LIST(WOKEN))) &&
		take_overrun_from(domain, WOKEN, cpu, is_spare));
}

/* Wakes a CPU for each throttled queue that may overrun again. Returns when the next one may. */
global u64 review_overruns(u32 domain, u32 state, u64 now)
{
	u64 next = NEVER;

	for_each_listed(entity, domain, KERNEL_LIST(state)) {
		struct queue *queue = queue_at(queue_number(entity, domain));
		u64 release;

		if (!queue || !*in_kernel_count(queue, state) || release_time(entity, true) <= now)
			continue;
		release = limits_admit_overrun_at(entity, state, now);
		if (release <= now)
			wake_cpu_for(queue_number(entity, domain), now);
		else
			next = min(next, release);
	}
	return next;
}

/*
 * Notes that an unbound kernel thread waits for something other than a device, as the journal's
 * does for open transactions, and finds CPUs for the tasks that it may be waiting for. A program
 * that makes one system call after another is seldom found in user mode, so its budget is usually
 * spent.
 */
global int kthread_blocks(s32 pid, u64 now)
{
	blocked_kthread.pid = pid;
	blocked_kthread.until = now + SLICE;
	for_range(domain, nr_domains) {
		const struct domain_state *state = domain_state(domain);
		u64 low = running_low_tiers(state) & domain_spec(domain)->shared;

		if (!READ_ONCE(*list_summary(domain, KERNEL_LIST(INTERRUPTED))))
			continue;
		review_overruns(domain, INTERRUPTED, now);
		if (low && !(state->running[PRIORITY_IDLE] & open_to(domain, TIER_LOW)))
			preempt(cpu_at(domain, lowest_bit(low)));
	}
	return 0;
}

/* Notes that a kernel thread wakes, so it no longer waits for anybody. */
static __always_inline void kthread_wakes(s32 pid)
{
	if (blocked_kthread.pid == pid)
		blocked_kthread.until = blocked_kthread.pid = 0;
}

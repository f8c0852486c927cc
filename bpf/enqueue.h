/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What happens to a task that wakes or is preempted: it is given a CPU, or it joins a queue.
 *
 * A task is never pushed to another CPU's local DSQ, because a cpuset change in between would make
 * the kernel eject the scheduler. A waking task goes straight to its CPU from select_cpu, where the
 * kernel checks the choice. Any other waits in a queue of ours, and that CPU is kicked to pull it.
 */
#pragma once

#include "rescue.h"
#include "search.h"

/* Waiting this long for a waker to sleep costs about as much as waking an idle CPU. */
#define BRIEF_RUN (50 * US)
/* With no idle CPU, the alternative is to preempt and move some other task, which costs more. */
#define BRIEF_RUN_WHEN_FULL (200 * US)
/*
 * A thread that wakes its own entity more often than this without sleeping is a streaming producer.
 */
#define STREAMING_WAKEUPS 2

/* A CPU that a search has found and reserved, with the priority that it ran at. */
struct target {
	s32 cpu;
	u32 priority;
};

/*
 * Searches for a CPU and reserves it, and returns whether it got one. It searches again for as long
 * as other wakers are first, since each of those leaves one CPU fewer.
 */
global bool reserve_best_cpu(const struct task_state *task __arg_nonnull,
			     const struct search *search __arg_nonnull,
			     struct target *target __arg_nonnull)
{
	for_range(searches, nr_cpus + 1) {
		s32 cpu = find_cpu(task, search);

		if (cpu == NO_CPU)
			break;
		target->cpu = cpu;
		target->priority = published_priority(cpu_state(cpu));
		if (!reserve_cpu(cpu, target->priority))
			continue;
		/* An owner claims a lent core now, or a borrower could start there meanwhile. */
		if (owns(task->entity, cpu) && is_lent(cpu))
			claim_core(cpu);
		return true;
	}
	return false;
}

/*
 * Returns whether the waking task should simply take over from its waker on `cpu`. Two threads that
 * pass short messages are fastest on one CPU, where neither has to wake an idle CPU or lose its
 * cache.
 */
static __always_inline bool should_follow_waker(const struct task_state *task, s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	u64 run = max(state->longest_run, task->longest_run);

	if (run >= BRIEF_RUN && (run >= BRIEF_RUN_WHEN_FULL || hinted(HAS_IDLE_CPU)))
		return false;
	return state->is_running && !state->has_successor && state->entity == task->entity &&
	       !task->dedicated_cpu && may_run_on(task, cpu);
}

/*
 * Lets the task run next on this CPU, inside its entity's turn. Returns false if that turn is over.
 */
static __always_inline bool follow_waker(struct task_struct *p, s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (!state->in_turn || now >= state->turn_end)
		return false;
	state->has_successor = true;
	dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
	return true;
}

/* Returns whether the task's previous CPU is so plainly its best that it needs no search. */
static __always_inline bool may_skip_search(const struct task_state *task, s32 cpu, bool is_claimed,
					    u64 now)
{
	const struct domain_state *domain = domain_state(cpu_spec(cpu)->domain);
	const struct entity_spec *spec = entity_spec(task->entity);
	u64 core = core_of(cpu);

	if ((core & ~domain->running[PRIORITY_IDLE]) || !may_run_on(task, cpu) ||
	    is_far(task, cpu) || (!is_claimed && (core & domain->claimed)))
		return false;
	if (owns(task->entity, cpu))
		return may_use_own_cores(task->entity, now);
	if (spec->max_claims)
		return false;
	return !is_limited(spec) || release_time(task->entity, true) <= now;
}

/* Sends a waking task to the local DSQ of the CPU that the kernel is about to put it on. */
static __always_inline void run_at_once(struct task_struct *p, struct task_state *task,
					struct target target)
{
	task->preempts = target.priority != PRIORITY_IDLE;
	if (task->preempts)
		cpu_state(target.cpu)->turn_end = 0;
	dsq_append(p, SCX_DSQ_LOCAL, SLICE, task->preempts ? SCX_ENQ_PREEMPT : 0);
}

/*
 * Returns whether a task in the reserved CPU's local DSQ would start at once. Nothing can move it
 * out of there, so it must not end up behind real-time work, or behind another waker's task.
 */
static __always_inline bool starts_at_once(struct target target, u64 now)
{
	struct cpu_state *state = cpu_state(target.cpu);
	u64 until = READ_ONCE(state->preemptor_until);

	if (until > now)
		return false;
	return target.priority == PRIORITY_IDLE ||
	       (state->is_running &&
		compare_and_swap(&state->preemptor_until, until, now + MIN_SLICE));
}

/* Notes that the task wakes now, and how long it slept. */
static __always_inline void note_wakeup(struct task_state *task, u64 now)
{
	task->queued_at = now;
	task->sleeps_briefly = now < task->slept_at + BRIEF_SLEEP;
}

/*
 * Starts a waking task on the CPU that it slept on, if that needs no search. Returns whether it
 * did.
 */
static __always_inline bool resume_on(struct task_struct *p, struct task_state *task, s32 cpu,
				      u64 now)
{
	if (!may_skip_search(task, cpu, is_claimed_for(p, cpu, now), now) ||
	    !reserve_cpu(cpu, PRIORITY_IDLE))
		return false;
	run_at_once(p, task, (struct target){ cpu, PRIORITY_IDLE });
	return true;
}

/* Describes the search for a task that has no CPU. A core that is claimed for it counts as free. */
static __always_inline struct search search_for(const struct task_struct *p,
						struct task_state *task, s32 previous, u64 now)
{
	struct search search = search_from(task, waiting_place(task, previous), now);

	search.has_previous = is_claimed_for(p, search.previous, now);
	return search;
}

/* Chooses the CPU for a waking task, and starts it there if it can have one now. */
static __always_inline s32 select_cpu(struct task_struct *p, struct task_state *task, s32 previous,
				      u64 wake_flags)
{
	s32 waker = (s32)bpf_get_smp_processor_id();
	struct target target = { previous, PRIORITY_IDLE };
	u64 now = bpf_ktime_get_ns();
	bool is_sync = wake_flags & SCX_WAKE_SYNC, follows;
	struct search search;

	note_wakeup(task, now);
	if (nr_domains > 1 && (wake_flags & SCX_WAKE_FORK))
		previous = cpu_for_new_thread(task, previous);
	follows = is_sync && should_follow_waker(task, waker);
	if (follows && follow_waker(p, waker, now))
		return waker;

	target.cpu = dedicated_cpu_of(task, now);
	if (target.cpu != NO_CPU) {
		if (reserve_cpu(target.cpu, PRIORITY_IDLE)) {
			claim_core(target.cpu);
			run_at_once(p, task, target);
		}
		return target.cpu;
	}
	if (!follows && resume_on(p, task, previous, now))
		return previous;
	if (task->entity == KERNEL_ENTITY) {
		target.cpu = borrow_idle_core(task, previous);
		if (target.cpu != NO_CPU) {
			run_at_once(p, task, target);
			return target.cpu;
		}
	}

	/* A task that needs no search is counted when it starts, which saves its waker time. */
	recount_runnable(p, task);
	task->note.waker_will_sleep = is_sync && cpu_state(waker)->entity == task->entity;
	if (task->note.waker_will_sleep && ++cpu_state(waker)->sync_wakeups > STREAMING_WAKEUPS)
		task->note.waits_for_batch = task->sleeps_briefly;
	search = search_for(p, task, follows ? waker : previous, now);
	if (follows) {
		/*
		 * The pair's turn is over. It queues for the next one here, unless it can do
		 * better.
		 */
		search.has_previous = search.is_running = true;
		task->note.stays_with_waker = find_cpu(task, &search) == waker;
		if (task->note.stays_with_waker)
			return waker;
		search.has_previous = search.is_running = false;
	}
	if (!reserve_best_cpu(task, &search, &target)) {
		task->note.found_no_cpu = true;
		return search.previous;
	}
	if (starts_at_once(target, now))
		run_at_once(p, task, target);
	else
		task->note.reserved_cpu = target.cpu + 1;
	return target.cpu;
}

/* Sends a thread to its dedicated CPU. One that has just given way there waits for that slice. */
static __always_inline void send_to_dedicated_cpu(struct task_struct *p, struct task_state *task,
						  s32 cpu, s32 dedicated, bool waking)
{
	if (cpu == dedicated && waking) {
		run_at_once(p, task, (struct target){ cpu, PRIORITY_NONE });
		return;
	}
	join_cpu_queue(p, task, dedicated);
	if (cpu == dedicated)
		scx_bpf_kick_cpu(dedicated, SCX_KICK_IDLE);
	else
		preempt(dedicated);
}

/*
 * Queues a task that found no CPU, and then searches again. A CPU that runs out of work does the
 * same in the other order: it publishes that it is idle, and then looks at the queues again. So at
 * least one of the two sees the other, and no wake-up is lost.
 */
static __always_inline void wait_in_queue(struct task_struct *p, struct task_state *task,
					  const struct search *search, bool waking)
{
	u32 domain = cpu_spec(search->previous)->domain;
	struct target target = {};
	bool is_listed;

	/* Floors and overruns are served by shared CPUs, so a borrower must wait where some are. */
	if (is_low_tier(search->tier) && !domain_spec(domain)->nr_shared) {
		domain = cpu_spec(task->fallback_cpu)->domain;
		task->note.keeps_node = false;
	}
	is_listed = join_queue(p, task, domain, waking, search->now);
	if (task->kernel_state != IN_USER_MODE && note_waiting_in_kernel(task, search->now))
		wake_cpu_for(task->queue - 1, search->now);
	if (!is_listed)
		return;
	if (reserve_best_cpu(task, search, &target)) {
		kick_for(task->queue - 1, target.cpu);
		return;
	}
	target.cpu = victim_in_own_entity(task, domain, waking);
	if (target.cpu != NO_CPU)
		preempt(target.cpu);
	if (is_low_tier(search->tier))
		watch_claims(domain, search->now);
	/* An idle CPU has to set a timer for when the limit releases the task. */
	if (search->priority == PRIORITY_NONE)
		wake_cpu_for(task->queue - 1, search->now);
}

/* Returns whether the task has just been preempted from a CPU that it had no reason to leave. */
static __always_inline bool should_keep_node(const struct task_state *task, s32 cpu, u64 now)
{
	return nr_domains > 1 && !task->is_asleep && task->queued_at == now &&
	       task->last_cpu == cpu + 1 && !task->note.is_moving && may_run_on(task, cpu) &&
	       !is_far(task, cpu);
}

/* Finds a CPU for a task that is not yet running, or queues it. */
static __always_inline void place(struct task_struct *p, struct task_state *task, s32 cpu,
				  bool waking, u64 now)
{
	struct search search = search_for(p, task, cpu, now);
	struct target target = { (s32)task->note.reserved_cpu - 1, PRIORITY_NONE };

	if (task->note.stays_with_waker) {
		join_queue(p, task, cpu_spec(search.previous)->domain, waking, now);
		note_waiting_in_kernel(task, now);
		return;
	}
	task->note.keeps_node = should_keep_node(task, cpu, now);
	if (task->note.keeps_node)
		search.domains &= domain_spec(search.origin)->same_node;
	if (target.cpu == NO_CPU &&
	    (task->note.found_no_cpu || !reserve_best_cpu(task, &search, &target))) {
		/* An idle CPU of another node has to hear of the task, to take it later. */
		search.domains = task->domains;
		wait_in_queue(p, task, &search, waking);
		return;
	}
	if (target.cpu == cpu &&
	    (target.priority == PRIORITY_IDLE || (waking && starts_at_once(target, now)))) {
		run_at_once(p, task, target);
	} else if ((may_claim(task->entity, search.priority, task->is_hot) ||
		    task->note.is_moving) &&
		   may_run_on(task, target.cpu) && !runs_real_time(target.cpu, now)) {
		/* From an entity queue, the CPU that the thread is leaving could take it back. */
		join_cpu_queue(p, task, target.cpu);
		kick_for(ITS_OWN_QUEUE, target.cpu);
	} else {
		u32 domain = cpu_spec(waiting_place(task, target.cpu))->domain;

		join_queue(p, task, domain, waking, now);
		if (task->kernel_state != IN_USER_MODE)
			note_waiting_in_kernel(task, now);
		kick_for(queue_number(task->entity, domain), target.cpu);
	}
}

/*
 * Returns whether the task was preempted by a per-CPU kernel thread, and should wait for it. Those
 * are brief, so moving would cost more. It gets only what is left of its turn.
 */
static __always_inline bool was_interrupted(const struct task_struct *p, s32 cpu, u64 now)
{
	const struct cpu_state *state = cpu_state(cpu);

	return state->interrupted && state->pid == p->pid && state->in_turn &&
	       now < state->turn_end + longest_slice();
}

/*
 * Queues a preempted task that must stay on its CPU and that no limit holds back. The kernel does
 * not dispatch while the local DSQ has a task, so if this one kept going back there, as ksoftirqd
 * does when a kworker keeps preempting it, nothing else would ever run.
 */
static __always_inline void requeue_on_own_cpu(struct task_struct *p, struct task_state *task,
					       s32 cpu)
{
	u64 now = bpf_ktime_get_ns();

	if (now < cpu_state(cpu)->dispatched_at + longest_slice()) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return;
	}
	task->queued_at = now;
	join_cpu_queue(p, task, cpu);
	scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
}

/* Decides where a runnable task waits, unless select_cpu has already started it. */
static __always_inline void enqueue(struct task_struct *p, struct task_state *task, s32 cpu,
				    bool waking)
{
	u64 now = bpf_ktime_get_ns();
	s32 dedicated;

	/*
	 * The kernel skips select_cpu for a task with one CPU, and for one that wakes while it is
	 * still leaving its CPU. A task that is queued again, as when its affinity changes, keeps
	 * its time.
	 */
	if (!task->queued_at && waking) {
		note_wakeup(task, now);
		if (cpu == bpf_get_smp_processor_id() && should_follow_waker(task, cpu) &&
		    follow_waker(p, cpu, now))
			return;
		if (!task->dedicated_cpu && resume_on(p, task, cpu, now))
			return;
	} else if (!task->queued_at) {
		task->queued_at = now;
	}
	if (!waking && was_interrupted(p, cpu, now)) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return;
	}

	dedicated = dedicated_cpu_of(task, now);
	if (dedicated != NO_CPU) {
		send_to_dedicated_cpu(p, task, cpu, dedicated, waking);
	} else if (task->fallback_cpu != NO_CPU) {
		place(p, task, cpu, waking, now);
	} else if (allowed_on(p, cpu)) {
		join_cpu_queue(p, task, cpu);
		scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
	} else {
		dsq_append(p, SCX_DSQ_GLOBAL, SLICE, 0);
	}
}

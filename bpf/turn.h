/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What happens when a task starts and stops running.
 *
 * A CPU is given to an entity for a turn of one slice. Within the turn, the entity's threads can
 * follow one another without the entities being compared again, which makes a switch between them
 * cheap.
 */
#pragma once

#include "counters.h"
#include "rescue.h"

/*
 * The floor of `low` and `background` is so small that a whole slice of it would take most of a
 * second to earn back, and an idle container's probe would wait that long behind a busy one. So it
 * gets shorter slices, as does a thread with a tiny weight that has others to compete with. Under a
 * millisecond leaves room for the next turn before a tick of 4 ms.
 */
#define SHORT_SLICE (750 * US)
/* This is about nice 10. */
#define TINY_WEIGHT 12

/* Closes the CPU's turn, if it has one. */
static __always_inline void end_turn(struct cpu_state *state)
{
	state->in_turn = false;
	/* A turn that gives back the quota that it had reserved cannot be resumed. */
	if (state->reserved_limit != SYSTEM_ENTITY)
		state->turn_end = 0;
	release_quota(state);
}

/* Sets the length of the next turn, and returns whether the entity's limits can pay for it. */
static __always_inline bool prepare_turn(s32 cpu, u32 entity, u32 domain, u64 now)
{
	const struct queue *queue;

	cpu_state(cpu)->turn_length = SLICE;
	if (!is_limited(entity_spec(entity)) || owns(entity, cpu))
		return true;
	queue = queue_at(queue_number(entity, domain));
	return reserve_quota(cpu, entity, queue ? queue_length(queue) : 0, now);
}

/*
 * Makes the CPU dispatch again if a task has arrived since its dispatch began. Call it after
 * publishing a worse priority: that task's waker saw the old priority, and so preempted nobody.
 */
static __always_inline void recheck_arrivals(s32 cpu)
{
	u64 arrivals = READ_ONCE(domain_state(cpu_spec(cpu)->domain)->arrivals);
	struct cpu_state *state = cpu_state(cpu);

	if (state->arrivals_seen != arrivals) {
		state->arrivals_seen = arrivals;
		preempt(cpu);
	}
}

/*
 * Returns whether preempting the task would put it straight back in the local DSQ. Two such tasks
 * keep the CPU from dispatching, so if each were preempted as it started, neither would ever run.
 */
static __always_inline bool stays_in_local_dsq(const struct task_struct *p)
{
	return skips_queues(p) || is_dying(p);
}

/* Returns whether tasks of the entity wait in the CPU's domain, and may be allowed on the CPU. */
static __always_inline bool has_waiters(u32 entity, s32 cpu)
{
	u32 domain = cpu_spec(cpu)->domain;
	const struct queue *queue = queue_at(queue_number(entity, domain));

	return queue && queue_reaches(queue, domain, cpu);
}

/* Returns whether others may be using the owned core that the CPU is on. */
static __always_inline bool has_borrowers(s32 cpu)
{
	return is_lent(cpu) ||
	       (siblings_of(cpu) & running_low_tiers(domain_state(cpu_spec(cpu)->domain)));
}

/*
 * Lets the frequency governor see a busy CPU about once in each tick. Governors run only when a
 * scheduling class calls them, so the CPU would otherwise keep the frequency that it had at attach.
 */
static __always_inline void call_governor(s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (now < state->governor_called_at + SLICE)
		return;
	state->governor_called_at = now;
	scx_bpf_cpuperf_set(cpu, SCX_CPUPERF_ONE);
}

/* Gives the CPU to the task's entity for a turn, and publishes that. */
global int begin_turn(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull,
		      s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 entity = task->entity, tier = entity_spec(entity)->tier, domain = cpu_spec(cpu)->domain;
	u32 before = published_priority(state), priority = state->best.priority;
	bool may_run = true, was_picked = state->has_picked && state->best.entity == entity;

	if (!was_picked) {
		end_turn(state);
		priority = priority_on(entity, cpu, now);
		may_run = priority != PRIORITY_NONE && prepare_turn(cpu, entity, domain, now);
	}
	if (!may_run) {
		priority = PRIORITY_SURPLUS + tier;
		state->turn_length = SLICE;
	}
	if (priority == PRIORITY_LOW_FLOOR ||
	    (task->weight < TINY_WEIGHT && has_waiters(entity, cpu)))
		state->turn_length = min(state->turn_length, SHORT_SLICE);
	/* A kernel thread on an owned core gives way as `background` does on a lent one. */
	if (entity == KERNEL_ENTITY && !is_shared(cpu))
		priority = PRIORITY_SURPLUS + TIER_BACKGROUND;
	state->has_picked = false;
	state->in_turn = true;
	state->entity = entity;
	state->now = now;
	state->turn_end = now + state->turn_length;
	state->turn_priority = priority;
	set_slice(p, state->turn_length);
	if (state->turn_length < SLICE)
		start_timer(CPU_TIMER(cpu), state->turn_length);

	publish_priority(cpu, priority);
	call_governor(cpu, now);
	if (is_low_tier(tier))
		set_hint(RUNS_LOW_TIERS, domain);
	if (may_claim(entity, priority, task->is_hot) ||
	    entity_spec(entity)->claims_while_running || (owns(entity, cpu) && has_borrowers(cpu)))
		claim_core(cpu);
	else if (has_claim(cpu))
		release_claim(cpu);

	/* Such a task runs whatever its priority, so no other thread may follow it in this turn. */
	if (stays_in_local_dsq(p)) {
		state->in_turn = was_picked;
		return 0;
	}
	/* Each of these can change between the choice of this CPU for the task and now. */
	if (!may_run || state->kicked_for ||
	    (is_low_tier(tier) && priority != PRIORITY_LOW_FLOOR && task->fallback_cpu != NO_CPU &&
	     is_kept_clear(cpu, now)))
		preempt(cpu);
	else if (priority > before || (was_picked && before == PRIORITY_NONE))
		recheck_arrivals(cpu);
	return 0;
}

/*
 * Gives the task a rescue. It is no turn, so the CPU publishes nothing and nobody follows the task.
 */
global int begin_rescue(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull,
			s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	const struct entity_spec *spec = entity_spec(task->entity);
	struct entity_stats *stats = stats_of(spec->account);
	u64 slice = rescue_slice(state, now);

	end_turn(state);
	state->has_picked = false;
	state->entity = task->entity;
	task->priority =
		(is_within_request(spec->account, now) ? PRIORITY_REQUEST : PRIORITY_SURPLUS) +
		spec->tier;
	task->rescue = NO_RESCUE;
	set_slice(p, slice);
	start_timer(CPU_TIMER(cpu), slice);
	if (stats && task->running_rescue == IS_OVERDUE)
		__sync_fetch_and_add(&stats->rescues, 1);
	return 0;
}

/*
 * Reopens the turn of a thread that is back on the CPU that it kept claimed. Nothing else has run
 * there, so its priority and its claim stand until the turn would have ended anyway.
 */
static __always_inline void resume_turn(const struct task_struct *p, s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (state->in_turn || !is_claimed_for(p, cpu, now) || now >= state->turn_end ||
	    state->has_picked || state->kicked_for)
		return;
	state->in_turn = true;
	publish_priority(cpu, state->turn_priority);
}

/* Starts the task's slice: a rescue, the rest of its entity's turn, or a new turn. */
static __always_inline void start_slice(struct task_struct *p, struct task_state *task, s32 cpu,
					u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	reweigh(p, task);
	task->running_rescue = task->rescue;
	if (!task->rescue)
		resume_turn(p, cpu, now);
	state->pid = p->pid;
	state->class = task->class;
	state->weight = task->weight;
	state->longest_run = task->longest_run;
	state->is_running = true;
	state->interrupted = state->has_successor = state->awaits_task = false;
	state->claimed_until = state->slept_at = state->sync_wakeups = 0;
	task->yielded = false;
	if (task->preempts)
		state->preemptor_until = 0;
	if (task->rescue) {
		begin_rescue(p, task, cpu, now);
		return;
	}
	if (!state->in_turn || state->entity != task->entity || task->preempts ||
	    (now >= state->turn_end && stays_in_local_dsq(p))) {
		begin_turn(p, task, cpu, now);
	} else if (now < state->turn_end) {
		set_slice(p, state->turn_end - now);
	} else {
		/* The turn ran out, or was preempted, while the task waited in the local DSQ. */
		preempt(cpu);
	}
	task->priority = state->turn_priority;
	task->preempts = false;
}

/* Notes that the task runs on this CPU. */
static __always_inline void note_cpu(struct task_state *task, s32 cpu)
{
	if (task->last_cpu == cpu + 1)
		return;
	if (task->last_cpu)
		task->counters.migrations++;
	task->last_cpu = cpu + 1;
	task->misplaced_slices = 0;
}

/* Handles a task that starts to run. */
static __always_inline void task_starts(struct task_struct *p, struct task_state *task, s32 cpu)
{
	u64 now = bpf_ktime_get_ns();

	if (task->queue && !task->rescue)
		advance_task_clock(task);
	leave_queue(task);
	count_wait(task, cpu, now);
	note_cpu(task, cpu);
	/* It was refreshed when it woke or was queued, which is usually a moment ago. */
	if (now > task->queued_at + MIN_SLICE)
		refresh_task(p, task);
	recount_runnable(p, task);
	task->queued_at = 0;
	task->running_since = now;
	task->runtime_at_start = p->se.sum_exec_runtime;
	/* The kernel charges a sleeper for the dispatch that follows, which is no part of a run. */
	if (task->is_asleep)
		task->runtime_at_wakeup = p->se.sum_exec_runtime;
	task->is_asleep = false;
	if (task->entity == KERNEL_ENTITY)
		kthread_wakes(p->pid);
	task->note = (struct enqueue_note){};
	/*
	 * More CPU time than we ever leave uncharged was used elsewhere, as in the real-time class.
	 */
	if (p->se.sum_exec_runtime - task->charged_runtime > SLICE)
		task->charged_runtime = p->se.sum_exec_runtime;
	start_slice(p, task, cpu, now);
}

/* Handles a task that stops running, because it sleeps or because something else runs. */
static __always_inline void task_stops(struct task_struct *p, struct task_state *task, s32 cpu,
				       bool runnable)
{
	struct cpu_state *state = cpu_state(cpu);

	state->is_running = false;
	account(p, task, cpu);
	if (!runnable) {
		note_sleep(p, task);
		/* Reading the clock is a noticeable part of a switch between two brief threads. */
		if (state->has_successor)
			return;
		state->slept_at = task->slept_at = bpf_ktime_get_ns();
		/*
		 * An uninterruptible sleeper may be waiting for a kernel thread that needs a core.
		 */
		if (task->sleeps_briefly && task->kernel_state == WOKEN &&
		    has_lasting_claim(task->entity, cpu))
			state->claimed_until = task->slept_at + CLAIM_AFTER_SLEEP;
		if (task->entity == KERNEL_ENTITY && task->kernel_state == INTERRUPTED &&
		    !waits_for_io(p))
			kthread_blocks(p->pid, task->slept_at);
		return;
	}
	/*
	 * sched_switch will say if it has stopped inside the kernel. It does not for a task that is
	 * stopped again before it is out of schedule(), which is still where it was.
	 */
	if (task->yielded || p->se.sum_exec_runtime - task->runtime_at_start >= MIN_SLICE / 2)
		task->kernel_state = IN_USER_MODE;
	if (!task->yielded)
		task->counters.preemptions++;
	/*
	 * Real-time work has taken the CPU. With no slice left, the task is free to go elsewhere.
	 */
	if (p->scx.slice) {
		set_slice(p, 0);
		end_turn(state);
		publish_priority(cpu, PRIORITY_NONE);
	}
}

/*
 * Returns whether a task that calls sched_yield() has anyone to yield to. Only threads of its own
 * entity count: other entities get their share by priority, and a thread that polls should not pay
 * for a dispatch.
 */
static __always_inline bool has_reason_to_yield(const struct task_state *task, s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);

	return state->has_successor || state->cpu_queue_length || has_waiters(task->entity, cpu);
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What happens when a task starts and stops running.
 *
 * A CPU is given to a group for a turn of one slice. Within the turn, the group's threads can
 * follow one another without the groups being ranked again, which makes a switch between them
 * cheap.
 */
#pragma once

#include "counters.h"
#include "rescue.h"

/*
 * The floor of `low` and `background` is so small that a whole slice of it would take most of a
 * second to earn back, and an idle container's probe would wait that long behind a busy one.
 * Under a millisecond leaves room for the next turn before a tick of 4 ms.
 */
#define LOW_FLOOR_SLICE (750 * US)

/* Closes the CPU's turn, if it has one. */
static __always_inline void end_turn(struct cpu_state *state)
{
	state->in_turn = false;
	/* A turn that gives back the quota that it had reserved cannot be resumed. */
	if (state->reserved_limit != SYSTEM_GROUP)
		state->turn_end = 0;
	release_quota(state);
}

/* Sets the length of the next turn, and returns whether the group's limits can pay for it. */
static __always_inline bool prepare_turn(s32 cpu, u32 group, u32 domain, u64 now)
{
	const struct queue *queue;

	cpu_state(cpu)->turn_length = SLICE;
	if (!is_limited(group_spec(group)) || owns(group, cpu))
		return true;
	queue = queue_at(queue_number(group, domain));
	return reserve_quota(cpu, group, queue ? queue_length(queue) : 0, now);
}

/*
 * Makes the CPU dispatch again if a task has arrived since its dispatch began. Call it after
 * publishing a worse rank: that task's waker saw the old rank, and so preempted nobody.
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

/* Gives the CPU to the task's group for a turn, and publishes that. */
global int begin_turn(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull,
		      s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 group = task->group, tier = group_spec(group)->tier, domain = cpu_spec(cpu)->domain;
	u32 before = published_rank(state), rank = state->best.rank;
	bool may_run = true, was_picked = state->has_picked && state->best.group == group;

	if (!was_picked) {
		end_turn(state);
		rank = rank_on(group, cpu, now);
		may_run = rank != RANK_NONE && prepare_turn(cpu, group, domain, now);
	}
	if (!may_run) {
		rank = RANK_SURPLUS + tier;
		state->turn_length = SLICE;
	}
	if (rank == RANK_LOW_FLOOR)
		state->turn_length = min(state->turn_length, LOW_FLOOR_SLICE);
	state->has_picked = false;
	state->in_turn = true;
	state->group = group;
	state->now = now;
	state->turn_end = now + state->turn_length;
	state->turn_rank = rank;
	p->scx.slice = state->turn_length;
	if (state->turn_length < SLICE)
		start_timer(CPU_TIMER(cpu), state->turn_length);

	publish_rank(cpu, rank);
	if (is_low_tier(tier))
		set_hint(RUNS_LOW_TIERS, domain);
	if (may_claim(group, rank, task->is_hot) || claims_while_running(task, rank) ||
	    (owns(group, cpu) && is_lent(cpu)))
		claim_core(cpu);
	else if (has_claim(cpu))
		release_claim(cpu);

	if (stays_in_local_dsq(p))
		return 0;
	/* Each of these can change between the choice of this CPU for the task and now. */
	if (!may_run || state->kicked_for ||
	    (is_low_tier(tier) && rank != RANK_LOW_FLOOR && task->home != NO_CPU &&
	     is_kept_clear(cpu, now)))
		preempt(cpu);
	else if (rank > before || (was_picked && before == RANK_NONE))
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
	struct group_stats *stats = stats_of(task->group);
	u64 slice = rescue_slice(state, now);

	end_turn(state);
	state->has_picked = false;
	state->group = task->group;
	task->rank = min(rank_on(task->group, cpu, now), RANK_SURPLUS + TIER_BACKGROUND);
	task->needs_rescue = false;
	p->scx.slice = slice;
	start_timer(CPU_TIMER(cpu), slice);
	if (stats && state->rescue_began)
		__sync_fetch_and_add(&stats->rescues, 1);
	return 0;
}

/*
 * Reopens the turn of a thread that is back on the CPU that it kept claimed. Nothing else has run
 * there, so its rank and its claim stand until the turn would have ended anyway.
 */
static __always_inline void resume_turn(const struct task_struct *p, s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (state->in_turn || !is_claimed_for(p, cpu, now) || now >= state->turn_end ||
	    state->has_picked || state->kicked_for)
		return;
	state->in_turn = true;
	publish_rank(cpu, state->turn_rank);
}

/* Starts the task's slice: a rescue, the rest of its group's turn, or a new turn. */
static __always_inline void start_slice(struct task_struct *p, struct task_state *task, s32 cpu,
					u64 now)
{
	struct cpu_state *state = cpu_state(cpu);

	if (!task->needs_rescue)
		resume_turn(p, cpu, now);
	state->pid = p->pid;
	state->class = task->class;
	state->weight = p->scx.weight;
	state->longest_run = task->longest_run;
	state->is_running = true;
	state->interrupted = state->has_successor = state->awaits_task = false;
	state->claimed_until = state->slept_at = state->sync_wakeups = 0;
	task->yielded = task->is_suspect = false;
	if (task->preempts)
		state->preemptor_until = 0;
	if (task->needs_rescue) {
		begin_rescue(p, task, cpu, now);
		return;
	}
	if (!state->in_turn || state->group != task->group || task->preempts ||
	    (now >= state->turn_end && stays_in_local_dsq(p))) {
		begin_turn(p, task, cpu, now);
	} else if (now < state->turn_end) {
		p->scx.slice = state->turn_end - now;
	} else {
		/* The turn ran out, or was preempted, while the task waited in the local DSQ. */
		preempt(cpu);
	}
	task->rank = state->turn_rank;
	task->preempts = false;
	task->lock_rescues = 0;
}

/* Notes that the task runs on this CPU, and when it last changed NUMA node. */
static __always_inline void note_cpu(struct task_state *task, s32 cpu, u64 now)
{
	s32 last = task->last_cpu - 1;

	if (last == cpu)
		return;
	task->last_cpu = cpu + 1;
	task->misplaced_slices = 0;
	if (last == NO_CPU)
		return;
	task->counters.migrations++;
	if (!in_same_node(cpu_spec(cpu)->domain, cpu_spec(last)->domain))
		task->changed_node_at = now;
}

/* Handles a task that starts to run. */
static __always_inline void task_starts(struct task_struct *p, struct task_state *task, s32 cpu)
{
	u64 now = bpf_ktime_get_ns();

	if (task->queue && !task->needs_rescue)
		advance_task_clock(p, task);
	leave_queue(task);
	count_wait(task, cpu, now);
	note_cpu(task, cpu, now);
	/* It was refreshed when it woke or was queued, which is usually a moment ago. */
	if (now > task->queued_at + MIN_SLICE)
		refresh_task(p, task);
	recount_runnable(task);
	task->queued_at = 0;
	task->running_since = now;
	/* The kernel charges a sleeper for the dispatch that follows, which is no part of a run. */
	if (task->is_asleep)
		task->runtime_at_wakeup = p->se.sum_exec_runtime;
	task->is_asleep = false;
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
	account(p, task, cpu, false);
	if (p->journal_info)
		task->transaction_seen_at = task->running_since;
	if (!runnable) {
		note_sleep(p, task);
		/* Reading the clock is a noticeable part of a switch between two brief threads. */
		if (state->has_successor)
			return;
		state->slept_at = task->slept_at = bpf_ktime_get_ns();
		if (task->sleeps_briefly && has_firm_claim(task->group, cpu) &&
		    task->group != KERNEL_GROUP)
			state->claimed_until = task->slept_at + CLAIM_AFTER_SLEEP;
		if (has_blocked(p, task))
			state->blocked_at = task->slept_at;
		return;
	}
	if (!task->yielded)
		task->counters.preemptions++;
	/*
	 * Real-time work has taken the CPU. With no slice left, the task is free to go elsewhere.
	 */
	if (p->scx.slice) {
		p->scx.slice = 0;
		task->note.was_displaced = true;
		end_turn(state);
		publish_rank(cpu, RANK_NONE);
	}
}

/*
 * Returns whether a task that calls sched_yield() has anyone to yield to. Only threads of its own
 * group count: other groups get their share by rank, and a thread that polls should not pay for a
 * dispatch.
 */
static __always_inline bool has_reason_to_yield(const struct task_state *task, s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 domain = cpu_spec(cpu)->domain;
	const struct queue *queue = queue_at(queue_number(task->group, domain));

	return state->has_successor || state->cpu_queue_length ||
	       (queue && queue_reaches(queue, domain, cpu));
}

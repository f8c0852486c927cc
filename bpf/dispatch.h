/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Giving a CPU its next task, or letting it go idle. */
#pragma once

#include "pick.h"
#include "search.h"
#include "turn.h"

/* A queue may hold nothing that this CPU can run. A dispatch gives up after this many of those. */
#define MAX_MISSES 16

/*
 * Returns whether a task in the CPU's own queue must go on waiting for its limit, or for the owner
 * of the CPU. If it may run only by a rescue, this grants that.
 */
global bool must_wait(struct task_state *task __arg_nonnull, s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	bool is_throttled = priority_on(task->entity, cpu, state->now) == PRIORITY_NONE;
	bool owner_waits = state->best.priority != PRIORITY_NONE && owns(state->best.entity, cpu) &&
			   !owns(task->entity, cpu);

	if (!is_throttled && !(owner_waits && state->outsider_clock > state->now))
		return false;
	if (task->kernel_state != IN_USER_MODE &&
	    limits_admit_overrun_at(task->entity, task->kernel_state, state->now) <= state->now &&
	    !(owner_waits && state->outsider_clock > state->now + SAVING_TIME / 2))
		task->rescue = OVERRUNS_LIMIT;
	else if (is_overdue(task, state->now))
		task->rescue = IS_OVERDUE;
	return !task->rescue;
}

/*
 * Takes a task from the CPU's own queue, and returns whether there was one. That queue holds
 * threads on their way to a better CPU, tasks that have let the CPU dispatch, and pinned outsiders:
 * tasks whose affinity leaves them nothing but other containers' cores.
 */
global bool take_from_cpu_queue(s32 cpu)
{
	struct cpu_state *state = cpu_state(cpu);
	struct task_struct *p;

	for_each_queued(p, it, CPU_QUEUE(cpu)) {
		struct task_state *task = task_state(p);

		if (task && skips_queues(p)) {
			/* It has had the CPU since the last dispatch, so others have this turn. */
			if (task->queued_at > state->dispatched_at &&
			    state->best.priority != PRIORITY_NONE)
				continue;
		} else if (task && !is_dying(p) && must_wait(task, cpu)) {
			continue;
		}
		if (dsq_move(&it, p, SCX_DSQ_LOCAL))
			return true;
	}
	/* A task that had to wait gets another chance, even if the CPU goes idle. */
	state->retry_at = min(state->retry_at, state->now + SLICE);
	return false;
}

/* Returns whether the running task should go on, rather than the first of its entity that waits. */
global bool is_ahead_of_queue(struct task_state *task __arg_nonnull, u32 number, s32 cpu)
{
	struct queue *queue = queue_at(number);
	struct task_struct *first;

	/* Mark the queue as served, whether the running task or a waiting one wins. */
	if (queue)
		queue->served_at = cpu_state(cpu)->now;
	if (task->yielded)
		return false;
	for_each_queued(first, it, number) {
		if (task->dedicated_cpu == cpu + 1)
			return !gives_way_to(task, first, cpu_state(cpu)->now);
		if ((s64)(first->scx.dsq_vtime - queue_key(task, false)) <= 0)
			return false;
		break;
	}
	return true;
}

/* Takes the first task of a queue whose narrowed affinity has the CPU. */
global bool take_narrowed(u32 number, s32 cpu)
{
	struct task_struct *p;

	for_each_queued(p, it, number) {
		const struct task_state *task = task_state(p);

		if (allowed_on(p, cpu) && (!task || affinity_has(task, cpu)) &&
		    dsq_move(&it, p, SCX_DSQ_LOCAL))
			return true;
	}
	return false;
}

/* Takes the first task of an entity's queue that may run on the CPU. Returns whether it had one. */
static __always_inline bool take_from_queue(u32 number, s32 cpu)
{
	if (entity_spec(number % MAX_ENTITIES)->narrows_affinity)
		return take_narrowed(number, cpu);
	return dsq_take(number);
}

/* Takes a task from the winning queue, and returns whether it had one for this CPU. */
global bool take_from_best(s32 cpu)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 number = queue_number(state->best.entity, state->best.domain);
	struct queue *queue = queue_at(number);

	if (!queue)
		return false;
	/* This is set first, so that a task that joins at any time afterwards clears it. */
	queue->missed_by = dispatch_id(cpu);
	if (!take_from_queue(number, cpu)) {
		/* A task is counted a moment before the kernel puts it in the DSQ. */
		bool may_be_joining = state->now < queue->joined_at + MIN_SLICE;

		state->has_missed = true;
		/* The queue knows its tasks' affinity only roughly, so the wrong CPU was woken. */
		if (state->kicked_for == number + 1)
			wake_cpu_for_a_waiter(number);
		state->retry_at = min(state->retry_at, state->now + (may_be_joining ? 0 : SLICE));
		return false;
	}
	queue->missed_by = 0;
	queue->served_at = state->now;
	if (state->kicked_for == number + 1)
		state->kicked_for = 0;
	/*
	 * Tasks that waited for a limit can run all at once, and nothing else tells the idle CPUs.
	 */
	if (queue_length(queue) > 1 &&
	    (hinted(HAS_IDLE_CPU) || entity_spec(state->best.entity)->owned_domains))
		wake_cpu_for(number, state->now);
	return true;
}

enum outcome { NOTHING, TOOK_ANOTHER, KEPT_CURRENT };

/* Gives the CPU to the winner. Returns NOTHING if that turns out to have nothing to run here. */
global int serve_best(s32 cpu, struct task_state *task)
{
	struct cpu_state *state = cpu_state(cpu);
	const struct candidate *best = &state->best;
	int outcome = TOOK_ANOTHER;

	if (!prepare_turn(cpu, best->entity, best->domain, state->now))
		return NOTHING;
	if (task && (best->is_current ||
		     (best->entity == task->entity &&
		      is_ahead_of_queue(task, queue_number(best->entity, best->domain), cpu)))) {
		advance_task_clock(task);
		outcome = KEPT_CURRENT;
	} else if (!take_from_best(cpu)) {
		release_quota(state);
		return NOTHING;
	}
	state->has_picked = true;
	record_win(cpu);
	return outcome;
}

/* Compares the entities and acts on the result. `task` is the running task, if that could go on. */
global int choose(s32 cpu, struct task_state *task)
{
	struct cpu_state *state = cpu_state(cpu);

	for_range(misses, MAX_MISSES) {
		int outcome;

		/* A pinned outsider is no candidate, so it queues again behind the others. */
		pick_entity(cpu, task);
		if (state->cpu_queue_length && take_from_cpu_queue(cpu))
			return TOOK_ANOTHER;
		if (state->best.priority == PRIORITY_NONE)
			return NOTHING;
		outcome = serve_best(cpu, task);
		if (outcome != NOTHING)
			return outcome;
	}
	state->retry_at = state->now + SLICE;
	state->has_missed = true;
	if (task && fence_admits(task->entity, cpu) &&
	    priority_on(task->entity, cpu, state->now) != PRIORITY_NONE)
		return KEPT_CURRENT;
	return NOTHING;
}

/*
 * Takes the entity's next thread when one sleeps in the middle of its turn, and returns whether
 * there was one. Comparing again could give no other answer unless another queue has filled
 * meanwhile.
 */
static __always_inline bool continue_turn(s32 cpu, u64 now)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 domain = cpu_spec(cpu)->domain, number = queue_number(state->entity, domain);
	struct queue *queue = queue_at(number);

	if (!queue || !queue_length(queue) || !state->in_turn || now >= state->turn_end ||
	    state->cpu_queue_length ||
	    state->arrivals_seen != READ_ONCE(domain_state(domain)->arrivals))
		return false;
	if (!queue_reaches(queue, domain, cpu) || !fence_admits(state->entity, cpu) ||
	    !take_from_queue(number, cpu))
		return false;
	queue->served_at = now;
	return true;
}

/* Passes a kick on to an idle CPU, if this one runs something other than what it was kicked for. */
static __always_inline void pass_on_kick(struct cpu_state *state)
{
	u32 number = state->kicked_for - 1;

	if (!state->kicked_for)
		return;
	state->kicked_for = 0;
	wake_cpu_for(number, state->now);
}

/* Returns false if no queue can have work for the CPU, which is far cheaper than comparing them. */
static __always_inline bool may_have_work(s32 cpu)
{
	u32 owner = cpu_spec(cpu)->owner;

	cpu_state(cpu)->best.priority = PRIORITY_NONE;
	if (owner == SYSTEM_ENTITY ? hinted(HAS_UPPER_TIERS_WAITING)
				   : READ_ONCE(entity_state(owner)->queued_domains) ||
					     entity_spec(owner)->next_in_account)
		return true;
	return hinted(HAS_LOW_TIERS_WAITING) && low_tiers_can_win(cpu);
}

/* Has a CPU that is going idle dispatch again after a time, or at once if the timer fails. */
static __always_inline void dispatch_again_in(s32 cpu, u64 delay)
{
	if (!start_timer(CPU_TIMER(cpu), delay))
		scx_bpf_kick_cpu(cpu, 0);
}

/*
 * Withdraws the CPU's published priority, and returns true. If a waker has reserved the CPU, its
 * task is on its way to the local DSQ, so the CPU must stay free and this returns false. The kernel
 * can still send that task elsewhere, so a timer ends the wait.
 */
static __always_inline bool withdraw_priority(s32 cpu)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 priority = published_priority(state);

	if (priority != PRIORITY_NONE && !reserve_cpu(cpu, priority)) {
		state->awaits_task = true;
		dispatch_again_in(cpu, MIN_SLICE);
		return false;
	}
	state->published = 0;
	return true;
}

/* Publishes that the CPU is idle, and then looks once more; wait_in_queue() says why. */
global int go_idle(s32 cpu, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 domain = cpu_spec(cpu)->domain;

	/* A claim can come between the choice of this CPU and its dispatch. */
	if (state->kicked_for && is_kept_clear(cpu, now) &&
	    is_low_tier(entity_spec((state->kicked_for - 1) % MAX_ENTITIES)->tier))
		pass_on_kick(state);
	state->kicked_for = 0;
	if (!withdraw_priority(cpu))
		return 0;
	if (has_claim(cpu) && !awaits_sleeper(cpu, now))
		release_claim(cpu);
	publish_priority(cpu, PRIORITY_IDLE);
	if (nr_domains > 1 && (is_shared(cpu) || is_lent(cpu))) {
		set_hint(HAS_IDLE_CPU, domain);
		if (!(core_of(cpu) & ~READ_ONCE(domain_state(domain)->running[PRIORITY_IDLE])))
			set_hint(HAS_IDLE_CORE, domain);
	}
	if (has_claim(cpu))
		watch_claims(domain, now);

	if (may_have_work(cpu))
		pick_entity(cpu, NULL);
	/* After a miss the timer brings it back, or two CPUs could keep each other looking. */
	if (state->best.priority != PRIORITY_NONE && state->has_missed)
		state->retry_at = now;
	if (state->best.priority != PRIORITY_NONE && !state->has_missed) {
		u32 number = queue_number(state->best.entity, state->best.domain);

		if (reserve_cpu(cpu, PRIORITY_IDLE))
			kick_for(number, cpu);
		else
			wake_cpu_for(number, now);
	} else if (state->retry_at != NEVER) {
		dispatch_again_in(cpu, max(state->retry_at, now + MIN_SLICE) - now);
	}
	return 0;
}

/*
 * When an idle CPU takes a task from a queue, Linux 7.3 skips the clock update at which that task
 * would stop. Its time since the last tick would go to whatever runs next, in cpu.stat and in our
 * charges, so it could exceed its limit unseen. This kick uses up the skip, and the task runs on.
 */
static __always_inline void keep_clock_running(s32 cpu)
{
	if (will_skip_clock_update())
		scx_bpf_kick_cpu(cpu, 0);
}

/* Returns the time. If `prev` has just gone to sleep, the clock was read for that a moment ago. */
static __always_inline u64 dispatch_time(struct cpu_state *state, const struct task_struct *prev)
{
	u64 slept_at = state->slept_at;

	state->slept_at = 0;
	return slept_at && prev && prev->pid == state->pid ? slept_at : bpf_ktime_get_ns();
}

/* Finds a rescue for the CPU, and returns whether there was one. A spare CPU has no other work. */
global bool take_any_rescue(s32 cpu, bool is_spare, u64 now)
{
	struct cpu_state *state = cpu_state(cpu);
	u32 here = cpu_spec(cpu)->domain, there = (state->kicked_for - 1) / MAX_ENTITIES;

	if (is_spare ? state->rescue_at : rescue_is_due(state, now)) {
		if (take_rescue(cpu, now))
			return true;
	}
	/* An overrun does not delay a task that the CPU was kicked for. */
	if (!is_spare && (!is_shared(cpu) || state->kicked_for || state->rescue_clock > now))
		return false;
	if (!take_overrun(here, cpu, is_spare) &&
	    !(there < nr_domains && there != here && take_overrun(there, cpu, is_spare)))
		return false;
	state->rescue_began = now;
	return true;
}

/*
 * Returns false if no rescue can be waiting for the CPU, which is the usual case. Some `background`
 * task has nearly always just woken, and a thread that sleeps at a barrier should not pay for that.
 */
static __always_inline bool may_have_rescue(s32 cpu)
{
	const volatile u64 *summary = domain_state(cpu_spec(cpu)->domain)->list_summary;
	const struct cpu_state *state = cpu_state(cpu);

	return (state->rescue_at | state->kicked_for | summary[KERNEL_LIST(INTERRUPTED)]) ||
	       (summary[KERNEL_LIST(WOKEN)] && !has_claim(cpu));
}

/* Decides what the CPU runs next. `prev` is the task that it has been running, if any. */
static __always_inline void dispatch(s32 cpu, struct task_struct *prev)
{
	struct cpu_state *state = cpu_state(cpu);
	bool runnable = prev && (prev->scx.flags & SCX_TASK_QUEUED);
	struct task_state *task = prev && runnable ? ensure_task_state(prev) : NULL;
	u64 now = dispatch_time(state, prev);
	int outcome = NOTHING;

	if (!runnable && continue_turn(cpu, now))
		return;
	/*
	 * Whether an overrun must go on is known only once its task is off the CPU. So the CPU goes
	 * idle without saying so, and temper_update_idle() makes it dispatch again.
	 */
	if (task && task->running_rescue >= OVERRUNS_LIMIT && !stays_in_local_dsq(prev))
		return;
	if (state->kicked_for || state->awaits_task)
		publish_priority(cpu, PRIORITY_NONE);
	else if (published_priority(state) == PRIORITY_IDLE && !withdraw_priority(cpu))
		return;

	state->now = now;
	state->dispatches++;
	state->retry_at = NEVER;
	state->has_picked = state->has_missed = state->interrupted = state->awaits_task = false;
	state->arrivals_seen = READ_ONCE(domain_state(cpu_spec(cpu)->domain)->arrivals);
	if (prev && task) {
		if (!is_per_cpu_kthread(prev))
			account(prev, task, cpu);
		refresh_task(prev, task);
		if (!is_per_cpu_kthread(prev))
			recount_runnable(prev, task);
		/* Such a task takes every other turn, or every turn if it is alone. */
		if (skips_queues(prev))
			task = NULL;
		else
			runnable = false;
		/* The kernel moves a task when its affinity changes, but not when we narrow it. */
		if (task && task->is_narrowed && !affinity_has(task, cpu))
			task = NULL;
	}
	end_turn(state);

	charge_rescue(state, now);
	if (sweep_is_on_owned_cpu.value && is_shared(cpu) &&
	    clear_bits(&sweep_is_on_owned_cpu.value, 1))
		start_timer(SWEEP_TIMER, SWEEP_PERIOD);
	if (may_have_rescue(cpu) && take_any_rescue(cpu, false, now))
		outcome = TOOK_ANOTHER;
	else if (task || state->cpu_queue_length || may_have_work(cpu))
		outcome = choose(cpu, task);
	state->dispatched_at = now;

	if (outcome == KEPT_CURRENT && prev && task) {
		if (!has_better_cpu(task, cpu, now)) {
			pass_on_kick(state);
			start_slice(prev, task, cpu, now);
			return;
		}
		task->note.is_moving = true;
		state->has_picked = false;
		release_quota(state);
		outcome = choose(cpu, NULL);
	}
	if (outcome == NOTHING && !(may_have_rescue(cpu) && take_any_rescue(cpu, true, now))) {
		if (!prev || !runnable) {
			go_idle(cpu, now);
			return;
		}
		set_slice(prev, SLICE);
	}
	if (!prev)
		keep_clock_running(cpu);
	pass_on_kick(state);
}

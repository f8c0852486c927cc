/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Giving a CPU its next task, and starting that task's slice. */
#pragma once

#include "arbiter.h"
#include "rescue.h"
#include "search.h"
#include "tally.h"

/* A lane's reach can be wrong; this many misses end a dispatch. */
#define MAX_MISSES 16
#define MIN_ALARM (100 * US)

global int start_slice(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull,
		       s32 cpu, u64 now)
{
	u32 group = task->group, tier = group_spec(group)->tier;
	u32 before = shown_rank(cpu_state(cpu)), rank = rank_on(group, cpu, now);
	struct candidate *best = &cpu_state(cpu)->best;

	if (rank == RANK_NONE)
		rank = RANK_SURPLUS + tier;
	cpu_state(cpu)->group = group;
	cpu_state(cpu)->class = task->class;
	task->rank = rank;
	task->yielded = false;
	task->rescued = task->overdue;
	if (task->overdue) {
		struct group_stats *stats = stats_of(group);
		u64 slice = rescue_slice(cpu, now);

		task->overdue = false;
		task->slice_end = now + slice;
		p->scx.slice = slice;
		set_alarm(cpu, slice);
		if (stats)
			__sync_fetch_and_add(&stats->rescues, 1);
		return 0;
	}

	/* A task that a kernel thread interrupted only finishes its slice. */
	if (task->slice_end <= now)
		task->slice_end = now + SLICE;
	p->scx.slice = task->slice_end - now;
	/* At its own rank, the request that kept it waiting would take the CPU straight back. */
	if (best->is_passed_over && best->group == group && rank < RANK_NORMAL_FLOOR)
		rank = RANK_REQUEST;
	best->is_passed_over = false;
	show(cpu, rank);
	set_guard(cpu, owns(group, cpu) ? is_lent(cpu) : may_spread(group, rank, task->is_hot));
	if (rank > before)
		recheck_arrivals(cpu);
	/* The guard went up after this task was picked, and saw nobody to send away. */
	if (is_scavenger(tier) && rank != RANK_LOW_FLOOR && task->home != NO_CPU &&
	    sibling_guards(cpu))
		scx_bpf_kick_cpu(cpu, SCX_KICK_PREEMPT);
	return 0;
}

/*
 * An inbox holds threads on their way to a better CPU, and visitors: tasks whose affinity
 * leaves them nothing but other containers' cores.
 */
global bool take_from_inbox(s32 cpu)
{
	struct cpu_state *state = cpu_state(cpu);
	bool owner_waits = state->best.rank != RANK_NONE && owns(state->best.group, cpu);
	struct task_struct *p;

	for_each_queued(p, it, INBOX(cpu)) {
		struct task_state *task = task_state(p);

		if (task && !is_dying(p) && !owns(task->group, cpu)) {
			bool throttled = rank_on(task->group, cpu, state->now) == RANK_NONE;

			if (throttled)
				note_release(state, task->group);
			if (throttled || (owner_waits && state->visitor_clock > state->now)) {
				if (!is_overdue(task, state->now))
					continue;
				task->overdue = true;
			}
		}
		if (dsq_move(&it, p, SCX_DSQ_LOCAL))
			return true;
	}
	return false;
}

/* Whether the running task is still ahead of the first of its group that waits. */
global bool is_ahead_of_lane(struct task_state *task __arg_nonnull, u32 lane, s32 cpu)
{
	struct lane *own = lane_at(lane);
	struct task_struct *first;

	/* Whichever of them runs. */
	if (own)
		own->served_at = cpu_state(cpu)->now;
	if (task->yielded)
		return false;
	for_each_queued(first, it, lane) {
		if (task->seat == cpu + 1)
			return !lends_seat(task, first, cpu_state(cpu)->now);
		if ((s64)(first->scx.dsq_vtime - lane_key(task, false)) <= 0)
			return false;
		break;
	}
	advance(&group_state(task->group)->task_clock, task->vtime);
	return true;
}

/* Tasks that waited for a limit become runnable together, and nothing else tells the idle CPUs. */
static __always_inline void wake_helper(const struct lane *lane, u32 group, u32 domain)
{
	u64 idle = domain_state(domain)->running[RANK_IDLE];

	if (!idle || lane_length(lane) < 2)
		return;
	for_each_bit(index, idle & open_to(domain, group_spec(group)->tier)) {
		s32 cpu = cpu_at(domain, index);

		if (lane_reaches(lane, cpu)) {
			scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
			return;
		}
	}
}

global bool take_best(s32 cpu)
{
	const struct cpu_state *state = cpu_state(cpu);
	u32 number = lane_number(state->best.group, state->best.domain);
	struct lane *lane = lane_at(number);

	if (!lane)
		return false;
	if (!dsq_take(number)) {
		lane->refused_by = dispatch_id(cpu);
		return false;
	}
	lane->refused_by = 0;
	lane->served_at = state->now;
	record_win(state);
	wake_helper(lane, state->best.group, state->best.domain);
	return true;
}

enum outcome { NOTHING, TOOK_ANOTHER, KEPT_CURRENT };

/* `task` is the running task's state, if that could go on. */
global int choose(s32 cpu, struct task_state *task)
{
	struct cpu_state *state = cpu_state(cpu);
	const struct candidate *best = &state->best;

	for_range(misses, MAX_MISSES) {
		/* A running visitor is outside the fence, so it queues again behind the others. */
		arbitrate(cpu, task ? task->group + 1 : 0);
		if (state->inbox_length && take_from_inbox(cpu))
			return TOOK_ANOTHER;
		if (best->rank == RANK_NONE)
			return NOTHING;
		if (task &&
		    (best->is_current ||
		     (best->group == task->group &&
		      is_ahead_of_lane(task, lane_number(best->group, best->domain), cpu)))) {
			record_win(state);
			return KEPT_CURRENT;
		}
		if (take_best(cpu))
			return TOOK_ANOTHER;
	}
	state->next_release = state->now + SLICE;
	if (task && fence_admits(task->group, cpu) &&
	    rank_on(task->group, cpu, state->now) != RANK_NONE)
		return KEPT_CURRENT;
	return NOTHING;
}

static __always_inline void dispatch(s32 cpu, struct task_struct *prev)
{
	struct cpu_state *state = cpu_state(cpu);
	bool runnable = prev && (prev->scx.flags & SCX_TASK_QUEUED);
	struct task_state *task = prev && runnable ? task_state(prev) : NULL;
	u64 now = bpf_ktime_get_ns();
	int outcome;

	state->now = now;
	state->dispatches++;
	state->next_release = -1;
	state->arrivals_seen = READ_ONCE(domain_state(cpu_spec(cpu)->domain)->arrivals);
	if (prev && task) {
		task->slice_end = 0;
		if (!is_per_cpu_kthread(prev))
			settle(prev, task, cpu);
		refresh(prev, task);
		/* It needs no rank: it takes every other turn, or every turn if it is alone. */
		if (skips_queues(prev))
			task = NULL;
		else
			runnable = false;
	}

	charge_rescue(state, now);
	if (sweep_due && is_shared(cpu) && clear_bits(&sweep_due, 1))
		sweep(cpu, now);
	if (rescue_is_due(state, now) && take_rescue(cpu, now))
		return;

	outcome = choose(cpu, task);
	if (outcome == KEPT_CURRENT && prev && task) {
		if (!has_better_cpu(prev, task, cpu, now)) {
			state->summoned = 0;
			start_slice(prev, task, cpu, now);
			return;
		}
		outcome = choose(cpu, NULL);
	}
	state->summoned = 0;
	if (outcome != NOTHING || (state->rescue_at && take_rescue(cpu, now)))
		return;
	if (prev && runnable) {
		prev->scx.slice = SLICE;
		return;
	}

	if (state->next_release != (u64)-1) {
		u64 ahead = now + foresight(cpu, now);

		set_alarm(cpu, min(max(state->next_release, ahead + MIN_ALARM) - ahead, SECOND));
	}
	show_idle(cpu);
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Lanes: where a task waits when it finds no CPU. */
#pragma once

#include "role.h"

static __always_inline u32 lane_number(u32 group, u32 domain)
{
	return domain * MAX_GROUPS + group;
}

static __always_inline struct lane *lane_at(u32 number)
{
	return bpf_map_lookup_elem(&lanes, &number);
}

static __always_inline u32 lane_length(const struct lane *lane)
{
	return (u32)READ_ONCE(lane->waiting);
}

/* False means that none of its tasks may run there. True is only likely. */
static __always_inline bool lane_reaches(const struct lane *lane, s32 cpu)
{
	return (READ_ONCE(lane->waiting) >> 32) & reach_bit(cpu);
}

static __always_inline u64 *backlog_word(u32 domain, u32 tier, u32 word)
{
	return &domain_state(domain)->backlog[within(tier * GROUP_WORDS + word, 8 * GROUP_WORDS)];
}

static __always_inline u32 nr_backlog_words(void)
{
	return (nr_groups + 63) / 64;
}

static __always_inline void list_lane(u32 group, u32 domain)
{
	set_bits(backlog_word(domain, group_spec(group)->tier, group / 64), BIT(group));
}

/* Drops a lane that is empty or has changed tier, without losing a task that joins meanwhile. */
static __always_inline void unlist_lane(const struct lane *lane, u32 group, u32 domain, u32 tier)
{
	clear_bits(backlog_word(domain, tier, group / 64), BIT(group));
	if (lane_length(lane))
		list_lane(group, domain);
}

/* Or an inbox. */
static __always_inline void leave_lane(struct task_state *task)
{
	struct lane *lane = task->lane ? lane_at(task->lane - 1) : NULL;
	u64 left;

	if (task->inbox)
		__sync_fetch_and_sub(&cpu_state(task->inbox - 1)->inbox_length, 1);
	task->lane = task->inbox = 0;
	if (!lane)
		return;
	left = atomic_add(&lane->waiting, -1) - 1;
	if (!(u32)left)
		(void)compare_and_swap(&lane->waiting, left, 0);
}

static __always_inline void join_lane(struct task_struct *p, struct task_state *task, u32 domain,
				      bool waking, u64 now)
{
	u32 number = lane_number(task->group, domain);
	struct lane *lane = lane_at(number);

	if (!lane) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return;
	}
	if (!(u32)atomic_add(&lane->waiting, 1))
		lane->filled_at = lane->served_at = now;
	set_bits(&lane->waiting, (u64)task->reach << 32);
	list_lane(task->group, domain);
	task->lane = number + 1;
	task_vtime(p, task);
	dsq_sort_in(p, number, SLICE, lane_key(task, waking));
}

/* Only that CPU can take the task from there. */
static __always_inline void join_inbox(struct task_struct *p, struct task_state *task, s32 cpu)
{
	atomic_add(&cpu_state(cpu)->inbox_length, 1);
	task->inbox = cpu + 1;
	dsq_append(p, INBOX(cpu), SLICE, 0);
}

/* Queues are never destroyed: a slot's next tenant inherits them. */
static __always_inline s32 create_lanes(u32 from_group, u32 to_group)
{
	s32 error = 0;

	for_range(i, (to_group - from_group) * nr_domains) {
		u32 number = lane_number(from_group + i / nr_domains, i % nr_domains);

		error = scx_bpf_create_dsq(number, -1);
		if (error)
			break;
	}
	return error;
}

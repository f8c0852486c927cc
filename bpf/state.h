/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the scheduler keeps for itself: per task, group, lane, CPU and domain. */
#pragma once

#include "idioms.h"
#include "interface.h"

/* Ends at the first tick after this, unless a timer is set. */
#define SLICE (3 * MS)
#define NO_CPU (-1)

/* Who runs first. Lower wins. */
enum rank {
	/* Plus the tier: within its request. */
	RANK_REQUEST = 0,
	RANK_NORMAL_FLOOR = RANK_REQUEST + TIER_LOW,
	RANK_LOW_FLOOR,
	/* Plus the tier. */
	RANK_SURPLUS,
	RANK_IDLE = RANK_SURPLUS + NR_TIERS,
	/* Of a group: it may not run here now. Of a CPU: it is not ours to take. */
	RANK_NONE,
};

struct task_state {
	/* First, because user space reads it. */
	struct tally tally;
	struct tally reported;
	u64 reported_at;

	u64 cgroup_id;
	/* Its affinity, as domains and as a lane's reach. */
	u64 domains;
	u32 reach;
	/* A CPU that both its affinity and the fence allow. */
	s32 home;
	u32 generation;
	u32 group;
	/* A domain next to its group's devices, plus one. */
	u32 near;
	/* Its role, with a seat only if it may sit there. */
	s32 class;
	u32 seat;
	/* Plus one. */
	s32 last_cpu;

	u64 vtime;
	u64 billed_runtime;
	u64 queued_at;
	u64 running_since;
	u64 slice_end;
	/* Where it is counted, plus one; 0 for nowhere. */
	u32 lane;
	u32 inbox;
	u32 runnable_in;
	/* CPU time, halved by each sleep. */
	u32 heat;
	/* As it was last counted. */
	bool is_hot;
	u8 rank;
	/* Slices in a row at whose end it had a better CPU. */
	u8 restless;
	/* Its next slice, and its current one, is a rescue. */
	bool overdue;
	bool rescued;
	bool yielded;
	/* Its waker is of its own group and about to sleep, which will free a CPU. */
	bool is_handed_over;
};

#define cache_aligned __attribute__((aligned(64)))

struct group_state {
	u64 request_clock;
	u64 limit_clock;
	u64 vtime;
	/* The virtual time that its threads have reached. */
	u64 task_clock;
	/* Recent CPU time, as of `usage_epoch`. */
	u64 usage;
	u64 usage_epoch;
	/* Kept only for groups that may spread. */
	u32 nr_runnable;
	u32 nr_hot;
	/* The last periods of its limit that were counted. */
	u64 active_period;
	u64 throttled_period;
} cache_aligned;

/* One group's waiting tasks in one domain. */
struct lane {
	/* Low half: how many. High half: their affinities, folded. One word, to change together. */
	u64 waiting;
	u64 filled_at;
	u64 served_at;
	/* The dispatch that found nothing in it to run, until one does. The sweep sets it too. */
	u64 refused_by;
};

struct candidate {
	u64 key;
	u64 served_at;
	u32 rank;
	u32 group;
	u32 domain;
	bool is_current;
	bool is_passed_over;
};

struct cpu_state {
	/* The dispatch in progress. */
	struct candidate best;
	u64 now;
	u64 dispatches;
	u64 next_release;
	u64 arrivals_seen;
	/* By tier: the one account seen, plus one, or -1 for several. */
	u32 rivals[8];
	u32 cursors[8];
	/* The group that this CPU was kicked for, plus one. */
	u32 summoned;
	/* The current task guards its core, and could go on. */
	bool keeps_core;

	/* RANK_NONE less the rank that its domain shows, so that zero means none. */
	u32 shown;
	/* Of the task that it last started. */
	u32 group;
	s32 class;
	bool interrupted;
	u64 inbox_length;
	u64 visitor_clock;
	u64 last_departure;
	u64 rescue_at;
	u64 rescue_gap;
	/* When the running rescue was dispatched, and the budget that rescues draw on. */
	u64 rescue_began;
	u64 rescue_clock;
} cache_aligned;

#define GROUP_WORDS (MAX_GROUPS / 64)

struct domain_state {
	/* Which CPUs run at each rank. Clearing a CPU's bit reserves it. */
	u64 running[16];
	/* CPUs whose task wants `low` and `background` off its core. */
	u64 guarded;
	/* Counts tasks that found no CPU. */
	u64 arrivals;
	u64 floor_clock[2];
	/* Groups whose lane may hold tasks, by tier. */
	u64 backlog[8 * GROUP_WORDS] cache_aligned;
};

struct alarm {
	struct bpf_timer timer;
};

/* A section of its own keeps this out of user space's view of the interface. */
#define internal SEC(".bss.internal") __attribute__((visibility("hidden")))

internal struct group_state groups[MAX_GROUPS];
internal struct cpu_state cpus[MAX_CPUS];
internal struct domain_state domains[MAX_DOMAINS];
internal u64 tier_clocks[8] cache_aligned;
internal u64 sweep_due cache_aligned;

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct task_state);
} tasks SEC(".maps");

/* User space sizes this to MAX_GROUPS for each domain. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_GROUPS);
	__type(key, u32);
	__type(value, struct lane);
} lanes SEC(".maps");

/* One for each CPU, then the sweep's. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_CPUS + 1);
	__type(key, u32);
	__type(value, struct alarm);
} alarms SEC(".maps");

#define cpu_spec(cpu) (&cpu_specs[within(cpu, MAX_CPUS)])
#define cpu_state(cpu) (&cpus[within(cpu, MAX_CPUS)])
#define domain_spec(domain) (&domain_specs[within(domain, MAX_DOMAINS)])
#define domain_state(domain) (&domains[within(domain, MAX_DOMAINS)])
#define group_spec(group) (&group_specs[within(group, MAX_GROUPS)])
#define group_state(group) (&groups[within(group, MAX_GROUPS)])

/* A lane's number is also its queue's id. Each CPU has two more queues. */
#define RESCUE_QUEUE(cpu) ((1ULL << 32) | (u32)(cpu))
#define INBOX(cpu) ((2ULL << 32) | (u32)(cpu))

static __always_inline struct task_state *task_state(struct task_struct *p)
{
	return bpf_task_storage_get(&tasks, p, NULL, 0);
}

static __always_inline struct group_stats *stats_of(u32 group)
{
	return bpf_map_lookup_elem(&group_stats, &group);
}

static __always_inline s32 cpu_at(u32 domain, u32 index)
{
	return domain_spec(domain)->cpus[within(index, DOMAIN_CPUS)];
}

static __always_inline u32 nth_nearest(u32 domain, u32 n)
{
	return domain_spec(domain)->nearest[within(n, MAX_DOMAINS)];
}

static __always_inline bool is_scavenger(u32 tier)
{
	return tier >= TIER_LOW;
}

static __always_inline bool owns(u32 group, s32 cpu)
{
	return group != SYSTEM_GROUP && cpu_spec(cpu)->owner == group;
}

static __always_inline bool is_shared(s32 cpu)
{
	return cpu_spec(cpu)->owner == SYSTEM_GROUP;
}

static __always_inline bool is_lent(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return domain_spec(spec->domain)->lent & BIT(spec->index);
}

static __always_inline bool fence_admits(u32 group, s32 cpu)
{
	if (is_shared(cpu))
		return cpu_spec(cpu)->online;
	return owns(group, cpu) || (is_scavenger(group_spec(group)->tier) && is_lent(cpu));
}

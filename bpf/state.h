/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the scheduler keeps for itself about each task, entity, queue, CPU and domain. */
#pragma once

#include "interface.h"
#include "primitives.h"

/* A CPU serves one entity for this long. The kernel notices the end at the next tick. */
#define SLICE (3 * MS)
/* A shorter slice needs a timer, and below this the timer would cost more than the task gets. */
#define MIN_SLICE (100 * US)
#define NEVER (-1ULL)
#define NO_CPU (-1)
#define NO_ENTITY MAX_ENTITIES

/* The order in which entities get a CPU. The lowest number runs first. */
enum priority {
	/* An entity that is within its request has this priority plus its tier. */
	PRIORITY_REQUEST = 0,
	PRIORITY_NORMAL_FLOOR = PRIORITY_REQUEST + TIER_LOW,
	PRIORITY_LOW_FLOOR,
	/* An entity that has had all that it was promised has this priority plus its tier. */
	PRIORITY_SURPLUS,
	PRIORITY_IDLE = PRIORITY_SURPLUS + NR_TIERS,
	/*
	 * An entity with this priority is throttled. A CPU with it runs something that we cannot
	 * preempt.
	 */
	PRIORITY_NONE,
};

/* Where a task that waits for a CPU will go on. */
enum kernel_state {
	IN_USER_MODE,
	/* It has woken from an interruptible sleep. */
	WOKEN,
	/* It was preempted inside the kernel, or has woken from an uninterruptible sleep. */
	INTERRUPTED,
};

/* Why a task gets a very short slice that its priority does not give it. */
enum rescue { NO_RESCUE, IS_OVERDUE, OVERRUNS_LIMIT, OVERRUNS_FLOOR };

/* What select_cpu or a dispatch has found out about a task, for the enqueue that follows. */
struct enqueue_note {
	/* A CPU that was reserved for it, plus one. */
	u32 reserved_cpu;
	bool found_no_cpu;
	/* Its waker is of its own entity and is about to sleep, which will free a CPU. */
	bool waker_will_sleep;
	/* Its waker keeps sending it work, which is cheaper to take in batches. */
	bool waits_for_batch;
	/* It should queue for that CPU, and look for no other. */
	bool stays_with_waker;
	/* It gave up its CPU because there is a better one. */
	bool is_moving;
	/* It was preempted, and should wait a moment for a CPU of the same NUMA node. */
	bool keeps_node;
};

struct task_state {
	/* This comes first, because user space reads it. */
	struct thread_counters counters;
	/* How much of that has been added to the entity's counters, and when. */
	struct thread_counters reported;
	u64 reported_at;

	/* The entity is looked up again when either of these two changes. */
	u64 cgroup_id;
	u32 generation;
	u32 entity;
	u32 weighted_cgroup;
	/* A CPU that both its affinity and the fence allow. A pinned outsider has NO_CPU. */
	s32 fallback_cpu;
	/* A domain next to its entity's devices, plus one. */
	u32 near;
	/* Its role. It has a dedicated CPU, plus one, only if it may run there. */
	s32 class;
	u32 dedicated_cpu;
	u64 gpu_domains;
	/* The CPU that it last ran on, plus one. */
	s32 last_cpu;

	/*
	 * The entity queue, the CPU queue and the entity that count it: each plus one, or 0 for
	 * none.
	 */
	u32 queue;
	u32 cpu_queue;
	u32 runnable_in;

	/* The cgroup that counts it as runnable, and with what weight of its own. */
	u32 weighed_in;
	u32 counted_weight;
	/* Its weight among the threads of its account. */
	u32 weight;

	u64 vtime;
	u64 charged_runtime;
	u64 runtime_at_start;
	u64 queued_at;
	u64 running_since;
	u64 slept_at;

	/* These describe its recent behaviour; task.h says how. */
	u64 runtime_at_wakeup;
	u32 longest_run;
	u32 recent_runtime;
	bool is_asleep;
	bool is_hot;
	bool sleeps_briefly;

	/* The priority that its current slice is charged at. */
	u8 priority;
	/* The number of slices in a row at whose end it had a better CPU. */
	u8 misplaced_slices;
	/* Its `enum kernel_state`, and the one that its queue counts it as. */
	u8 kernel_state;
	u8 counted_as;
	/* The `enum rescue` of its next slice, and of its current one. */
	u8 rescue;
	u8 running_rescue;
	bool yielded;
	/* It was sent straight to a busy CPU, where it starts a turn of its own. */
	bool preempts;
	/* `allowed` is less than the affinity that the kernel has for it. */
	bool is_narrowed;
	struct enqueue_note note;

	/*
	 * Its affinity: the domains that it touches, and the CPUs in each. No domains means unread.
	 */
	u64 domains;
	u64 allowed[MAX_DOMAINS];
};

/* Fields that different CPUs write get cache lines of their own. */
#define cache_aligned __attribute__((aligned(64)))

struct entity_state {
	/* budget.h explains these clocks. */
	u64 request_clock;
	u64 limit_clock;
	u64 overrun_clock;
	/* What the slices now running are expected to add to `limit_clock`. */
	u64 limit_reserved;
	u64 vtime;
	/* Its recent CPU time, as of `usage_epoch`. */
	u64 usage;
	u64 usage_epoch;
	/* The last periods of its limit that were counted in its statistics. */
	u64 active_period;
	u64 throttled_period;

	/* The fields below change at wake-ups, and those above only every 200 µs of CPU time. */

	/* The virtual time that the threads of its account have reached. */
	u64 task_clock cache_aligned;
	/*
	 * Where its tasks may be waiting. This is kept only if it has a limit or may claim cores.
	 */
	u64 queued_domains;
	/* These two are kept only for accounts that may claim cores. */
	u32 nr_runnable;
	u32 nr_hot;
} cache_aligned;

/* The bookkeeping for one entity's waiting tasks in one domain. The tasks are in a kernel DSQ. */
struct queue {
	/*
	 * The low half of each word counts the tasks. The high half is the union of their
	 * affinities: over this domain's CPUs in the first, and over domains in the second. Sharing
	 * a word lets the last task to leave reset the union without losing one that joins
	 * meanwhile.
	 */
	u64 cpus;
	u64 domains;
	/* How many of the tasks are WOKEN, and how many INTERRUPTED. overrun.h keeps these. */
	u32 nr_in_kernel[2];
	u64 filled_at;
	u64 joined_at;
	u64 served_at;
	/* While it is listed as throttled, when to look at it next. */
	u64 review_at;
	/* The last dispatch that found nothing here that it could run, until that changes. */
	u32 missed_by;
	/* For a moment after it was filled, CPUs of other NUMA nodes leave it alone. */
	bool keeps_node;
};
_Static_assert(sizeof(struct queue) == 64, "a queue should fill one cache line");

/* A queue, or the running task, that a dispatch considers. */
struct candidate {
	/* This orders candidates of one priority, and the lowest wins. */
	u64 key;
	/* The queue key of its first thread, which orders the entities of one account. */
	u64 thread_key;
	u64 served_at;
	u32 priority;
	u32 entity;
	u32 domain;
	bool is_current;
	bool has_waited_long;
	/* It would move a task between NUMA nodes just to even out shares. */
	bool changes_node;
};

struct cpu_state {
	/* The dispatch in progress, which only this CPU touches. */
	struct candidate best;
	u64 dispatches;
	/*
	 * When it should look again, if it goes idle, at a task that this dispatch could not take.
	 */
	u64 retry_at;
	u64 arrivals_seen;
	/* For each tier, the one account that was seen, plus one, or -1 for several. */
	u32 accounts_seen[8];
	/* The running task has claimed its core, and could go on running. */
	bool defends_claim;
	/* The next task to start is from `best`, which has its priority. */
	bool has_picked;
	/* It has tried a queue that held nothing for it. */
	bool has_missed;
	/* Tidying the lists has hidden some queue from other CPUs for a moment. */
	bool has_hidden_work;
	/* It has gone idle without saying so, because a waker has reserved it. */
	bool awaits_task;
	/* It has queued a task that was already runnable, since it last went idle. */
	bool has_requeued;
	/* The limit that this CPU has reserved a slice of, and by how much. */
	u32 reserved_limit;
	u64 reserved_amount;
	u64 turn_length;
	u32 turn_priority;
	u64 outsider_clock;
	/* When the running rescue was dispatched, and the budget that rescues draw on. */
	u64 rescue_began;
	u64 rescue_clock;
	/* When the frequency governor last heard of this CPU. */
	u64 governor_called_at;
	/* When it last dispatched. Unlike `now`, a turn that begins does not move this. */
	u64 dispatched_at;
	/* When its task went to sleep, until the next dispatch or task. */
	u64 slept_at;

	/* Other CPUs read or write the fields below. */

	/* When it last dispatched or began a turn. */
	u64 now cache_aligned;
	/* Whether it is serving `entity`, and until when. Preempting it sets the end to 0. */
	u64 turn_end;
	bool in_turn;
	/* These describe the task that it last started, other than a per-CPU kernel thread. */
	bool is_running;
	u32 longest_run;
	u32 entity;
	s32 pid;
	s32 class;
	u32 weight;
	/*
	 * How many threads of its entity that task has woken through pipes or sockets since it
	 * started.
	 */
	u32 sync_wakeups;
	/* A per-CPU kernel thread has preempted that task. */
	bool interrupted;
	/* A thread of the same entity waits in the local DSQ to take over from it. */
	bool has_successor;
	/* PRIORITY_NONE less the priority that it has published, so that zero means none. */
	u32 published;
	/* The queue that it was kicked for, plus one. */
	u32 kicked_for;
	/* If its thread sleeps, the claim on its core lasts until this time. */
	u64 claimed_until;
	/* Until this time, a task is on its way to preempt it from the local DSQ. */
	u64 preemptor_until;
	u64 cpu_queue_length;
	/* When a thread last left this core for a better one. Only its first CPU's is used. */
	u64 last_departure;
	u64 rescue_at;
	u64 rescue_gap;
} cache_aligned;

#define ENTITY_WORDS (MAX_ENTITIES / 64)
/* A domain lists its non-empty queues by tier. Those that a limit holds back are in this list. */
#define THROTTLED_LIST NR_TIERS
#define NR_LISTS (NR_TIERS + 1)
/* A queue with tasks in that `enum kernel_state` is in this list too. overrun.h keeps them. */
#define KERNEL_LIST(state) (THROTTLED_LIST + (state))

/* The budgets of a tier's floor in one domain. */
struct floor {
	u64 clock;
	u64 overrun_clock;
};

struct domain_state {
	/* Which CPUs run at each priority. A waker reserves a CPU by clearing its bit. */
	u64 running[16];
	/* The CPUs whose thread keeps `low` and `background` off the rest of its core. */
	u64 claimed;
	struct floor floors[2] cache_aligned;
	/* A tier above `normal` has lately run beyond its request, which counts until this time. */
	u64 normal_is_held_until;
	/* When its timer fires next, or 0. */
	u64 timer_at;
	/* When its busy CPUs may next take a task from another NUMA node to even out shares. */
	u64 next_node_change;
	/* A CPU has had to leave one of its queues for later, and may be idle. */
	bool has_deferred_work;
	/* Where the next scan of each list starts. */
	u32 cursors[8];
	/* This is raised whenever a queue gains work that a dispatch in progress could overlook. */
	u64 arrivals cache_aligned;
	/* For each list, which pairs of its words are not empty. */
	u64 list_summary[8] cache_aligned;
	/* For each list, a bit for each entity. */
	u64 lists[8 * ENTITY_WORDS];
};

/* Sets of domains, which spare a search from visiting each one. domain.h keeps them. */
enum hint {
	HAS_IDLE_CPU,
	HAS_IDLE_CORE,
	RUNS_LOW_TIERS,
	HAS_UPPER_TIERS_WAITING,
	HAS_LOW_TIERS_WAITING,
};

struct cgroup_load {
	/*
	 * The low half is the sum of the weights of its runnable threads and children. The high
	 * half is what it has added to its parent's sum.
	 */
	u64 word;
	/* A root counts the runnable threads of its whole tree. */
	u64 nr_threads;
} cache_aligned;

/* The unbound kernel thread that blocked last, which counts until it wakes or until that time. */
struct blocked_kthread {
	u64 until;
	s32 pid;
} cache_aligned;

struct lone_word {
	u64 value;
} cache_aligned;

struct timer {
	struct bpf_timer timer;
};

/*
 * A section of its own keeps these variables out of user space's view of the interface. The loader
 * makes this map and `queues` mappable, because only then does the kernel align their data.
 */
#define internal SEC(".bss.internal") __attribute__((visibility("hidden")))

internal struct entity_state entities[MAX_ENTITIES];
internal struct cpu_state cpus[MAX_CPUS];
internal struct domain_state domains[MAX_DOMAINS];
internal struct lone_word hints[8];
internal struct lone_word tier_clocks[8];
internal struct blocked_kthread blocked_kthread;
internal struct lone_word sweep_is_on_owned_cpu;
internal struct cgroup_load cgroup_loads[MAX_WEIGHTED_CGROUPS];

struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct task_state);
} tasks SEC(".maps");

/* User space sizes this to MAX_ENTITIES for each domain. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_ENTITIES);
	__type(key, u32);
	__type(value, struct queue);
} queues SEC(".maps");

#define CPU_TIMER(cpu) (cpu)
#define DOMAIN_TIMER(domain) (MAX_CPUS + (domain))
#define SWEEP_TIMER (MAX_CPUS + MAX_DOMAINS)

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, SWEEP_TIMER + 1);
	__type(key, u32);
	__type(value, struct timer);
} timers SEC(".maps");

#define cpu_spec(cpu) element_of(cpu_specs, cpu)
#define cpu_state(cpu) element_of(cpus, cpu)
#define domain_spec(domain) element_of(domain_specs, domain)
#define domain_state(domain) element_of(domains, domain)
#define entity_spec(entity) element_of(entity_specs, entity)
#define entity_state(entity) element_of(entities, entity)
#define cgroup_weight(cgroup) element_of(cgroup_weights, cgroup)
#define cgroup_load(cgroup) element_of(cgroup_loads, cgroup)
#define account_state(entity) entity_state(entity_spec(entity)->account)
#define tier_clock(tier) (&tier_clocks[within(tier, 8)].value)

/* An entity queue's number is also the id of its DSQ. Each CPU has two DSQs besides. */
#define RESCUE_QUEUE(cpu) ((1ULL << 32) | (u32)(cpu))
#define CPU_QUEUE(cpu) ((2ULL << 32) | (u32)(cpu))

static __always_inline struct task_state *task_state(struct task_struct *p)
{
	return bpf_task_storage_get(&tasks, p, NULL, 0);
}

static __always_inline struct entity_stats *stats_of(u32 entity)
{
	return bpf_map_lookup_elem(&entity_stats, &entity);
}

/*
 * Starts a timer on this CPU, or moves it if it is already pending. From Linux 7.0 that allocates
 * memory, so it returns whether it worked.
 */
static __always_inline bool start_timer(u32 key, u64 delay)
{
	struct timer *entry = bpf_map_lookup_elem(&timers, &key);

	if (entry && !bpf_timer_start(&entry->timer, delay, BPF_F_TIMER_CPU_PIN))
		return true;
	__sync_fetch_and_add(&failed_allocations, 1);
	return false;
}

/* Returns how long a slice that only the tick ends can really last. */
static __always_inline u64 longest_slice(void)
{
	return SLICE + tick_ns;
}

/* Returns whether the tier is `low` or `background`, the two that have no request. */
static __always_inline bool is_low_tier(u32 tier)
{
	return tier >= TIER_LOW;
}

/* Returns whether the CPU is on a core that the entity's account owns. */
static __always_inline bool owns(u32 entity, s32 cpu)
{
	u32 owner = cpu_spec(cpu)->owner;

	return owner != SYSTEM_ENTITY && owner == entity_spec(entity)->account;
}

/* Returns whether the CPU has no owner. */
static __always_inline bool is_shared(s32 cpu)
{
	return cpu_spec(cpu)->owner == SYSTEM_ENTITY;
}

/* Returns whether the CPU's owner lends it while it is idle. */
static __always_inline bool is_lent(s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return domain_spec(spec->domain)->lent & spec->bit;
}

/* Returns whether the entity may run on the CPU: it is shared, the entity's own, or lent to it. */
static __always_inline bool fence_admits(u32 entity, s32 cpu)
{
	if (is_shared(cpu))
		return cpu_spec(cpu)->online;
	return owns(entity, cpu) || (is_low_tier(entity_spec(entity)->tier) && is_lent(cpu));
}

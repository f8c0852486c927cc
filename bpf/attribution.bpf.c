/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Counts, for each pair of cgroups, how long the first waited for a CPU that the second was using,
 * and how long it ran while the second was on the other CPU of its core. It goes by the kernel's
 * tracepoints, so it works under any scheduler, and it changes nothing.
 *
 * A whole wait is charged to whichever cgroup had the CPU at one random moment of it. That takes
 * one map update however many others ran, and is right on average.
 *
 * A scheduler may put two threads of one cgroup on one CPU because others have the rest. So a wait
 * behind a thread of the same cgroup is charged to whoever has another CPU that it could have used.
 *
 * src/monitor/tracer.rs loads this, and empties the map.
 */
#include "types.h"

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

char LICENSE[] SEC("license") = "Dual MIT/GPL";

enum { BPF_MAP_TYPE_HASH = 1, BPF_NOEXIST = 1, TASK_RUNNING = 0 };

enum bound {
	MAX_CPUS = 1024,
	/* Once the map has this many pairs, further causes are summed under UNLISTED. */
	MAX_PAIRS = 8192,
	/* This leaves room for those sums. */
	MAP_SIZE = MAX_PAIRS + 2048,
	HISTORY = 16,
	WAITERS = 32768,
	/* How many other CPUs are tried for a wait behind a thread of the same cgroup. */
	TRIES = 3,
};

/* No cgroup has either of these IDs. */
#define IDLE 0ULL
#define UNLISTED (~0ULL)

/* A shorter sample would miss too many waits, since it sees only those that end within it. */
#define SHORTEST_SAMPLE_NS 100000000ULL

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct kernfs_node {
	u64 id;
};

struct cgroup {
	struct kernfs_node *kn;
};

struct css_set {
	struct cgroup *dfl_cgrp;
};

struct cpumask {
	unsigned long bits[1];
};

struct task_struct {
	unsigned int __state;
	int nr_cpus_allowed;
	const struct cpumask *cpus_ptr;
	int pid;
	struct css_set *cgroups;
};
#pragma clang attribute pop

/* This came with Linux 6.3. */
bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *mask) __ksym __weak;

struct pair {
	u64 victim;
	u64 cause;
};

struct times {
	u64 wait_ns;
	u64 sibling_ns;
};

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, MAP_SIZE);
	__type(key, struct pair);
	__type(value, struct times);
} charges SEC(".maps");

struct occupant {
	u64 cgroup;
	u64 since;
};

struct traced_cpu {
	/* When this CPU joined the sample. Until then it is 0, and nothing is counted. */
	u64 began;
	/* The core's time is charged up to here. Only the lower CPU of a core uses its field. */
	u64 charged_until;
	/* The loader sets this back to 0 about once a second. */
	u64 switches;
	/* The other CPU of its core, or its own number if there is not exactly one. */
	u32 sibling;
	u32 newest;
	/* The cgroups that last had this CPU, in a ring. */
	struct occupant history[HISTORY];
	/* This fills the last cache line, so that no two CPUs write the same one. */
	u64 padding[4];
};

struct traced_cpu cpus[MAX_CPUS] __attribute__((aligned(64)));

/*
 * When each thread became runnable, by its number. Task storage would allocate memory under the run
 * queue's lock. Here, two threads that wait at once in the same slot only lose one wait.
 */
struct waiter {
	u64 since;
	u64 pid;
} waiters[WAITERS];

/* The sample ends by itself when a CPU makes more switches than this, which bounds its cost. */
u64 allowed_switches;
/* This is one more than the highest number of an online CPU. */
u64 nr_cpus;
/* This is 0 during a sample. */
u64 stopped_at;
/* The time at which catch_up() last ran, or at which the sample stopped before that. */
u64 caught_up_at;
/* The loader sets this back to 0 when it empties the map. */
u64 nr_pairs __attribute__((aligned(64)));

/* The skeleton has only the types that some variable uses. */
const volatile enum bound exported_bounds;

static __always_inline struct traced_cpu *cpu_at(u64 number)
{
	barrier_var(number);
	return &cpus[number & (MAX_CPUS - 1)];
}

static __always_inline struct occupant *occupant(struct traced_cpu *cpu, u64 age)
{
	u64 index = cpu->newest - age;

	barrier_var(index);
	return &cpu->history[index & (HISTORY - 1)];
}

static __always_inline struct waiter *waiter_of(const struct task_struct *p)
{
	u64 index = p->pid;

	barrier_var(index);
	return &waiters[index & (WAITERS - 1)];
}

static __always_inline u64 cgroup_of(const struct task_struct *p)
{
	return p->pid ? p->cgroups->dfl_cgrp->kn->id : IDLE;
}

static __always_inline struct times *times_of(u64 victim, u64 cause)
{
	struct pair pair = { victim, cause };
	struct times *times = bpf_map_lookup_elem(&charges, &pair), zero = {};

	if (times)
		return times;
	if (nr_pairs >= MAX_PAIRS && cause != victim && cause != IDLE) {
		pair.cause = UNLISTED;
		times = bpf_map_lookup_elem(&charges, &pair);
		if (times)
			return times;
	}
	if (!bpf_map_update_elem(&charges, &pair, &zero, BPF_NOEXIST))
		__sync_fetch_and_add(&nr_pairs, 1);
	return bpf_map_lookup_elem(&charges, &pair);
}

static __always_inline void charge_sibling(u64 victim, u64 cause, u64 ns)
{
	struct times *times = times_of(victim, cause);

	if (times)
		__sync_fetch_and_add(&times->sibling_ns, ns);
}

/* Charges the time since either CPU of the core last changed hands to the two that had them. */
static __always_inline void charge_core(struct traced_cpu *cpu, u32 number, u64 now)
{
	u32 sibling = cpu->sibling;

	if (sibling == number)
		return;

	struct traced_cpu *other = cpu_at(sibling), *lower = sibling < number ? other : cpu;
	u64 here = occupant(cpu, 0)->cgroup, there = occupant(other, 0)->cgroup;
	/* Siblings often switch at the same tick, and the exchange gives the time to only one. */
	u64 since = __sync_lock_test_and_set(&lower->charged_until, now);

	if (here == IDLE || there == IDLE || !since || since >= now)
		return;
	charge_sibling(here, there, now - since);
	charge_sibling(there, here, now - since);
}

static __always_inline void hand_over(struct traced_cpu *cpu, u64 cgroup, u64 now)
{
	*occupant(cpu, HISTORY - 1) = (struct occupant){ cgroup, now };
	barrier();
	cpu->newest++;
}

/* Returns who had the CPU at a random moment since then, as far back as its history goes. */
static __always_inline u64 random_occupant(struct traced_cpu *cpu, u64 since, u64 now)
{
	u64 oldest = occupant(cpu, HISTORY - 1)->since;

	if (occupant(cpu, 0)->since <= since)
		return occupant(cpu, 0)->cgroup;

	u64 span = now - (since > oldest ? since : oldest);
	u64 moment = now - (span * (bpf_get_prandom_u32() >> 16) >> 16);

	for (u32 age = 0; age < HISTORY - 1; age++)
		if (occupant(cpu, age)->since <= moment)
			return occupant(cpu, age)->cgroup;
	return occupant(cpu, HISTORY - 1)->cgroup;
}

static __always_inline bool may_run_on(const struct task_struct *p, u32 number)
{
	if (bpf_ksym_exists(bpf_cpumask_test_cpu))
		return bpf_cpumask_test_cpu(number, p->cpus_ptr);
	return p->nr_cpus_allowed >= nr_cpus;
}

/* Returns who has a random other CPU that the thread may use, or `own` if none was found. */
static __always_inline u64 occupant_elsewhere(const struct task_struct *p, u32 number, u64 own)
{
	u64 count = nr_cpus;

	for (u32 try = 0; try < TRIES && count > 1; try++) {
		u32 other = (number + 1 + bpf_get_prandom_u32() % (count - 1)) % count;
		u64 cgroup = occupant(cpu_at(other), 0)->cgroup;

		if (cgroup != own && may_run_on(p, other))
			return cgroup;
	}
	return own;
}

static __always_inline void end_wait(const struct task_struct *p, u32 number, u64 cgroup, u64 now)
{
	struct traced_cpu *cpu = cpu_at(number);
	struct waiter *waiter = waiter_of(p);
	u64 since = waiter->since;

	if (waiter->pid != p->pid || !since)
		return;
	waiter->since = 0;
	/* The thread may have been marked in an earlier sample, and have run many times since. */
	if (since < cpu->began)
		since = cpu->began;
	if (since >= now)
		return;

	u64 cause = random_occupant(cpu, since, now);

	if (cause == cgroup)
		cause = occupant_elsewhere(p, number, cgroup);

	struct times *times = times_of(cgroup, cause);

	if (times)
		__sync_fetch_and_add(&times->wait_ns, now - since);
}

static __always_inline int begin_wait(const struct task_struct *p, u64 now)
{
	*waiter_of(p) = (struct waiter){ now, p->pid };
	return 0;
}

SEC("tp_btf/sched_wakeup")
int BPF_PROG(trace_wakeup, struct task_struct *p)
{
	return stopped_at ? 0 : begin_wait(p, bpf_ktime_get_ns());
}

SEC("tp_btf/sched_wakeup_new")
int BPF_PROG(trace_fork, struct task_struct *p)
{
	return stopped_at ? 0 : begin_wait(p, bpf_ktime_get_ns());
}

SEC("tp_btf/sched_switch")
int BPF_PROG(trace_switch, bool preempted, struct task_struct *prev, struct task_struct *next)
{
	if (stopped_at)
		return 0;

	u32 number = bpf_get_smp_processor_id();
	struct traced_cpu *cpu = cpu_at(number);

	if (number >= MAX_CPUS || !cpu->began)
		return 0;

	u64 now = bpf_ktime_get_ns(), cgroup = cgroup_of(next);

	if (prev->pid && (preempted || prev->__state == TASK_RUNNING))
		begin_wait(prev, now);
	if (cgroup != IDLE)
		end_wait(next, number, cgroup, now);
	if (cgroup != occupant(cpu, 0)->cgroup) {
		charge_core(cpu, number, now);
		hand_over(cpu, cgroup, now);
	}
	if (++cpu->switches > allowed_switches && now - cpu->began > SHORTEST_SAMPLE_NS)
		stopped_at = now;
	return 0;
}

/*
 * The loader runs this on each CPU at both ends of a measurement. A busy thread can keep its CPU
 * for seconds, and no switch would say that it is there.
 */
SEC("raw_tp")
int catch_up(void *ctx)
{
	u32 number = bpf_get_smp_processor_id();
	struct traced_cpu *cpu = cpu_at(number);
	u64 now = stopped_at ?: bpf_ktime_get_ns();
	u64 cgroup = cgroup_of(bpf_get_current_task_btf());

	charge_core(cpu, number, now);
	caught_up_at = now;
	if (stopped_at)
		return 0;
	if (cgroup != occupant(cpu, 0)->cgroup)
		hand_over(cpu, cgroup, now);
	if (!cpu->began)
		cpu->began = now;
	return 0;
}

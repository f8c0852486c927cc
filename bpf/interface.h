/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * What user space writes and reads. The Rust side gets these types and constants from the compiled
 * object, so each is defined only here. docs/scheduler.md explains the terms.
 */
#pragma once

#include "kernel.h"

enum constant {
	MAX_CPUS = 1024,
	MAX_DOMAINS = 32,
	DOMAIN_CPUS = 64,
	MAX_ENTITIES = 8192,
	MAX_LIMIT_DEPTH = 8,
	MAX_WEIGHTED_CGROUPS = 16384,
	MAX_WEIGHT_DEPTH = 12,
	/* This slot of `cgroup_weights` stands for none. */
	NO_CGROUP = 0,
	/*
	 * Tasks outside pods. It has no limit and owns nothing, so its slot also stands for none.
	 */
	SYSTEM_ENTITY = 0,
	/* Kernel threads that are not bound to a CPU. The scheduler fills in this slot itself. */
	KERNEL_ENTITY = 1,
	FIRST_FREE_ENTITY = 2,
	WAIT_BUCKETS = 20,
};

enum tier { TIER_CRITICAL, TIER_HIGH, TIER_NORMAL, TIER_LOW, TIER_BACKGROUND, NR_TIERS };

/* Inside an entity, the lower class runs first. */
enum thread_class { CLASS_LATENCY = -1, CLASS_PLAIN, CLASS_YIELD };

/* Where a CPU is, and who owns it. */
struct cpu_spec {
	/* Its own bit in its domain's masks, and the bits of its whole core. */
	u64 bit;
	u64 core;
	u32 domain;
	u32 owner;
	u32 online;
	/* The compiler would add this anyway, to align the next element. */
	u32 padding;
};

/* Up to 64 CPUs that share a cache. In its masks, the CPUs of a core have adjacent bits. */
struct domain_spec {
	u64 all;
	u64 first_of_core;
	u64 shared;
	/* These are owned, but open to `low` and `background` while the owner leaves them idle. */
	u64 lent;
	/* The node's daemons and interrupts are pinned to these. */
	u64 reserved;
	/* These two are sets of domains, and include this one. */
	u64 same_node;
	u64 same_package;
	u32 nr_shared;
	u16 cpus[DOMAIN_CPUS];
};

/* A container, or another cgroup that has a limit. Rates are in millicores. */
struct entity_spec {
	/* The domains where it owns CPUs. */
	u64 owned_domains;
	/* The domains next to its GPUs and NICs. */
	u64 near_domains;
	u32 tier;
	/* The entity whose request, shares and cores this one uses. A container names itself. */
	u32 account;
	/* The entities of one account form a list that starts at the account. */
	u32 next_in_account;
	u32 shares;
	/* What it is promised of the shared pool. */
	u32 request;
	/* While it has no more runnable threads than this, each may claim a whole core. */
	u32 max_claims;
	/* These three come from cpu.max and cpu.max.burst. A limit of 0 means none. */
	u32 limit;
	u32 period_us;
	u32 burst_us;
	/* The nearest ancestor with a limit. */
	u32 parent;
	/* Whether its threads may have roles, and whether some of those dedicate a CPU. */
	u8 has_roles;
	u8 has_dedicated_cpus;
	/* Its cpuset has every CPU, and the scheduler keeps its threads on those that it owns. */
	u8 is_confined;
	/* Some of its threads may be kept to fewer CPUs than their affinity, by affinity.h. */
	u8 narrows_affinity;
	/* However many threads it has, each claims whichever core it runs on, until it stops. */
	u8 claims_while_running;
	u8 padding[3];
};

/* A cgroup whose cpu.weight counts, or the container or the system at the root of such cgroups. */
struct cgroup_weight {
	u32 weight;
	u32 parent;
	u32 root;
};

/* Where the tasks of a cgroup belong, with those of its descendants that are not listed. */
struct membership {
	u32 entity;
	u32 weighted_cgroup;
};

/* What user space has decided for one thread. */
struct thread_role {
	enum thread_class class;
	/* The owned CPU that is dedicated to it, plus one. */
	u32 dedicated_cpu;
	/* The domains next to the GPU that its process drives, or 0. */
	u64 gpu_domains;
};

/* What has happened to a thread, or to all the threads of an entity. */
struct thread_counters {
	u64 wait_ns;
	u64 throttled_ns;
	u64 beside_own_ns;
	u64 beside_others_ns;
	u64 migrations;
	u64 preemptions;
	u64 waits[WAIT_BUCKETS];
};

/* The first three fields stand in for cpu.stat, which counts no throttling under sched_ext. */
struct entity_stats {
	u64 throttled_ns;
	u64 periods;
	u64 throttled_periods;
	u64 rescues;
	struct thread_counters threads;
};

/* Why the kernel unloaded the scheduler. */
struct exit_record {
	s64 code;
	char reason[128];
	char message[1024];
	/* This is written last, and is 0 while the scheduler runs. */
	u32 kind;
};

#ifdef __bpf__
#define fixed_at_load const volatile
#else
#define fixed_at_load
#endif

fixed_at_load u32 nr_cpus = 1;
fixed_at_load u32 nr_domains = 1;
fixed_at_load u32 smt_width = 1;
/* The time between two scheduler ticks. */
fixed_at_load u64 tick_ns = 4000000;
/* This is false in a kernel whose lockdown forbids BPF to copy kernel memory. */
fixed_at_load u32 may_copy_strings = 1;
/* The bound of the first bucket of waits. Each later one has twice the bound of the last. */
fixed_at_load u64 first_wait_bound_ns = 1;

/* Only types that a variable uses are exported to Rust. */
fixed_at_load struct {
	enum constant constant;
	enum tier tier;
	struct thread_role role;
} exported_types;

struct cpu_spec cpu_specs[MAX_CPUS];
struct domain_spec domain_specs[MAX_DOMAINS];
struct entity_spec entity_specs[MAX_ENTITIES];
struct cgroup_weight cgroup_weights[MAX_WEIGHTED_CGROUPS];
struct exit_record exit_record;

/* The slots below this number have their queues. */
u32 nr_entities;
/* User space raises this after any change, so that each task looks up its entity again. */
u32 generation;
/* The plugin's own threads belong to SYSTEM_ENTITY, even when it runs in a pod. */
s32 plugin_tgid;
/* How often the kernel had no memory for a task's state or for a timer. Each is tried again. */
u64 failed_allocations;

/* Its keys are cgroup ids. A task belongs where its nearest listed cgroup does. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 2 * MAX_ENTITIES + MAX_WEIGHTED_CGROUPS);
	__type(key, u64);
	__type(value, struct membership);
} memberships SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_ENTITIES);
	__type(key, u32);
	__type(value, struct entity_stats);
} entity_stats SEC(".maps");

/* User space names a thread by a pidfd, and the kernel drops its role when it exits. */
struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread_role);
} thread_roles SEC(".maps");

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What user space writes and reads. docs/architecture.md explains the terms. */
#pragma once

#include "kernel.h"

#define MAX_CPUS 1024
#define MAX_DOMAINS 64
#define DOMAIN_CPUS 64
#define MAX_GROUPS 8192
#define MAX_LIMIT_DEPTH 6

enum tier { TIER_CRITICAL, TIER_HIGH, TIER_NORMAL, TIER_LOW, TIER_BACKGROUND, NR_TIERS };

/* Tasks outside pods. It has no limit and owns nothing, so its slot also stands for "none". */
#define SYSTEM_GROUP 0

struct cpu_spec {
	u32 domain;
	/* Its place in the domain's masks. */
	u32 index;
	u32 owner;
	u32 online;
};

/* CPUs that share a cache. The masks are by place, and a core's CPUs have adjacent places. */
struct domain_spec {
	u64 all;
	u64 first_of_core;
	u64 shared;
	/* Owned, but open to `low` and `background` while the owner leaves the core idle. */
	u64 lent;
	/* Where the node's daemons and interrupts are pinned. */
	u64 reserved;
	u32 nr_shared;
	/* How many of `nearest` are on this NUMA node. */
	u32 nr_near;
	u16 cpus[DOMAIN_CPUS];
	/* Every domain, this one first. */
	u8 nearest[MAX_DOMAINS];
};

/* A container, or another cgroup that has a limit. Rates are in millicores. */
struct group_spec {
	/* The domains where it owns CPUs. */
	u64 owned_domains;
	/* The domains next to its GPUs and NICs. */
	u64 near_domains;
	u32 tier;
	/* The group whose request and shares this one draws on: itself, for a container. */
	u32 account;
	u32 shares;
	/* What it is promised of the shared pool. */
	u32 request;
	/* While it has no more runnable threads than this, each may take a whole core. */
	u32 spread;
	/* 0 for none. */
	u32 limit;
	u32 period_us;
	/* The nearest ancestor with a limit. */
	u32 parent;
	/* Its threads may have roles, and some of them seats. */
	u16 has_roles;
	u16 has_seats;
};

/* Lower runs first. */
enum thread_class { CLASS_LATENCY = -1, CLASS_PLAIN, CLASS_YIELD };

/* What a profile makes of one thread. */
struct thread_role {
	s32 class;
	/* The owned CPU that is kept for it, plus one. */
	u32 seat;
};

#define WAIT_BUCKETS 20
/* In nanoseconds. Each bucket's bound is twice the last one's. */
#define FIRST_WAIT_BOUND 16000

/* What has happened to a thread, or to all those of a group. */
struct tally {
	u64 wait_ns;
	u64 throttled_ns;
	u64 beside_own_ns;
	u64 beside_strangers_ns;
	u64 migrations;
	u64 preemptions;
	u64 waits[WAIT_BUCKETS];
};

struct group_stats {
	u64 throttled_ns;
	u64 periods;
	u64 throttled_periods;
	u64 rescues;
	struct tally threads;
};

struct exit_record {
	s64 code;
	char reason[128];
	char message[1024];
	/* Written last; 0 while the scheduler runs. */
	u32 kind;
};

/* Fixed at load. */
const volatile u32 nr_cpus = 1;
const volatile u32 nr_domains = 1;
const volatile u32 smt_width = 1;

struct cpu_spec cpu_specs[MAX_CPUS];
struct domain_spec domain_specs[MAX_DOMAINS];
struct group_spec group_specs[MAX_GROUPS];
struct exit_record exit_record;

/* Slots below this have their queues. */
u32 nr_groups;
/* Raised after any change, so that tasks look up their group and CPUs again. */
u32 generation;
/* The plugin counts as the system, even in a pod. */
s32 plugin_tgid;

/* A task belongs to the group of its nearest listed cgroup. */
struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__uint(max_entries, 2 * MAX_GROUPS);
	__type(key, u64);
	__type(value, u32);
} cgroup_groups SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, MAX_GROUPS);
	__type(key, u32);
	__type(value, struct group_stats);
} group_stats SEC(".maps");

/* User space names a thread by a pidfd, and its role ends with it. */
struct {
	__uint(type, BPF_MAP_TYPE_TASK_STORAGE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__type(key, int);
	__type(value, struct thread_role);
} thread_roles SEC(".maps");

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * Declarations of the kernel's structs and kfuncs that the scheduler uses. Field offsets are
 * relocated at load, and every kfunc that was ever renamed is weak, so one object loads on 6.12 to
 * 7.3. tests/scheduler implements the same declarations as an ordinary C program.
 */
#pragma once

#include "types.h"

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

enum { BPF_MAP_TYPE_HASH = 1, BPF_MAP_TYPE_ARRAY = 2, BPF_MAP_TYPE_TASK_STORAGE = 29 };
#define BPF_F_NO_PREALLOC 1
#define BPF_LOCAL_STORAGE_GET_F_CREATE 1
#define BPF_F_TIMER_CPU_PIN 2
#define CLOCK_MONOTONIC 1
#define ENOMEM 12
#define PF_EXITING 0x4
#define PF_KTHREAD 0x200000
#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_NOLOAD 0x400
#define SIGKILL_BIT (1 << 8)
#define RQCF_REQ_SKIP 1

/* These are literals, because some vendors' BTF cuts 64-bit enumerators to 32 bits. */
#define SCX_DSQ_GLOBAL ((1ULL << 63) | 1)
#define SCX_DSQ_LOCAL ((1ULL << 63) | 2)
#define SCX_DSQ_LOCAL_ON (3ULL << 62)
#define SCX_ENQ_WAKEUP 1ULL
#define SCX_ENQ_PREEMPT (1ULL << 32)
#define SCX_WAKE_FORK 0x04
#define SCX_WAKE_SYNC 0x10
#define SCX_KICK_IDLE 1
#define SCX_KICK_PREEMPT 2
#define SCX_TASK_QUEUED 1
#define SCX_OPS_ENQ_LAST 2
#define SCX_CPUPERF_ONE 1024

#ifdef __bpf__
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
#endif
struct cpumask {
	unsigned long bits[1];
};

struct kernfs_node {
	u64 id;
};

struct cgroup_subsys_state {
	struct cgroup *cgroup;
	struct cgroup_subsys_state *parent;
};

struct cgroup {
	struct cgroup_subsys_state self;
	struct kernfs_node *kn;
};

struct css_set {
	struct cgroup *dfl_cgrp;
};

struct sched_entity {
	u64 sum_exec_runtime;
};

struct sched_ext_entity {
	u32 flags;
	u32 weight;
	u64 slice;
	u64 dsq_vtime;
};

struct sigpending {
	struct {
		unsigned long sig[1];
	} signal;
};

struct task_struct {
	unsigned int __state;
	unsigned int flags;
	struct sched_entity se;
	struct sched_ext_entity scx;
	int nr_cpus_allowed;
	const struct cpumask *cpus_ptr;
	struct cpumask cpus_mask;
	unsigned short migration_disabled;
	int pid;
	int tgid;
	unsigned in_iowait : 1;
	struct sigpending pending;
	struct css_set *cgroups;
};

struct rq {
	unsigned int clock_update_flags;
};

enum scx_exit_kind { SCX_EXIT_NONE };

struct scx_exit_info {
	enum scx_exit_kind kind;
	s64 exit_code;
	const char *reason;
	char *msg;
};
#ifdef __bpf__
#pragma clang attribute pop
#endif

struct bpf_timer {
	u64 opaque[2];
} __attribute__((aligned(8)));

struct bpf_iter_scx_dsq {
	u64 opaque[6];
} __attribute__((aligned(8)));

struct sched_ext_ops {
	s32 (*select_cpu)(struct task_struct *, s32, u64);
	void (*enqueue)(struct task_struct *, u64);
	void (*dispatch)(s32, struct task_struct *);
	void (*running)(struct task_struct *);
	void (*stopping)(struct task_struct *, bool);
	bool (*yield)(struct task_struct *, struct task_struct *);
	void (*set_cpumask)(struct task_struct *, const struct cpumask *);
	void (*update_idle)(s32, bool);
	s32 (*init_task)(struct task_struct *, void *);
	void (*disable)(struct task_struct *);
	s32 (*init)(void);
	void (*exit)(struct scx_exit_info *);
	u64 flags;
	u64 hotplug_seq;
	char name[128];
};

bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *mask) __ksym;
void bpf_rcu_read_lock(void) __ksym;
void bpf_rcu_read_unlock(void) __ksym;
void scx_bpf_cpuperf_set(s32 cpu, u32 performance) __ksym;
s32 scx_bpf_create_dsq(u64 dsq, s32 node) __ksym;
s32 scx_bpf_dsq_nr_queued(u64 dsq) __ksym;
void scx_bpf_kick_cpu(s32 cpu, u64 flags) __ksym;
s32 scx_bpf_task_cpu(const struct task_struct *p) __ksym;
int bpf_iter_scx_dsq_new(struct bpf_iter_scx_dsq *it, u64 dsq, u64 flags) __ksym;
struct task_struct *bpf_iter_scx_dsq_next(struct bpf_iter_scx_dsq *it) __ksym;
void bpf_iter_scx_dsq_destroy(struct bpf_iter_scx_dsq *it) __ksym;

#define optional __ksym __weak

/* libbpf drops the last ___suffix, so a name that ends in ___v2 needs another. */
bool scx_bpf_dsq_insert___v2___weak(struct task_struct *p, u64 dsq, u64 slice, u64 flags) optional;
void scx_bpf_dsq_insert(struct task_struct *p, u64 dsq, u64 slice, u64 flags) optional;
void scx_bpf_dispatch(struct task_struct *p, u64 dsq, u64 slice, u64 flags) optional;

/* Adds the task to the end of a first-in, first-out queue. */
static __always_inline void dsq_append(struct task_struct *p, u64 dsq, u64 slice, u64 flags)
{
	if (bpf_ksym_exists(scx_bpf_dsq_insert___v2___weak))
		scx_bpf_dsq_insert___v2___weak(p, dsq, slice, flags);
	else if (bpf_ksym_exists(scx_bpf_dsq_insert))
		scx_bpf_dsq_insert(p, dsq, slice, flags);
	else
		scx_bpf_dispatch(p, dsq, slice, flags);
}

struct scx_bpf_dsq_insert_vtime_args {
	u64 dsq_id;
	u64 slice;
	u64 vtime;
	u64 enq_flags;
};

bool __scx_bpf_dsq_insert_vtime(struct task_struct *p, struct scx_bpf_dsq_insert_vtime_args *args)
	optional;
void scx_bpf_dsq_insert_vtime(struct task_struct *p, u64 dsq, u64 slice, u64 vtime, u64 flags)
	optional;
void scx_bpf_dispatch_vtime(struct task_struct *p, u64 dsq, u64 slice, u64 vtime, u64 flags)
	optional;

/* Adds the task to a queue that is sorted by virtual time. */
static __always_inline void dsq_sort_in(struct task_struct *p, u64 dsq, u64 slice, u64 vtime)
{
	if (bpf_ksym_exists(__scx_bpf_dsq_insert_vtime)) {
		struct scx_bpf_dsq_insert_vtime_args args = { dsq, slice, vtime, 0 };

		__scx_bpf_dsq_insert_vtime(p, &args);
	} else if (bpf_ksym_exists(scx_bpf_dsq_insert_vtime)) {
		scx_bpf_dsq_insert_vtime(p, dsq, slice, vtime, 0);
	} else {
		scx_bpf_dispatch_vtime(p, dsq, slice, vtime, 0);
	}
}

bool scx_bpf_dsq_move_to_local___v2___weak(u64 dsq, u64 flags) optional;
bool scx_bpf_dsq_move_to_local(u64 dsq) optional;
bool scx_bpf_consume(u64 dsq) optional;

/* Takes the first task that the dispatching CPU may run, and returns whether there was one. */
static __always_inline bool dsq_take(u64 dsq)
{
	if (bpf_ksym_exists(scx_bpf_dsq_move_to_local___v2___weak))
		return scx_bpf_dsq_move_to_local___v2___weak(dsq, 0);
	if (bpf_ksym_exists(scx_bpf_dsq_move_to_local))
		return scx_bpf_dsq_move_to_local(dsq);
	return scx_bpf_consume(dsq);
}

bool scx_bpf_dsq_move(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 dsq, u64 flags)
	optional;
bool scx_bpf_dispatch_from_dsq(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 dsq,
			       u64 flags) optional;

/* Moves the task that for_each_queued() is at. */
static __always_inline bool dsq_move(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 dsq)
{
	if (bpf_ksym_exists(scx_bpf_dsq_move))
		return scx_bpf_dsq_move(it, p, dsq, 0);
	return scx_bpf_dispatch_from_dsq(it, p, dsq, 0);
}

/* Returns whether the sleeping task waits for a device. */
static __always_inline bool waits_for_io(const struct task_struct *sleeper)
{
	return BPF_CORE_READ_BITFIELD(sleeper, in_iowait);
}

bool scx_bpf_task_set_slice(struct task_struct *p, u64 slice) optional;

/* Sets the slice of a task whose run queue is locked. Newer kernels deprecate a direct store. */
static __always_inline void set_slice(struct task_struct *p, u64 slice)
{
	if (bpf_ksym_exists(scx_bpf_task_set_slice))
		scx_bpf_task_set_slice(p, slice);
	else
		p->scx.slice = slice;
}

struct rq *scx_bpf_locked_rq(void) optional;

/* Returns whether the dispatching CPU will not update its clock the next time that it schedules. */
static __always_inline bool will_skip_clock_update(void)
{
	const struct rq *rq = bpf_ksym_exists(scx_bpf_locked_rq) ? scx_bpf_locked_rq() : NULL;

	return rq && (rq->clock_update_flags & RQCF_REQ_SKIP);
}

/* Visits the tasks of a queue in order. */
#define for_each_queued(p, it, dsq)                                                                \
	for (struct bpf_iter_scx_dsq it __attribute__((cleanup(bpf_iter_scx_dsq_destroy))),        \
	     *started = (bpf_iter_scx_dsq_new(&it, dsq, 0), &it);                                  \
	     (p = bpf_iter_scx_dsq_next(started));)

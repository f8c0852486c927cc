/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What a task is: its group, the CPUs open to it, and whether it is above the rules. */
#pragma once

#include "state.h"

#define MAX_CGROUP_DEPTH 4096
/* A thread whose runs are shorter than a slice never gets this hot. */
#define HOT (2 * SLICE)
#define MAX_HEAT (8 * HOT)

static __always_inline bool allowed_on(const struct task_struct *p, s32 cpu)
{
	return bpf_cpumask_test_cpu(cpu, p->cpus_ptr);
}

static __always_inline u32 reach_bit(s32 cpu)
{
	return 1U << (cpu & 31);
}

/* The kernel's own progress depends on these, on every CPU. */
static __always_inline bool is_per_cpu_kthread(const struct task_struct *p)
{
	return (p->flags & PF_KTHREAD) && p->nr_cpus_allowed == 1;
}

static __always_inline bool is_dying(const struct task_struct *p)
{
	return (p->flags & PF_EXITING) || (p->pending.signal.sig[0] & SIGKILL_BIT);
}

static __always_inline bool cannot_migrate(const struct task_struct *p)
{
	/* Entering BPF can itself add one to the current task's count. */
	return p->migration_disabled > 1 ||
	       (p->migration_disabled && p != bpf_get_current_task_btf());
}

/* Such a task waits on its own CPU, past every limit and fence. */
static __always_inline bool skips_queues(const struct task_struct *p)
{
	return is_per_cpu_kthread(p) || (p->flags & PF_EXITING) || cannot_migrate(p);
}

static __always_inline u32 find_group(const struct task_struct *p)
{
	struct cgroup *cgroup = p->cgroups->dfl_cgrp;

	if (p->tgid == plugin_tgid)
		return SYSTEM_GROUP;
	for_range(depth, MAX_CGROUP_DEPTH) {
		u64 id = cgroup->kn->id;
		const u32 *group = bpf_map_lookup_elem(&cgroup_groups, &id);

		if (group)
			return *group;
		if (!cgroup->self.parent)
			break;
		cgroup = cgroup->self.parent->cgroup;
	}
	return SYSTEM_GROUP;
}

global int look_up_task(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull)
{
	/* Starting from the pid spreads homes over the machine. */
	u32 start = p->pid;

	task->generation = READ_ONCE(generation);
	task->cgroup_id = p->cgroups->dfl_cgrp->kn->id;
	task->group = find_group(p);
	task->domains = 0;
	task->reach = 0;
	task->near = 0;
	task->home = NO_CPU;
	for_range(i, nr_cpus) {
		s32 cpu = (s32)((start + i) % nr_cpus);

		if (!cpu_spec(cpu)->online || !allowed_on(p, cpu))
			continue;
		task->domains |= BIT(cpu_spec(cpu)->domain);
		task->reach |= reach_bit(cpu);
		if (fence_admits(task->group, cpu) &&
		    (task->home == NO_CPU || !is_shared(task->home)))
			task->home = cpu;
		if (!task->near && is_shared(cpu) &&
		    (group_spec(task->group)->near_domains & BIT(cpu_spec(cpu)->domain)))
			task->near = cpu_spec(cpu)->domain + 1;
	}
	return 0;
}

static __always_inline void count_runnable(const struct task_state *task, s32 change)
{
	struct group_state *state;

	if (!task->runnable_in)
		return;
	state = group_state(task->runnable_in - 1);
	__sync_fetch_and_add(&state->nr_runnable, change);
	if (task->is_hot)
		__sync_fetch_and_add(&state->nr_hot, change);
}

static __always_inline void count_asleep(struct task_state *task)
{
	count_runnable(task, -1);
	task->runnable_in = 0;
	task->heat /= 2;
}

static __always_inline void read_role(struct task_struct *p, struct task_state *task)
{
	const struct thread_role *role = NULL;
	s32 seat;

	if (group_spec(task->group)->has_roles)
		role = bpf_task_storage_get(&thread_roles, p, NULL, 0);
	task->class = role ? role->class : CLASS_PLAIN;
	seat = role ? (s32)role->seat - 1 : NO_CPU;
	task->seat =
		seat != NO_CPU && owns(task->group, seat) && allowed_on(p, seat) ? seat + 1 : 0;
}

/* Brings a runnable task up to date with its cgroup, its affinity and user space's changes. */
static __always_inline void refresh(struct task_struct *p, struct task_state *task)
{
	u32 runnable_in;

	if (task->generation != generation || task->cgroup_id != p->cgroups->dfl_cgrp->kn->id)
		look_up_task(p, task);
	read_role(p, task);
	runnable_in = group_spec(task->group)->spread ? task->group + 1 : 0;
	if (task->runnable_in == runnable_in && task->is_hot == (task->heat >= HOT))
		return;
	count_runnable(task, -1);
	task->runnable_in = runnable_in;
	task->is_hot = task->heat >= HOT;
	count_runnable(task, 1);
}

/* Where a task that finds no CPU waits: `cpu` if it can run there. */
static __always_inline s32 waiting_place(const struct task_struct *p, const struct task_state *task,
					 s32 cpu)
{
	if (task->home == NO_CPU || (fence_admits(task->group, cpu) && allowed_on(p, cpu)))
		return cpu;
	return task->home;
}

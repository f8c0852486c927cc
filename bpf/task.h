/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* What the scheduler knows about a task: its entity, its role, and how it has behaved lately. */
#pragma once

#include "affinity.h"
#include "claim.h"
#include "weight.h"

/* Each sleep halves `recent_runtime`, so only runs of a slice or more can take it this high. */
#define HOT (2 * SLICE)
#define MAX_RECENT_RUNTIME (8 * HOT)

/* Recognises threads such as ksoftirqd, on which the kernel's own progress depends. */
static __always_inline bool is_per_cpu_kthread(const struct task_struct *p)
{
	return (p->flags & PF_KTHREAD) && p->nr_cpus_allowed == 1;
}

/* Returns whether the task is exiting, or will be as soon as it runs. */
static __always_inline bool is_dying(const struct task_struct *p)
{
	return (p->flags & PF_EXITING) || (p->pending.signal.sig[0] & SIGKILL_BIT);
}

/* Returns whether the task is inside a migrate_disable() section. */
static __always_inline bool cannot_migrate(const struct task_struct *p)
{
	/* Entering BPF can itself add one to the current task's count. */
	return p->migration_disabled > 1 ||
	       (p->migration_disabled && p != bpf_get_current_task_btf());
}

/* Returns whether the task waits in its CPU's local DSQ, where no limit or fence applies. */
static __always_inline bool skips_queues(const struct task_struct *p)
{
	return is_per_cpu_kthread(p) || (p->flags & PF_EXITING) || cannot_migrate(p);
}

/* Returns where the task's nearest listed cgroup belongs, so that child cgroups are no escape. */
static __always_inline struct membership find_membership(const struct task_struct *p)
{
	struct cgroup *cgroup = p->cgroups->dfl_cgrp;
	struct membership found = { SYSTEM_ENTITY, NO_CGROUP };

	if (p->tgid == plugin_tgid)
		return found;
	while (may_loop()) {
		u64 id = cgroup->kn->id;
		const struct membership *listed = bpf_map_lookup_elem(&memberships, &id);

		if (listed)
			found = *listed;
		if (listed || !cgroup->self.parent)
			break;
		cgroup = cgroup->self.parent->cgroup;
	}
	if (found.entity == SYSTEM_ENTITY && (p->flags & PF_KTHREAD))
		return (struct membership){ KERNEL_ENTITY, NO_CGROUP };
	return found;
}

/*
 * Returns the task's state, which it creates if need be. The kernel's allocator for that fails
 * easily while many tasks fork at once, and a task with no state has no limit and no tier.
 */
static __always_inline struct task_state *ensure_task_state(struct task_struct *p)
{
	struct task_state *task = task_state(p);

	if (task)
		return task;
	task = bpf_task_storage_get(&tasks, p, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (!task) {
		__sync_fetch_and_add(&failed_allocations, 1);
		return NULL;
	}
	task->charged_runtime = task->runtime_at_wakeup = p->se.sum_exec_runtime;
	task->longest_run = SLICE;
	task->weight = DEFAULT_WEIGHT;
	return task;
}

/* Works out the task's entity, and what follows from that and its affinity. */
global int look_up_task(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull)
{
	struct membership membership;

	task->generation = READ_ONCE(generation);
	task->cgroup_id = p->cgroups->dfl_cgrp->kn->id;
	membership = find_membership(p);
	task->entity = membership.entity;
	task->weighted_cgroup = membership.weighted_cgroup;
	if (!task->domains || task->is_narrowed)
		read_affinity(p, task);
	if (entity_spec(task->entity)->is_confined)
		narrow_affinity(task, entity_spec(task->entity)->owned_domains, true);
	if (task->gpu_domains)
		narrow_affinity(task, task->gpu_domains, false);
	task->fallback_cpu = find_fallback_cpu(task, p->pid);
	task->near = 0;
	for_each_domain(domain, entity_spec(task->entity)->near_domains, p->pid % nr_domains) {
		if (allowed_in(task, domain) & domain_spec(domain)->shared) {
			task->near = domain + 1;
			break;
		}
	}
	return 0;
}

/* Adds the task to its entity's counts of runnable and hot threads, or takes it off them. */
static __always_inline void count_runnable(const struct task_state *task, s32 change)
{
	struct entity_state *state;

	if (!task->runnable_in)
		return;
	state = entity_state(task->runnable_in - 1);
	__sync_fetch_and_add(&state->nr_runnable, change);
	if (task->is_hot)
		__sync_fetch_and_add(&state->nr_hot, change);
}

/* Takes a task that is no longer runnable off its entity's counts. */
static __always_inline void uncount_runnable(struct task_state *task)
{
	count_runnable(task, -1);
	task->runnable_in = 0;
	unweigh(task);
}

/* Makes sure that a runnable task is counted in its present entity, and as hot if it is. */
static __always_inline void recount_runnable(const struct task_struct *p, struct task_state *task)
{
	const struct entity_spec *spec = entity_spec(task->entity);
	u32 runnable_in = spec->max_claims ? spec->account + 1 : 0;
	bool is_hot = task->recent_runtime >= HOT;

	weigh(p, task);
	if (task->runnable_in == runnable_in && task->is_hot == is_hot)
		return;
	count_runnable(task, -1);
	task->runnable_in = runnable_in;
	task->is_hot = is_hot;
	count_runnable(task, 1);
}

/* Reads what user space has decided for the thread, if its entity has roles. */
static __always_inline void read_role(struct task_struct *p, struct task_state *task)
{
	const struct thread_role *role = NULL;
	u64 gpu_domains;
	s32 cpu;

	if (entity_spec(task->entity)->has_roles)
		role = bpf_task_storage_get(&thread_roles, p, NULL, 0);
	task->class = role ? role->class : CLASS_PLAIN;
	cpu = role ? (s32)role->dedicated_cpu - 1 : NO_CPU;
	gpu_domains = role ? role->gpu_domains : 0;
	if (task->gpu_domains != gpu_domains) {
		task->gpu_domains = gpu_domains;
		look_up_task(p, task);
	}
	task->dedicated_cpu =
		cpu != NO_CPU && owns(task->entity, cpu) && may_run_on(task, cpu) ? cpu + 1 : 0;
}

/*
 * Keeps a rank's new thread or process next to the rank's GPU. User space would do so a second
 * later, by when the child has allocated its memory on whichever NUMA node it started.
 */
static __always_inline void inherit_gpu(struct task_struct *child)
{
	const struct thread_role *parents =
		bpf_task_storage_get(&thread_roles, bpf_get_current_task_btf(), NULL, 0);
	u64 gpu_domains = parents ? parents->gpu_domains : 0;
	struct thread_role *role;

	if (!gpu_domains)
		return;
	role = bpf_task_storage_get(&thread_roles, child, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
	if (role)
		role->gpu_domains = gpu_domains;
}

/* Brings a task up to date with its cgroup, its affinity and user space's changes. */
static __always_inline void refresh_task(struct task_struct *p, struct task_state *task)
{
	if (task->generation != generation || task->cgroup_id != p->cgroups->dfl_cgrp->kn->id)
		look_up_task(p, task);
	else if (!entity_spec(task->entity)->has_roles)
		return;
	read_role(p, task);
}

/* Records how the task ran before it went to sleep, and how it sleeps. */
static __always_inline void note_sleep(const struct task_struct *p, struct task_state *task)
{
	u64 run = min(p->se.sum_exec_runtime - task->runtime_at_wakeup, SLICE);

	task->is_asleep = true;
	/* One long run is remembered for up to 260 short ones, so a wrong guess is that rare. */
	task->longest_run = max(run, task->longest_run - task->longest_run / 64);
	task->recent_runtime /= 2;
	task->kernel_state =
		(p->__state & (TASK_UNINTERRUPTIBLE | TASK_NOLOAD)) == TASK_UNINTERRUPTIBLE
			? INTERRUPTED
			: WOKEN;
}

/* Returns where a task that finds no CPU should wait: on `cpu`, if it may run there. */
static __always_inline s32 waiting_place(const struct task_state *task, s32 cpu)
{
	return task->fallback_cpu == NO_CPU || may_run_on(task, cpu) ? cpu : task->fallback_cpu;
}

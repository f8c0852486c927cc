/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The CPUs that a task may run on.
 *
 * The scheduler keeps its own copy of each task's affinity, and narrows that copy in two cases: a
 * confined container that sees every CPU stays on its own cores, and a rank stays next to its GPU.
 * The program cannot see this, so it goes on choosing its affinity as it would on an empty node.
 * Where narrowing would leave it no CPU, its own choice stands.
 */
#pragma once

#include "domain.h"

/* Asks the kernel whether the task's affinity has the CPU. */
static __always_inline bool allowed_on(const struct task_struct *p, s32 cpu)
{
	return bpf_cpumask_test_cpu(cpu, p->cpus_ptr);
}

/* Returns the task's affinity inside a domain, as of the last refresh_task(). */
static __always_inline u64 allowed_in(const struct task_state *task, u32 domain)
{
	return task->allowed[within(domain, MAX_DOMAINS)];
}

/* Returns whether the scheduler's copy of the task's affinity has the CPU. */
static __always_inline bool affinity_has(const struct task_state *task, s32 cpu)
{
	const struct cpu_spec *spec = cpu_spec(cpu);

	return allowed_in(task, spec->domain) & spec->bit;
}

/* Returns whether both the task's affinity and the fence let it run on the CPU. */
static __always_inline bool may_run_on(const struct task_state *task, s32 cpu)
{
	return affinity_has(task, cpu) && fence_admits(task->entity, cpu);
}

/* Copies the task's affinity into masks by domain, which a search can use in one operation. */
global int read_affinity(struct task_struct *p __arg_trusted, struct task_state *task __arg_nonnull)
{
	task->domains = 0;
	task->is_narrowed = false;
	for_range(domain, nr_domains) {
		u64 *allowed = &task->allowed[within(domain, MAX_DOMAINS)];

		*allowed = domain_spec(domain)->all;
		for_each_bit(index, *allowed) {
			if (!bpf_cpumask_test_cpu(cpu_at(domain, index), &p->cpus_mask))
				*allowed &= ~BIT(index);
		}
		if (*allowed)
			task->domains |= BIT(domain);
	}
	return 0;
}

/* Returns the task's CPUs in a domain that the fence admits it to, or only those that it owns. */
global u64 admitted_in(const struct task_state *task __arg_nonnull, u32 domain, bool only_owned)
{
	u64 shared = domain_spec(domain)->shared;
	u64 admitted = only_owned ? 0 : allowed_in(task, domain) & shared;

	for_each_bit(index, allowed_in(task, domain) & ~shared) {
		if (fence_admits(task->entity, cpu_at(domain, index)))
			admitted |= BIT(index);
	}
	return admitted;
}

/* Narrows the task's affinity to what admitted_in() gives in some domains, if that is anything. */
global int narrow_affinity(struct task_state *task __arg_nonnull, u64 domains, bool only_owned)
{
	u64 kept = unknown_zero;

	for_each_bit(domain, task->domains & domains) {
		if (admitted_in(task, domain, only_owned))
			kept |= BIT(domain);
	}
	if (!kept)
		return 0;
	for_each_bit(domain, task->domains) {
		u64 admitted = kept & BIT(domain) ? admitted_in(task, domain, only_owned) : 0;

		task->allowed[within(domain, MAX_DOMAINS)] = admitted;
	}
	task->domains = kept;
	task->is_narrowed = true;
	return 0;
}

/* Returns a CPU that the task may run on, a shared one if it can, or NO_CPU. */
global s32 find_fallback_cpu(const struct task_state *task __arg_nonnull, u32 pid)
{
	/* Starting from the pid spreads the choices for many tasks over the machine. */
	u32 origin = pid % nr_domains;

	for_each_domain(domain, task->domains, origin) {
		u64 shared = allowed_in(task, domain) & domain_spec(domain)->shared;

		if (shared)
			return cpu_at(domain, next_bit(shared, pid / nr_domains));
	}
	for_each_domain(domain, task->domains, origin) {
		for_each_bit(index, allowed_in(task, domain)) {
			if (fence_admits(task->entity, cpu_at(domain, index)))
				return cpu_at(domain, index);
		}
	}
	return NO_CPU;
}

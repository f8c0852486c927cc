/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The scheduler's entry points: the sched_ext callbacks, and the programs that user space calls.
 * docs/scheduler.md gives the rules and says which file has which; start there.
 */
#include "dispatch.h"
#include "enqueue.h"
#include "timers.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define OP(name, args...) SEC("struct_ops/" #name) BPF_PROG(name, ##args)
#define SLEEPABLE_OP(name, args...) SEC("struct_ops.s/" #name) BPF_PROG(name, ##args)

/* Unbound kernel threads are promised these millicores of each shared CPU. */
#define KERNEL_REQUEST 250

/* The kernel asks where a waking task should go, unless its affinity leaves no choice. */
s32 OP(temper_select_cpu, struct task_struct *p, s32 previous, u64 wake_flags)
{
	struct task_state *task = task_state(p);

	if (!task)
		return previous;
	refresh_task(p, task);
	return select_cpu(p, task, previous, wake_flags);
}

/* The kernel hands us a runnable task that has no CPU. */
void OP(temper_enqueue, struct task_struct *p, u64 flags)
{
	struct task_state *task = ensure_task_state(p);
	s32 cpu = scx_bpf_task_cpu(p);

	if (task)
		leave_queue(task);
	if (!(flags & SCX_ENQ_WAKEUP))
		cpu_state(cpu)->has_requeued = true;
	if (is_per_cpu_kthread(p) && (flags & SCX_ENQ_WAKEUP)) {
		cpu_state(cpu)->interrupted = true;
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, SCX_ENQ_PREEMPT);
	} else if (task && skips_queues(p) && !(flags & SCX_ENQ_WAKEUP)) {
		requeue_on_own_cpu(p, task, cpu);
	} else if (!task || skips_queues(p) || is_dying(p)) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
	} else {
		refresh_task(p, task);
		recount_runnable(p, task);
		enqueue(p, task, cpu, flags & SCX_ENQ_WAKEUP);
		task->note = (struct enqueue_note){};
	}
}

/* The CPU's local DSQ is empty, and its task has slept or used up its slice. */
void OP(temper_dispatch, s32 cpu, struct task_struct *prev)
{
	dispatch(cpu, prev);
}

/* The task starts to run. A per-CPU kernel thread takes no turn and is charged to nobody. */
void OP(temper_running, struct task_struct *p)
{
	struct task_state *task = task_state(p);

	if (task && !is_per_cpu_kthread(p))
		task_starts(p, task, scx_bpf_task_cpu(p));
	else if (task && task->cpu_queue)
		leave_queue(task);
}

/* The task stops running. */
void OP(temper_stopping, struct task_struct *p, bool runnable)
{
	struct task_state *task = task_state(p);

	if (!task)
		return;
	if (!is_per_cpu_kthread(p))
		task_stops(p, task, scx_bpf_task_cpu(p), runnable);
	if (!runnable)
		uncount_runnable(task);
}

/*
 * A CPU switches tasks. No sched_ext callback says where a task was stopped, but `preempted` does:
 * it is false on the way out to user mode, where the kernel calls schedule() as a sleeper would.
 */
SEC("tp_btf/sched_switch")
int BPF_PROG(temper_switch, bool preempted, struct task_struct *prev, struct task_struct *next)
{
	struct task_state *task = preempted ? task_state(prev) : NULL;

	if (task)
		task_stopped_in_kernel(task, !next->pid);
	return 0;
}

/*
 * The task exits or moves to another scheduling class, perhaps while it waits. Any other task that
 * the kernel takes out of a queue comes back through enqueue or running, which put the counts
 * right. So no callback is needed at each sleep.
 */
void OP(temper_disable, struct task_struct *p)
{
	struct task_state *task = task_state(p);

	if (!task)
		return;
	leave_queue(task);
	uncount_runnable(task);
}

/* The task calls sched_yield(). Yielding to one particular task is not supported. */
bool OP(temper_yield, struct task_struct *p, struct task_struct *to)
{
	struct task_state *task = task_state(p);

	if (task && !has_reason_to_yield(task, scx_bpf_task_cpu(p)))
		return false;
	if (task)
		task->yielded = true;
	set_slice(p, 0);
	return false;
}

/* The task's affinity has changed, so its next refresh_task() must read it again. */
void OP(temper_set_cpumask, struct task_struct *p, const struct cpumask *mask)
{
	struct task_state *task = task_state(p);

	if (!task)
		return;
	task->domains = 0;
	task->generation = generation - 1;
}

/* The CPU enters or leaves idle. Its dispatch has usually published that already. */
void OP(temper_update_idle, s32 cpu, bool idle)
{
	struct cpu_state *state = cpu_state(cpu);
	bool seems_idle = published_priority(state) == PRIORITY_IDLE;

	if (!idle) {
		if (seems_idle)
			publish_priority(cpu, PRIORITY_NONE);
		return;
	}
	/* The task that just left may have been put straight back, which wakes nobody. */
	if ((!seems_idle && !state->awaits_task) ||
	    (state->has_requeued && scx_bpf_dsq_nr_queued(SCX_DSQ_LOCAL_ON | cpu) > 0))
		scx_bpf_kick_cpu(cpu, 0);
	state->has_requeued = false;
}

/* A task is forked, or existed before the scheduler was attached. */
s32 SLEEPABLE_OP(temper_init_task, struct task_struct *p, void *args)
{
	/*
	 * An error would fail the fork, so if this fails it is tried again when the task is queued.
	 */
	ensure_task_state(p);
	inherit_gpu(p);
	return 0;
}

/*
 * Gives unbound kernel threads their entity. They encrypt, write back and journal for every pod, so
 * they are `high` and have a request that grows with the pool, apart from the system's.
 */
static __always_inline void describe_kernel_entity(void)
{
	struct entity_spec *spec = &entity_specs[KERNEL_ENTITY];

	spec->account = KERNEL_ENTITY;
	spec->tier = TIER_HIGH;
	spec->shares = 1024;
	spec->request = 0;
	for_range(domain, nr_domains)
		spec->request += domain_spec(domain)->nr_shared * KERNEL_REQUEST;
}

/*
 * The scheduler is being attached. User space has already described the machine and the entities.
 */
s32 SLEEPABLE_OP(temper_init)
{
	describe_kernel_entity();
	for_range(cpu, nr_cpus) {
		if (scx_bpf_create_dsq(RESCUE_QUEUE(cpu), -1) ||
		    scx_bpf_create_dsq(CPU_QUEUE(cpu), -1))
			return -ENOMEM;
	}
	return create_timers() ? create_queues(0, nr_entities) : -ENOMEM;
}

/* The scheduler has been unloaded, and user space will want to know why. */
void OP(temper_exit, struct scx_exit_info *info)
{
	if (may_copy_strings) {
		bpf_probe_read_kernel_str(exit_record.reason, sizeof(exit_record.reason),
					  info->reason);
		bpf_probe_read_kernel_str(exit_record.message, sizeof(exit_record.message),
					  info->msg);
	}
	exit_record.code = info->exit_code;
	__sync_lock_test_and_set(&exit_record.kind, info->kind);
}

/* User space calls the programs below. */

/* Records the caller as the plugin. It cannot say so itself from inside a pid namespace. */
SEC("syscall")
int adopt_caller(void *unused)
{
	plugin_tgid = (s32)(bpf_get_current_pid_tgid() >> 32);
	return 0;
}

/* Creates the queues of further slots, before any task is sent to them. */
SEC("syscall")
int grow_entities(const u32 *count)
{
	s32 error = create_queues(nr_entities, *count);

	if (!error)
		nr_entities = *count;
	return error;
}

/* Forgives debt that was run up by a slot's last entity, or at rates that no longer apply. */
SEC("syscall")
int forgive_debt(const u32 *entity)
{
	struct entity_state *state = entity_state(*entity);

	state->request_clock = state->limit_clock = state->overrun_clock = bpf_ktime_get_ns();
	state->active_period = state->throttled_period = 0;
	return 0;
}

/* Makes every CPU dispatch again, after the fence has moved. */
SEC("syscall")
int kick_every_cpu(void *unused)
{
	describe_kernel_entity();
	for_range(domain, nr_domains)
		preempt_all(domain, domain_spec(domain)->all);
	return 0;
}

SEC(".struct_ops.link")
struct sched_ext_ops temper = {
	.select_cpu = (void *)temper_select_cpu,
	.enqueue = (void *)temper_enqueue,
	.dispatch = (void *)temper_dispatch,
	.running = (void *)temper_running,
	.stopping = (void *)temper_stopping,
	.yield = (void *)temper_yield,
	.set_cpumask = (void *)temper_set_cpumask,
	.update_idle = (void *)temper_update_idle,
	.init_task = (void *)temper_init_task,
	.disable = (void *)temper_disable,
	.init = (void *)temper_init,
	.exit = (void *)temper_exit,
	/* Without this, a task that is over its limit but alone would keep its CPU. */
	.flags = SCX_OPS_ENQ_LAST,
	.name = "temper",
};

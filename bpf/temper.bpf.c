/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The sched_ext callbacks. docs/architecture.md tells the whole story; start there. */
#include "dispatch.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define OP(name, args...) SEC("struct_ops/" #name) BPF_PROG(name, ##args)
#define SLEEPABLE_OP(name, args...) SEC("struct_ops.s/" #name) BPF_PROG(name, ##args)

/* Another waker can reserve the CPU that a search found. */
#define MAX_SEARCHES 3

/* Before the owner gets there, or a CPU that it is leaving would take a borrower meanwhile. */
static __always_inline void reclaim_core(const struct task_state *task, s32 cpu)
{
	if (owns(task->group, cpu) && is_lent(cpu))
		set_guard(cpu, true);
}

s32 OP(temper_select_cpu, struct task_struct *p, s32 previous, u64 wake_flags)
{
	struct task_state *task = task_state(p);
	struct search search;
	s32 cpu;
	u64 now;

	if (!task)
		return previous;
	refresh(p, task);
	now = bpf_ktime_get_ns();
	cpu = seat_of(task, now);
	if (cpu == NO_CPU) {
		search = search_from(task, previous, now);
		search.only_idle = true;
		cpu = find_cpu(p, &search);
	}
	if (cpu == NO_CPU) {
		task->is_handed_over =
			(wake_flags & SCX_WAKE_SYNC) &&
			cpu_state((s32)bpf_get_smp_processor_id())->group == task->group;
		return waiting_place(p, task, previous);
	}
	if (reserve(cpu, RANK_IDLE)) {
		reclaim_core(task, cpu);
		task->queued_at = now;
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
	}
	return cpu;
}

/* A thread that has just lent its seat gets it back when that slice ends. */
static __always_inline void send_to_seat(struct task_struct *p, struct task_state *task, s32 cpu,
					 s32 seat, bool waking)
{
	if (cpu == seat && waking) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, SCX_ENQ_PREEMPT);
		return;
	}
	join_inbox(p, task, seat);
	scx_bpf_kick_cpu(seat, cpu == seat ? SCX_KICK_IDLE : SCX_KICK_PREEMPT);
}

/*
 * A task is never pushed onto another CPU's local queue: a cpuset change in between would eject the
 * scheduler. It waits in one of ours, and that CPU is kicked to pull it.
 */
static __always_inline void place(struct task_struct *p, struct task_state *task, s32 cpu,
				  bool waking, u64 now)
{
	struct search search = search_from(task, waiting_place(p, task, cpu), now);
	s32 target = NO_CPU;
	u32 rank = RANK_NONE;

	for_range(searches, MAX_SEARCHES) {
		target = find_cpu(p, &search);
		if (target == NO_CPU)
			break;
		rank = shown_rank(cpu_state(target));
		if (reserve(target, rank))
			break;
	}
	if (target != NO_CPU)
		reclaim_core(task, target);
	if (target == cpu && (rank == RANK_IDLE || (waking && !is_taken(cpu, now)))) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, rank == RANK_IDLE ? 0 : SCX_ENQ_PREEMPT);
		return;
	}

	if (target == NO_CPU) {
		u32 domain = cpu_spec(search.previous)->domain;

		join_lane(p, task, domain, waking, now);
		if (waking && interrupts_fellows(task))
			target = find_lesser_fellow(p, task, domain);
		if (target != NO_CPU)
			scx_bpf_kick_cpu(target, SCX_KICK_PREEMPT);
		if (search.rank != RANK_NONE || group_spec(task->group)->owned_domains)
			atomic_add(&domain_state(domain)->arrivals, 1);
		/* If it is idle, it has to set an alarm for the task's release. */
		if (search.previous != cpu || search.rank == RANK_NONE)
			scx_bpf_kick_cpu(search.previous, SCX_KICK_IDLE);
		return;
	}
	/* From a lane, the CPU that the thread is leaving could take it straight back. */
	if ((may_spread(task->group, search.rank, task->is_hot) ||
	     (rank == RANK_IDLE && is_far(task, cpu))) &&
	    !is_taken(target, now)) {
		join_inbox(p, task, target);
	} else {
		join_lane(p, task, cpu_spec(target)->domain, waking, now);
		cpu_state(target)->summoned = task->group + 1;
	}
	scx_bpf_kick_cpu(target, SCX_KICK_PREEMPT);
}

void OP(temper_enqueue, struct task_struct *p, u64 flags)
{
	struct task_state *task = task_state(p);
	s32 cpu = scx_bpf_task_cpu(p), seat;
	struct cpu_state *state = cpu_state(cpu);
	u64 now;

	if (is_per_cpu_kthread(p) && (flags & SCX_ENQ_WAKEUP)) {
		state->interrupted = true;
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, SCX_ENQ_PREEMPT);
		return;
	}
	if (!task || skips_queues(p) || is_dying(p)) {
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return;
	}

	now = bpf_ktime_get_ns();
	leave_lane(task);
	refresh(p, task);
	/* A change of affinity or cgroup queues a waiting task again. Its wait goes on. */
	if (!task->queued_at)
		task->queued_at = now;
	/*
	 * A kernel thread is brief: moving away would cost more than waiting for it. A task with
	 * a core to itself would lose that too, so it waits even if its slice has just run out.
	 */
	if (state->interrupted && task->slice_end &&
	    (now < task->slice_end || owns(task->group, cpu) || is_guarded(cpu))) {
		task->overdue = task->rescued;
		dsq_append(p, SCX_DSQ_LOCAL, SLICE, 0);
		return;
	}
	task->slice_end = 0;
	seat = seat_of(task, now);
	if (seat != NO_CPU) {
		send_to_seat(p, task, cpu, seat, flags & SCX_ENQ_WAKEUP);
		return;
	}
	if (task->home != NO_CPU) {
		place(p, task, cpu, flags & SCX_ENQ_WAKEUP, now);
		return;
	}
	if (!allowed_on(p, cpu)) {
		dsq_append(p, SCX_DSQ_GLOBAL, SLICE, 0);
		return;
	}
	join_inbox(p, task, cpu);
	scx_bpf_kick_cpu(cpu, SCX_KICK_IDLE);
}

void OP(temper_dispatch, s32 cpu, struct task_struct *prev)
{
	dispatch(cpu, prev);
}

void OP(temper_running, struct task_struct *p)
{
	struct task_state *task = task_state(p);
	s32 cpu = scx_bpf_task_cpu(p);
	u64 now;

	if (!task || is_per_cpu_kthread(p))
		return;
	now = bpf_ktime_get_ns();
	cpu_state(cpu)->interrupted = false;
	if (task->lane && !task->overdue)
		advance(&group_state(task->group)->task_clock, task->vtime);
	leave_lane(task);
	tally_start(task, cpu, now);
	task->queued_at = 0;
	task->is_handed_over = false;
	task->running_since = now;
	/* More than it could have left unbilled was used elsewhere, as in the real-time class. */
	if (p->se.sum_exec_runtime - task->billed_runtime > SLICE)
		task->billed_runtime = p->se.sum_exec_runtime;
	refresh(p, task);
	start_slice(p, task, cpu, now);
}

void OP(temper_stopping, struct task_struct *p, bool runnable)
{
	struct task_state *task = task_state(p);
	s32 cpu = scx_bpf_task_cpu(p);

	if (!task || is_per_cpu_kthread(p))
		return;
	if (runnable && !task->yielded)
		task->tally.preemptions++;
	settle(p, task, cpu);
	/* Real-time work has taken the CPU. With no slice left, the task is free to go elsewhere.
	 */
	if (runnable && p->scx.slice) {
		p->scx.slice = 0;
		task->slice_end = 0;
		show(cpu, RANK_NONE);
	}
}

void OP(temper_quiescent, struct task_struct *p, u64 flags)
{
	struct task_state *task = task_state(p);

	if (!task)
		return;
	leave_lane(task);
	count_asleep(task);
	task->slice_end = 0;
}

bool OP(temper_yield, struct task_struct *p, struct task_struct *to)
{
	struct task_state *task = task_state(p);

	if (task)
		task->yielded = true;
	p->scx.slice = 0;
	return false;
}

void OP(temper_set_cpumask, struct task_struct *p, const struct cpumask *mask)
{
	struct task_state *task = task_state(p);

	if (task)
		task->generation = generation - 1;
}

void OP(temper_update_idle, s32 cpu, bool idle)
{
	bool shows_idle = shown_rank(cpu_state(cpu)) == RANK_IDLE;

	if (!idle) {
		if (shows_idle)
			show(cpu, RANK_NONE);
		return;
	}
	if (!shows_idle)
		show_idle(cpu);
	/* The task that just left may have been put straight back, which wakes nobody. */
	if (scx_bpf_dsq_nr_queued(SCX_DSQ_LOCAL_ON | cpu) > 0)
		scx_bpf_kick_cpu(cpu, 0);
}

s32 SLEEPABLE_OP(temper_init_task, struct task_struct *p, void *args)
{
	struct task_state *task =
		bpf_task_storage_get(&tasks, p, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);

	/* An error would fail the fork. A task without state runs all the same. */
	if (task)
		task->billed_runtime = p->se.sum_exec_runtime;
	return 0;
}

static __always_inline struct bpf_timer *new_timer(u32 key)
{
	struct alarm *alarm = bpf_map_lookup_elem(&alarms, &key);

	if (!alarm || bpf_timer_init(&alarm->timer, &alarms, CLOCK_MONOTONIC))
		return NULL;
	return &alarm->timer;
}

s32 SLEEPABLE_OP(temper_init)
{
	struct bpf_timer *timer;

	for_range(cpu, nr_cpus) {
		timer = new_timer(cpu);
		if (!timer || bpf_timer_set_callback(timer, on_alarm) ||
		    scx_bpf_create_dsq(RESCUE_QUEUE(cpu), -1) || scx_bpf_create_dsq(INBOX(cpu), -1))
			return -ENOMEM;
	}
	timer = new_timer(SWEEP_ALARM);
	if (!timer || bpf_timer_set_callback(timer, on_sweep_alarm) ||
	    bpf_timer_start(timer, SWEEP_PERIOD, 0))
		return -ENOMEM;
	return create_lanes(0, nr_groups);
}

void OP(temper_exit, struct scx_exit_info *info)
{
	bpf_probe_read_kernel_str(exit_record.reason, sizeof(exit_record.reason), info->reason);
	bpf_probe_read_kernel_str(exit_record.message, sizeof(exit_record.message), info->msg);
	exit_record.code = info->exit_code;
	__sync_lock_test_and_set(&exit_record.kind, info->kind);
}

/* User space calls the programs below. */

SEC("syscall")
int adopt_caller(void *unused)
{
	plugin_tgid = (s32)(bpf_get_current_pid_tgid() >> 32);
	return 0;
}

/* Makes the lanes of further slots, before any task is sent to them. */
SEC("syscall")
int grow_groups(const u32 *count)
{
	s32 error = create_lanes(nr_groups, *count);

	if (!error)
		nr_groups = *count;
	return error;
}

/* Debt that was run up by a slot's last tenant, or at other rates, no longer means anything. */
SEC("syscall")
int forgive_debt(const u32 *group)
{
	struct group_state *state = group_state(*group);

	state->request_clock = state->limit_clock = bpf_ktime_get_ns();
	state->active_period = state->throttled_period = 0;
	return 0;
}

/* After the fence moves, every CPU must think again. */
SEC("syscall")
int kick_every_cpu(void *unused)
{
	for_range(domain, nr_domains)
		kick_all(domain, domain_spec(domain)->all, SCX_KICK_PREEMPT);
	return 0;
}

SEC(".struct_ops.link")
struct sched_ext_ops temper = {
	.select_cpu = (void *)temper_select_cpu,
	.enqueue = (void *)temper_enqueue,
	.dispatch = (void *)temper_dispatch,
	.running = (void *)temper_running,
	.stopping = (void *)temper_stopping,
	.quiescent = (void *)temper_quiescent,
	.yield = (void *)temper_yield,
	.set_cpumask = (void *)temper_set_cpumask,
	.update_idle = (void *)temper_update_idle,
	.init_task = (void *)temper_init_task,
	.init = (void *)temper_init,
	.exit = (void *)temper_exit,
	/* Without this, a task that is over its limit but alone would keep its CPU. */
	.flags = SCX_OPS_ENQ_LAST,
	.name = "temper",
};

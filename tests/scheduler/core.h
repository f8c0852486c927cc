/*
 * What the kernel's core does around the callbacks: waking, scheduling, kicking, and the passing of
 * time.
 *
 * Events that fall at the same instant on different CPUs normally happen one after another. With
 * `races` set, each CPU's events run in a coroutine, and these switch at random inside the
 * callbacks. With `races_in_step` too, they switch in a fixed order, and only before a task is
 * queued. With `races_at_every_step`, they switch in that order wherever they can.
 */
#pragma once

#include <ucontext.h>

#include "kfuncs.h"

#define MAX_RACING_CPUS 16
/* More passes than this at one instant mean that CPUs are kicking each other for ever. */
#define MAX_PASSES 200

static struct task_struct idle_task;
static bool races, races_in_step, races_at_every_step, is_racing;
static ucontext_t racing_cpus[MAX_RACING_CPUS], race_control;
/* A test's check, which is made whenever every CPU has finished what it had to do. */
static void (*check_when_settled)(void);
/* cost.c sets these, to count what happens inside each callback. */
static void (*before_callback)(void), (*after_callback)(bool is_wakeup);

#define CALL(is_wakeup, call)                                                                      \
	do {                                                                                       \
		if (before_callback)                                                               \
			before_callback();                                                         \
		[[clang::noinline]] call;                                                          \
		if (after_callback)                                                                \
			after_callback(is_wakeup);                                                 \
	} while (0)

static void switch_cpu(void)
{
	if (!is_racing)
		fail("a CPU waits for a lock that nobody can release");
	swapcontext(&racing_cpus[this_cpu], &race_control);
}

void let_another_cpu_run(void)
{
	if (is_racing && (races_at_every_step || (!races_in_step && !random_below(40))))
		switch_cpu();
}

static void lock(s32 cpu)
{
	while (model_cpus[cpu].is_locked)
		switch_cpu();
	model_cpus[cpu].is_locked = true;
}

static void unlock(s32 cpu)
{
	model_cpus[cpu].is_locked = false;
}

static void send_kicks(void)
{
	struct model_cpu *kicker = &model_cpus[this_cpu];

	for (int i = 0; i < kicker->nr_kicks; i++) {
		s32 cpu = kicker->kicks[i].cpu;
		struct model_cpu *target = &model_cpus[cpu];

		lock(cpu);
		trace("kicks CPU %d", cpu);
		if (target->current && kicker->kicks[i].flags == SCX_KICK_PREEMPT)
			target->current->task.scx.slice = 0;
		if (kicker->kicks[i].flags != SCX_KICK_IDLE || is_idle(cpu))
			target->must_reschedule = true;
		unlock(cpu);
	}
	kicker->nr_kicks = 0;
}

/* Queues a runnable thread. The caller holds the lock of its CPU. */
static void enqueue_thread(struct thread *t, u64 flags)
{
	struct model_cpu *cpu = &model_cpus[t->cpu];
	bool preempts;

	if (!t->insertion.is_pending)
		CALL(flags & SCX_ENQ_WAKEUP, temper_enqueue(&t->task, flags));
	if (!t->insertion.is_pending)
		fail("enqueue put a task nowhere");
	if (is_racing && (races_in_step || !random_below(3)))
		switch_cpu();
	t->insertion.is_pending = false;
	trace("thread %d of entity %u, affinity %llx, on CPU %d joins DSQ %llx", t->task.pid,
	      t->entity, t->affinity[0], t->cpu, t->insertion.dsq);
	preempts = t->insertion.flags & SCX_ENQ_PREEMPT;
	add_to_dsq(find_dsq(t->insertion.dsq, t->cpu), t,
		   t->insertion.is_sorted ? BY_VTIME
		   : preempts		  ? AT_HEAD
					  : AT_TAIL);
	if (preempts && cpu->current && cpu->current != t) {
		cpu->current->task.scx.slice = 0;
		cpu->must_reschedule = true;
	}
}

static s32 any_allowed_cpu(const struct thread *t)
{
	for_each_cpu(cpu)
	{
		if (is_allowed(t, cpu))
			return cpu;
	}
	fail("a thread has no CPU");
}

static void wake(struct thread *t, u64 wake_flags)
{
	s32 cpu = t->cpu;

	if (is_runnable(t) || t->is_waking)
		return;
	t->is_waking = true;
	wake_flags |= t->has_started ? 0 : SCX_WAKE_FORK;
	t->has_started = true;
	t->wakes_at = 0;
	nr_wakeups++;
	while (is_running(t))
		switch_cpu();
	if (t->task.nr_cpus_allowed > 1)
		CALL(true, cpu = temper_select_cpu(&t->task, t->cpu, wake_flags));
	move_to_cpu(t, is_allowed(t, cpu) ? cpu : any_allowed_cpu(t));
	cpu = t->cpu;
	lock(cpu);
	t->task.scx.flags |= SCX_TASK_QUEUED;
	t->waiting_since = now;
	enqueue_thread(t, SCX_ENQ_WAKEUP);
	t->is_waking = false;
	if (is_idle(cpu))
		model_cpus[cpu].must_reschedule = true;
	unlock(cpu);
	send_kicks();
}

static void start_thread(struct thread *t)
{
	remove_from_dsq(t);
	model_cpus[t->cpu].current = t;
	t->longest_wait = max(t->longest_wait, now - t->waiting_since);
	CALL(false, temper_running(&t->task));
}

/* Takes the CPU from a thread that is still runnable. */
static void preempt_thread(struct thread *t)
{
	CALL(false, temper_stopping(&t->task, true));
	t->waiting_since = now;
	if (t->task.scx.slice)
		add_to_dsq(&model_cpus[t->cpu].local, t, AT_HEAD);
	else
		enqueue_thread(t, 0);
}

/*
 * Picks this CPU's next thread, as schedule() does. With `sleeps`, the current one goes to sleep.
 */
static void schedule(bool sleeps)
{
	struct model_cpu *cpu = &model_cpus[this_cpu];
	struct thread *prev, *next = NULL;
	bool was_idle, goes_on;

	lock(this_cpu);
	prev = cpu->current;
	was_idle = is_idle(this_cpu);
	cpu->must_reschedule = false;
	if (sleeps) {
		CALL(false, temper_stopping(&prev->task, false));
		prev->task.scx.flags &= ~SCX_TASK_QUEUED;
	}
	cpu->runs_real_time = now < cpu->real_time_until;
	goes_on = prev && !sleeps && prev->task.scx.slice && !cpu->runs_real_time;
	if (!goes_on && !cpu->runs_real_time) {
		if (!cpu->local.length && !take_first_allowed(&global_dsq)) {
			cpu->is_dispatching = true;
			nr_dispatches++;
			CALL(false, temper_dispatch(this_cpu, (struct task_struct *)prev));
			cpu->is_dispatching = false;
			goes_on = prev && !sleeps && prev->task.scx.slice;
		}
		next = cpu->local.first;
	}
	if (!goes_on) {
		if (prev && !sleeps)
			preempt_thread(prev);
		cpu->current = NULL;
		trace("switches to thread %d", next ? next->task.pid : 0);
		if (was_idle && (next || cpu->runs_real_time))
			CALL(false, temper_update_idle(this_cpu, false));
		if (next)
			start_thread(next);
		else if (!was_idle && !cpu->runs_real_time)
			CALL(false, temper_update_idle(this_cpu, true));
		if (prev && prev != next)
			CALL(false, temper_switch(!sleeps && is_in_kernel(prev), &prev->task,
						  next ? &next->task : &idle_task));
	}
	unlock(this_cpu);
	send_kicks();
}

/*
 * Returns whether the thread sleeps at its entity's barrier. The last to arrive wakes the others.
 */
static bool waits_at_barrier(struct thread *t)
{
	static u32 arrived[MAX_ENTITIES];

	if (++arrived[t->entity] < t->does.barrier)
		return true;
	arrived[t->entity] = 0;
	for_each_thread(other)
	{
		if (other != t && other->entity == t->entity && other->does.barrier)
			wake(other, 0);
	}
	return false;
}

/* Carries out what the running thread does at the end of a run. */
static void finish_run(struct thread *t)
{
	t->runs++;
	t->run_left = t->does.run;
	if (t->does.yields) {
		lock(this_cpu);
		temper_yield(&t->task, NULL);
		unlock(this_cpu);
		schedule(false);
		return;
	}
	if ((t->does.in_kernel && !t->does.sleep) || (t->does.barrier && !waits_at_barrier(t)))
		return;
	if (t->does.wakes)
		wake(t->does.wakes, SCX_WAKE_SYNC);
	t->wakes_at = t->does.sleep ? now + t->does.sleep : 0;
	schedule(true);
}

static bool has_finished_run(const struct thread *t)
{
	return t && t->does.run && !t->run_left;
}

static bool has_events(s32 cpu)
{
	const struct model_cpu *it = &model_cpus[cpu];

	return it->nr_to_wake || it->nr_kicks || it->must_reschedule ||
	       has_finished_run(it->current);
}

static void handle_events(void)
{
	struct model_cpu *cpu = &model_cpus[this_cpu];

	send_kicks();
	while (cpu->nr_to_wake)
		wake(cpu->to_wake[--cpu->nr_to_wake], 0);
	if (has_finished_run(cpu->current))
		finish_run(cpu->current);
	if (cpu->must_reschedule)
		schedule(false);
}

static u32 unfinished_cpus;

static void race(void)
{
	handle_events();
	unfinished_cpus &= ~BIT(this_cpu);
}

/* Handles the events of a set of CPUs at once, switching between them at random. */
static void race_cpus(u32 set)
{
	static char stacks[MAX_RACING_CPUS][128 << 10];

	unfinished_cpus = set;
	for_each_bit(cpu, set) {
		getcontext(&racing_cpus[cpu]);
		racing_cpus[cpu].uc_stack =
			(stack_t){ .ss_sp = stacks[cpu], .ss_size = sizeof(*stacks) };
		racing_cpus[cpu].uc_link = &race_control;
		makecontext(&racing_cpus[cpu], race, 0);
	}
	for (u32 turn = 0; unfinished_cpus;) {
		u32 from = races_in_step || races_at_every_step ? turn : random_below(nr_cpus);

		this_cpu = (s32)next_bit(unfinished_cpus, from);
		turn = this_cpu + 1;
		is_racing = true;
		swapcontext(&race_control, &racing_cpus[this_cpu]);
		is_racing = false;
	}
}

/* Handles everything that is due at this instant, and everything that follows from it. */
static void settle(void)
{
	for (int pass = 0; pass < MAX_PASSES; pass++) {
		u32 racing = 0;
		bool any = false;

		for_each_cpu(cpu)
		{
			if (!has_events(cpu))
				continue;
			any = true;
			this_cpu = cpu;
			if (races)
				racing |= BIT(cpu);
			else
				handle_events();
		}
		if (racing)
			race_cpus(racing);
		if (!any) {
			if (check_when_settled)
				check_when_settled();
			return;
		}
	}
	fail("the CPUs never stop rescheduling");
}

static u64 next_event(u64 until)
{
	u64 next = min(until, (now / tick_ns + 1) * tick_ns);

	for_each_cpu(cpu)
	{
		const struct thread *t = model_cpus[cpu].current;
		u64 done = t ? t->does.run - t->run_left : 0;

		if (t && t->does.run)
			next = min(next, now + (done < t->does.in_kernel ? t->does.in_kernel - done
									 : t->run_left));
		if (model_cpus[cpu].runs_real_time)
			next = min(next, model_cpus[cpu].real_time_until);
		next = min(next, model_timers[CPU_TIMER(cpu)].fires_at ?: next);
	}
	for (u32 key = DOMAIN_TIMER(0); key <= SWEEP_TIMER; key++)
		next = min(next, model_timers[key].fires_at ?: next);
	for_each_thread(t) next = min(next, t->wakes_at ?: next);
	return max(next, now);
}

static bool is_alone_on_core(s32 cpu)
{
	for_each_bit(index, siblings_of(cpu)) {
		if (!is_idle(cpu_at(cpu_specs[cpu].domain, index)))
			return false;
	}
	return true;
}

static void pass_time(u64 time)
{
	now += time;
	for_each_cpu(cpu)
	{
		struct thread *t = model_cpus[cpu].current;

		if (model_cpus[cpu].runs_real_time && now >= model_cpus[cpu].real_time_until)
			model_cpus[cpu].must_reschedule = true;
		if (!t)
			continue;
		model_cpus[cpu].busy_time += time;
		t->task.se.sum_exec_runtime += time;
		t->task.scx.slice -= min(t->task.scx.slice, time);
		t->run_left -= min(t->run_left, time);
		t->time_alone_on_core += is_alone_on_core(cpu) ? time : 0;
		if (now % tick_ns == 0 && !t->task.scx.slice)
			model_cpus[cpu].must_reschedule = true;
	}
}

static void fire_if_due(u32 key)
{
	struct model_timer *timer = &model_timers[key];

	if (!timer->fires_at || timer->fires_at > now)
		return;
	timer->fires_at = 0;
	nr_timers_fired++;
	this_cpu = timer->cpu;
	CALL(false, timer->callback(&timers, &key, &timer->entry));
	send_kicks();
}

/* Lets the node run for some time. */
static void run_for(u64 duration)
{
	u64 until = now + duration;

	settle();
	while (now < until) {
		pass_time(next_event(until) - now);
		for_each_cpu(cpu) fire_if_due(CPU_TIMER(cpu));
		for (u32 key = DOMAIN_TIMER(0); key <= SWEEP_TIMER; key++)
			fire_if_due(key);
		for_each_thread(t)
		{
			/* A thread's timer fires on the CPU where it went to sleep. */
			struct model_cpu *cpu = &model_cpus[t->cpu];

			if (t->wakes_at && t->wakes_at <= now && cpu->nr_to_wake < 64) {
				cpu->to_wake[cpu->nr_to_wake++] = t;
				t->wakes_at = 0;
			}
		}
		settle();
	}
}

/*
 * A small model of the kernel's side of sched_ext: CPUs, dispatch queues, timers and time.
 *
 * It calls the scheduler's callbacks in the order that the kernel does. They take no time, so the
 * model says what the scheduler decides and nothing about how fast it is.
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/*
 * A section of its own lets count-instructions.awk tell the scheduler's instructions from the
 * model's.
 */
#pragma clang section text = "scheduler"
#include "../../bpf/temper.bpf.c"
#pragma clang section text = ""

#define MAX_THREADS 4096
#define FOR_EVER (-1ULL)

#define fail(format, args...)                                                                      \
	do {                                                                                       \
		printf("    at %.3f ms: " format "\n", (double)(now - START_TIME) / MS, ##args);   \
		exit(1);                                                                           \
	} while (0)

/* With TRACE=1 in the environment, the model prints each wake-up, kick and context switch. */
#define trace(format, args...)                                                                     \
	do {                                                                                       \
		if (is_tracing)                                                                    \
			printf("%10.3f CPU %d: " format "\n", (double)(now - START_TIME) / MS,     \
			       this_cpu, ##args);                                                  \
	} while (0)

/* A node has been up for a while when the scheduler is attached. */
#define START_TIME (1000 * SECOND)

struct dsq {
	struct thread *first;
	int length;
	bool exists;
};

/* What a thread does, over and over. */
struct behaviour {
	/* It runs for this long and then sleeps. With 0, it is always busy. */
	u64 run;
	/* It sleeps for this long. With 0, it sleeps until another thread wakes it. */
	u64 sleep;
	/* It wakes this thread as it goes to sleep, as a write to a pipe would. */
	struct thread *wakes;
	/*
	 * It sleeps until this many threads of its entity do, and the last to arrive wakes them
	 * all.
	 */
	u32 barrier;
	/*
	 * It is inside the kernel for this first part of each run. Without `sleep`, it never
	 * sleeps.
	 */
	u64 in_kernel;
	/* It holds no lock and does not sleep between runs, but calls sched_yield(). */
	bool yields;
};

struct thread {
	/* This comes first, so that the scheduler's pointers convert to threads. */
	struct task_struct task;
	struct task_state state;
	struct thread_role role;
	struct css_set css_set;
	struct behaviour does;
	u32 entity;
	u64 affinity[MAX_CPUS / 64];

	s32 cpu;
	struct dsq *dsq;
	struct thread *next;
	/* Where a callback has asked the kernel to put it. */
	struct {
		u64 dsq, flags;
		bool is_pending, is_sorted;
	} insertion;
	u64 run_left;
	u64 wakes_at;
	bool is_waking;
	bool has_started;
	/*
	 * The scheduler has no storage for it, and this many more attempts to get some will fail.
	 */
	bool has_no_state;
	u32 allocations_to_fail;

	/* What the tests look at. */
	u64 waiting_since;
	u64 longest_wait;
	u64 time_alone_on_core;
	u64 runs;
	u64 migrations;
	u64 node_changes;
};

struct model_cpu {
	struct thread *current;
	struct dsq local;
	/* The run queue's lock. */
	bool is_locked;
	bool must_reschedule;
	bool is_dispatching;
	/* A real-time task has the CPU until this time. */
	u64 real_time_until;
	bool runs_real_time;
	/* Kicks that its current callback has asked for. The kernel sends them afterwards. */
	struct {
		s32 cpu;
		u64 flags;
	} kicks[2 * MAX_CPUS];
	int nr_kicks;
	/* The sleeping threads that this CPU is about to wake. */
	struct thread *to_wake[64];
	int nr_to_wake;
	u64 busy_time;
	u64 governor_calls;
};

struct model_timer {
	struct timer entry;
	int (*callback)(void *map, const u32 *key, struct timer *entry);
	u64 fires_at;
	s32 cpu;
};

static u64 now = START_TIME;
static struct thread threads[MAX_THREADS];
static u32 nr_threads;
static struct model_cpu model_cpus[MAX_CPUS];
static struct model_timer model_timers[SWEEP_TIMER + 1];
/* The CPU whose code is running. */
static s32 this_cpu;
static bool is_tracing;
static bool timers_fail;
static u64 nr_dispatches, nr_wakeups, nr_timers_fired;

#define for_each_thread(t) for (struct thread *t = threads; t < threads + nr_threads; t++)
#define for_each_cpu(cpu) for (s32 cpu = 0; cpu < (s32)nr_cpus; cpu++)

static bool is_runnable(const struct thread *t)
{
	return t->task.scx.flags & SCX_TASK_QUEUED;
}

static bool is_running(const struct thread *t)
{
	return model_cpus[t->cpu].current == t;
}

static bool is_allowed(const struct thread *t, s32 cpu)
{
	return t->affinity[cpu / 64] & BIT(cpu);
}

static bool is_idle(s32 cpu)
{
	return !model_cpus[cpu].current && !model_cpus[cpu].runs_real_time;
}

/* Returns whether the thread is in the middle of a system call, or has woken in one. */
static bool is_in_kernel(const struct thread *t)
{
	u64 done = t->does.run - t->run_left;

	return t->run_left && (done || t->does.sleep) && done < t->does.in_kernel;
}

static u64 random_state = 1;

/* Returns a number below `bound` from a seeded xorshift generator. */
static u64 random_below(u64 bound)
{
	random_state ^= random_state << 13;
	random_state ^= random_state >> 7;
	random_state ^= random_state << 17;
	return (random_state >> 11) % bound;
}

/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/*
 * The longest time that any thread was runnable but not running. It goes by the kernel's
 * tracepoints, so it owes nothing to the scheduler under test.
 */
#define SEC(name) __attribute__((section(name), used))
typedef unsigned long long u64;

char LICENSE[] SEC("license") = "Dual MIT/GPL";

static void *(*const lookup)(void *map, const void *key) = (void *)1;
static long (*const update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const forget)(void *map, const void *key) = (void *)3;
static u64 (*const now)(void) = (void *)5;
static u64 (*const current_pid)(void) = (void *)14;

enum { HASH = 1, ONLY_IF_ABSENT = 1 };

struct {
	int (*type)[HASH];
	int (*max_entries)[65536];
	u64 *key;
	u64 *value;
} runnable_since SEC(".maps");

u64 longest_ms;

static int mark_runnable(u64 task, u64 flags)
{
	u64 time = now();

	update(&runnable_since, &task, &time, flags);
	return 0;
}

SEC("raw_tp/sched_wakeup")
int on_wakeup(const u64 *args)
{
	return mark_runnable(args[0], ONLY_IF_ABSENT);
}

SEC("raw_tp/sched_wakeup_new")
int on_fork(const u64 *args)
{
	return mark_runnable(args[0], 0);
}

SEC("raw_tp/sched_switch")
int on_switch(const u64 *args)
{
	u64 preempted = args[0], previous = args[1], next = args[2], sleeps = args[3];
	const u64 *since = lookup(&runnable_since, &next);

	if (since) {
		u64 began = *since, waited = (now() - began) / 1000000;

		if (waited > longest_ms)
			longest_ms = waited;
		forget(&runnable_since, &next);
	}
	/* Pid 0 is the idle task. */
	if (current_pid() && (preempted || !sleeps))
		return mark_runnable(previous, 0);
	forget(&runnable_since, &previous);
	return 0;
}

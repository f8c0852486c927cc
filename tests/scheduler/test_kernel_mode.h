/*
 * A limit or a low tier holds a task back only in user mode, and the kernel is no way round them.
 */
#pragma once

#include "node.h"

/* The longest that a watched thread has spent in one system call, running or not. */
static u64 longest_call;
static const struct thread *first_watched;

static void note_calls(void)
{
	static u64 entered_at[MAX_THREADS];

	for (const struct thread *t = first_watched; t < threads + nr_threads; t++) {
		u64 *entered = &entered_at[t - threads];

		if (!*entered || !is_runnable(t) || !is_in_kernel(t))
			*entered = is_runnable(t) && is_in_kernel(t) ? now : 0;
		if (*entered)
			longest_call = max(longest_call, now - *entered);
	}
}

/* Each `most` is the container's limit, or its tier's floor on that machine. */
static const struct held_back {
	struct machine machine;
	struct entity_spec spec;
	bool has_higher_tier;
	u32 most;
} held_back[] = {
	{ { 1, 1, 4, 1 }, { .tier = TIER_NORMAL, .request = 100, .limit = 100 }, false, 100 },
	{ { 2, 2, 2, 2 }, { .tier = TIER_NORMAL, .request = 100, .limit = 100 }, false, 100 },
	{ { 1, 1, 4, 1 }, { .tier = TIER_NORMAL, .request = 100, .limit = 100 }, true, 100 },
	{ { 1, 1, 4, 1 }, { .tier = TIER_LOW, .limit = 1500 }, false, 1500 },
	{ { 1, 1, 4, 2 }, { .tier = TIER_BACKGROUND }, true, 80 },
	{ { 1, 1, 4, 2 }, { .tier = TIER_LOW }, true, 80 },
	{ { 1, 1, 4, 1 }, { .tier = TIER_NORMAL }, true, 200 },
};

/* Returns a container with 32 busy threads in user mode. The threads that follow are watched. */
static u32 held_back_container(const struct held_back *row)
{
	u32 entity;

	attach(row->machine);
	spawn(add_entity(.tier = TIER_HIGH), row->has_higher_tier ? 2 * nr_cpus : 0);
	run_for(20 * MS);
	entity = add_entity_with(row->spec);
	spawn(entity, 32);
	first_watched = &threads[nr_threads];
	check_when_settled = note_calls;
	return entity;
}

TEST_TABLE(a_task_that_is_stopped_inside_the_kernel_soon_leaves_it, held_back)
{
	u32 entity = held_back_container(&held_back[number]);

	spawn(entity, 32, .run = 730 * US, .in_kernel = 570 * US);
	measure(SECOND, 8 * SECOND);
	expect_at_most((double)longest_call / MS, 15);
	expect_between(millicores(entity) / held_back[number].most, 0.95, 1.05);
}

/* Such as a fork of a large process, which keeps that process's memory lock throughout. */
TEST_TABLE(a_long_system_call_is_finished_at_once_and_paid_for_later, held_back)
{
	u32 entity = held_back_container(&held_back[number]);
	struct thread *forker = spawn(entity, 1, .run = 21 * MS, .in_kernel = 20 * MS);

	measure(SECOND, 20 * SECOND);
	expect_at_least(forker->runs, 1);
	expect_at_most((double)longest_call / MS, 40);
	expect_at_most(millicores(entity) / held_back[number].most, 1.1);
}

/* A driver can sleep interruptibly with a lock held, so either kind of sleep counts. */
TEST_CASES(a_task_that_wakes_inside_the_kernel_soon_leaves_it,
	   2 * sizeof(held_back) / sizeof(*held_back))
{
	u32 entity = held_back_container(&held_back[number / 2]);
	struct thread *sleeper =
		spawn(entity, 1, .run = 90 * US, .in_kernel = 60 * US, .sleep = 23 * MS);

	sleeper->task.__state = number % 2 ? TASK_UNINTERRUPTIBLE : 0;
	run_for(SECOND);
	longest_call = 0;
	measure(0, 4 * SECOND);
	expect_at_most((double)longest_call / MS, 9);
}

static const struct behaviour kernel_dwellers[] = {
	{ .run = 1000 * SECOND, .in_kernel = 1000 * SECOND },
	{ .run = 40 * US, .in_kernel = 40 * US, .sleep = 10 * US },
};

TEST_CASES(living_in_the_kernel_beats_no_limit_and_no_tier,
	   2 * sizeof(held_back) / sizeof(*held_back))
{
	const struct held_back *row = &held_back[number / 2];
	u32 entity = held_back_container(row);
	struct thread *dwellers = spawn_with(entity, 8, kernel_dwellers[number % 2]);
	double most = row->most;

	check_when_settled = NULL;
	measure(6 * SECOND, 4 * SECOND);
	expect_between(millicores(entity) / most, 0.95, 1.05);
	/* The threads in user mode are not starved either. */
	expect_at_most(threads_millicores(dwellers, 8) / most, 0.85);
	for (u32 i = 0; i < 8; i++)
		expect_at_most((double)dwellers[i].longest_wait / MS, 100);
}

TEST(a_throttled_task_pinned_to_anothers_core_soon_leaves_the_kernel)
{
	u32 owner, entity;

	attach_cores(2, 1);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 1);
	give_cpus(owner, 1, 1, false);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 20);
	first_watched = &threads[nr_threads];
	for (u32 i = 0; i < 4; i++)
		pin(spawn(entity, 1, .run = 730 * US, .in_kernel = 570 * US), 1, 1);
	check_when_settled = note_calls;
	measure(SECOND, 10 * SECOND);
	expect_at_most((double)longest_call / MS, 15);
	expect_between(millicores(entity), 19, 21);
}

/* A shell loop has a task exiting all the time, and those are never held back. */
TEST_TABLE(an_exiting_task_wins_no_turn_for_the_others_of_its_container, held_back)
{
	u32 entity = held_back_container(&held_back[number]);

	check_when_settled = NULL;
	spawn(entity, 1, .run = 20 * US, .sleep = 4 * MS)->task.flags = PF_EXITING;
	measure(SECOND, 4 * SECOND);
	expect_at_most(millicores(entity) / held_back[number].most, 1.1);
}

/* The journal's thread also sleeps on its disk, which no task can be the cause of. */
TEST_CASES(a_kernel_thread_that_blocks_need_not_wait_for_a_spent_budget, 2)
{
	struct thread *journal, *churners;
	u64 before;

	attach_cores(4, 1);
	churners = spawn(add_entity(.tier = TIER_NORMAL, .request = 10, .limit = 10), 2,
			 .run = 1000 * SECOND, .in_kernel = 1000 * SECOND);
	run_for(10 * SECOND);
	journal = spawn(SYSTEM_ENTITY, 1, .run = 50 * US, .sleep = MS);
	journal->task.flags = PF_KTHREAD;
	journal->task.__state = TASK_UNINTERRUPTIBLE;
	journal->task.in_iowait = number;
	before = churners->task.se.sum_exec_runtime;
	run_for(MS);
	if (journal->task.in_iowait)
		expect_at_most(churners->task.se.sum_exec_runtime - before, MIN_SLICE);
	else
		expect_at_least(churners->task.se.sum_exec_runtime - before, 3 * MIN_SLICE);
	measure(10 * SECOND, 10 * SECOND);
	expect_at_most(millicores(churners->entity), 10);
}

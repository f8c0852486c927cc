/* How long a thread waits: preemption, kernel threads, kernel locks, and the sweep. */
#pragma once

#include "node.h"

static const struct machine full_machines[] = { { 1, 1, 2, 1 }, { 1, 1, 4, 2 }, { 2, 4, 4, 2 } };

TEST_TABLE(a_waking_thread_preempts_a_lower_tier_at_once, full_machines)
{
	u32 high;

	attach(full_machines[number]);
	spawn(add_group(.tier = TIER_BACKGROUND), 2 * nr_cpus);
	high = add_group(.tier = TIER_HIGH, .request = 500);
	spawn(high, 2, .run = 100 * US, .sleep = 1700 * US);
	measure(SECOND, SECOND);
	expect_at_most(longest_wait_ms(high), 0);
}

TEST(a_latency_thread_preempts_the_others_of_its_container)
{
	struct thread *quick;
	u32 group;

	attach_cores(2, 1);
	group = add_group(.tier = TIER_NORMAL, .request = 100, .has_roles = 1);
	spawn(group, 8);
	quick = spawn(group, 1, .run = 200 * US, .sleep = 9700 * US);
	quick->role.class = CLASS_LATENCY;
	measure(SECOND, SECOND);
	expect_at_most(quick->longest_wait, 0);
}

static const u64 kernel_thread_sleeps[] = { 30 * US, 170 * US, 490 * US, 1310 * US, 3990 * US };

TEST_TABLE(a_per_cpu_kernel_thread_gains_no_turn_for_the_task_it_interrupts, kernel_thread_sleeps)
{
	struct thread *four, *worker;
	u32 owner;

	attach_cores(2, 2);
	owner = add_group(.tier = TIER_CRITICAL, .limit = 2000, .spread = 2);
	give_cpus(owner, 2, 3, false);
	four = spawn(owner, 4);
	for (s32 i = 0; i < 4; i++)
		pin(&four[i], 2, 3);
	for (s32 cpu = 2; cpu <= 3; cpu++) {
		worker = spawn(SYSTEM_GROUP, 1, .run = (10 + 13 * (cpu - 2)) * US,
			       .sleep = kernel_thread_sleeps[number]);
		worker->task.flags = PF_KTHREAD;
		pin(worker, cpu, cpu);
	}
	measure(100 * MS, SECOND);
	/* The CPUs lose different amounts, so a thread may wait two turns, but never three. */
	expect_at_most(longest_wait_ms(owner), 8.1);
	expect_at_most(longest_wait_ms(SYSTEM_GROUP), 0);
}

static u64 longest_transaction;

static void note_transactions(void)
{
	static u64 opened_at[MAX_THREADS];

	for_each_thread(t)
	{
		if (!is_in_transaction(t) || !opened_at[t - threads])
			opened_at[t - threads] = now;
		longest_transaction = max(longest_transaction, now - opened_at[t - threads]);
	}
}

static const struct group_spec held_back[] = {
	{ .tier = TIER_NORMAL, .request = 100, .limit = 100 },
	{ .tier = TIER_BACKGROUND },
};

TEST_TABLE(a_task_that_is_held_back_first_closes_its_transaction, held_back)
{
	u32 churner;

	attach_cores(4, 1);
	churner = add_group_with(held_back[number]);
	spawn(churner, 4, .run = 330 * US, .transaction = 170 * US);
	spawn(add_group(.tier = TIER_LOW), 8);
	check_when_settled = note_transactions;
	measure(SECOND, 8 * SECOND);
	expect_at_most((double)longest_transaction / MS, 9);
	expect_at_most(millicores(churner), 102);
}

/* The journal's thread also sleeps on its disk, which no task can be the cause of. */
TEST_CASES(a_transaction_that_does_not_show_is_closed_once_a_kernel_thread_blocks, 2)
{
	struct thread *journal;
	u32 churner;

	attach_cores(4, 1);
	churner = add_group_with(held_back[0]);
	spawn(churner, 2, .run = 330 * US, .transaction = 170 * US, .opening = 20 * US);
	journal = spawn(SYSTEM_GROUP, 1, .run = 50 * US, .sleep = 10 * MS);
	journal->task.flags = PF_KTHREAD;
	journal->task.__state = TASK_UNINTERRUPTIBLE;
	journal->task.in_iowait = number;
	run_for(SECOND);
	check_when_settled = note_transactions;
	measure(0, 8 * SECOND);
	if (journal->task.in_iowait)
		expect_at_least((double)longest_transaction / MS, 30);
	else
		expect_at_most((double)longest_transaction / MS, 21);
	expect_near(millicores(churner), 100);
}

TEST(an_endless_transaction_is_no_way_round_a_limit_or_a_tier)
{
	u32 limited, background;

	attach_cores(4, 1);
	limited = add_group(.tier = TIER_NORMAL, .request = 100, .limit = 100);
	background = add_group(.tier = TIER_BACKGROUND);
	spawn(limited, 50, .run = 1000 * SECOND, .transaction = 1000 * SECOND);
	spawn(background, 50, .run = 1000 * SECOND, .transaction = 1000 * SECOND);
	spawn(add_group(.tier = TIER_HIGH), 4);
	measure(10 * SECOND, 30 * SECOND);
	expect_at_most(millicores(limited), 110);
	/* Each 4 ms slice of its floor of 40m is followed by at most 6.4 ms of rescues. */
	expect_at_most(millicores(background), 104);
}

TEST(nothing_waits_ten_seconds_however_starved)
{
	u32 crowd, throttled;

	attach_cores(2, 1);
	crowd = add_group(.tier = TIER_BACKGROUND);
	throttled = add_group(.tier = TIER_NORMAL, .request = 10, .limit = 10);
	spawn(crowd, 1000);
	spawn(throttled, 500);
	spawn(add_group(.tier = TIER_HIGH), 2);
	spawn(SYSTEM_GROUP, 1);
	measure(0, 20 * SECOND);
	expect_at_most(longest_wait_ms(crowd), 6000);
	expect_at_most(longest_wait_ms(throttled), 6000);
	expect_at_least(millicores(SYSTEM_GROUP), 490);
}

TEST(a_thread_leaves_a_cpu_that_real_time_work_takes)
{
	struct thread *thread;

	attach_cores(2, 1);
	thread = spawn(SYSTEM_GROUP, 1);
	run_for(10 * MS);
	run_real_time(thread->cpu, SECOND);
	measure(0, SECOND);
	expect_near(millicores(SYSTEM_GROUP), 1000);
}

TEST(a_thread_that_polls_yields_to_its_own_container)
{
	u32 group;

	attach_cores(1, 1);
	group = add_group(.tier = TIER_NORMAL, .request = 500);
	spawn(group, 2, .run = 10 * US, .yields = true);
	measure(10 * MS, 100 * MS);
	expect_at_most(longest_wait_ms(group), 0.01);
}

static const struct machine wide_machines[] = { { 1, 1, 32, 2 }, { 2, 2, 16, 2 } };

TEST_TABLE(a_throttled_thread_pinned_on_a_large_machine_is_released_on_time, wide_machines)
{
	u32 group;

	attach(wide_machines[number]);
	group = add_group(.tier = TIER_NORMAL, .limit = 200);
	pin(spawn(group, 1), (s32)nr_cpus - 3, (s32)nr_cpus - 3);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(group), 200);
	/* A slice of up to 7 ms is repaid in 28, and the look-ahead moves that by up to 4.2. */
	expect_at_most(longest_wait_ms(group), 33);
}

static const u32 exiting_tiers[] = { TIER_NORMAL, TIER_BACKGROUND };

/* They take turns in the local DSQ, so the CPU never dispatches and nothing can renew its turn. */
TEST_TABLE(two_exiting_tasks_on_one_cpu_do_not_preempt_each_other_for_ever, exiting_tiers)
{
	struct thread *two;

	attach_cores(1, 2);
	two = spawn(add_group(.tier = exiting_tiers[number], .limit = 100), 2);
	for (u32 i = 0; i < 2; i++) {
		two[i].task.flags = PF_EXITING;
		pin(&two[i], 0, 0);
	}
	pin(spawn(add_group(.tier = TIER_CRITICAL, .request = 1000, .spread = 1), 1), 1, 1);
	pin(spawn(add_group(.tier = TIER_HIGH, .request = 100), 1, .run = MS, .sleep = MS), 0, 0);
	measure(0, 100 * MS);
	expect_at_least(thread_millicores(&two[0]) + thread_millicores(&two[1]), 450);
}

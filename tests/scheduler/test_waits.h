/* How long a thread waits: preemption, kernel threads, kernel locks, and the sweep. */
#pragma once

#include "node.h"

static const struct machine full_machines[] = { { 1, 1, 2, 1 }, { 1, 1, 4, 2 }, { 2, 4, 4, 2 } };

TEST_TABLE(a_waking_thread_preempts_a_lower_tier_at_once, full_machines)
{
	u32 high;

	attach(full_machines[number]);
	spawn(add_entity(.tier = TIER_BACKGROUND), 2 * nr_cpus);
	high = add_entity(.tier = TIER_HIGH, .request = 500);
	spawn(high, 2, .run = 100 * US, .sleep = 1700 * US);
	measure(SECOND, SECOND);
	expect_at_most(longest_wait_ms(high), 0);
}

TEST(a_latency_thread_preempts_the_others_of_its_container)
{
	struct thread *quick;
	u32 entity;

	attach_cores(2, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100, .has_roles = 1);
	spawn(entity, 8);
	quick = spawn(entity, 1, .run = 200 * US, .sleep = 9700 * US);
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
	owner = add_entity(.tier = TIER_CRITICAL, .limit = 2000, .max_claims = 2);
	give_cpus(owner, 2, 3, false);
	four = spawn(owner, 4);
	for (s32 i = 0; i < 4; i++)
		pin(&four[i], 2, 3);
	for (s32 cpu = 2; cpu <= 3; cpu++) {
		worker = spawn(SYSTEM_ENTITY, 1, .run = (10 + 13 * (cpu - 2)) * US,
			       .sleep = kernel_thread_sleeps[number]);
		worker->task.flags = PF_KTHREAD;
		pin(worker, cpu, cpu);
	}
	measure(100 * MS, SECOND);
	/* The CPUs lose different amounts, so a thread may wait two turns, but never three. */
	expect_at_most(longest_wait_ms(owner), 8.1);
	expect_at_most(longest_wait_ms(SYSTEM_ENTITY), 0);
}

/* A kworker that preempts ksoftirqd sends it to the back of the local DSQ, with a new slice. */
TEST_TABLE(two_per_cpu_kernel_threads_do_not_starve_the_owner_of_their_cpu, kernel_thread_sleeps)
{
	struct thread *softirqd, *worker;
	u32 owner;

	attach_cores(2, 1);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 1);
	give_cpus(owner, 1, 1, false);
	pin(spawn(owner, 1), 1, 1);
	softirqd = spawn(SYSTEM_ENTITY, 1);
	worker = spawn(SYSTEM_ENTITY, 1, .run = 10 * US, .sleep = kernel_thread_sleeps[number]);
	softirqd->task.flags = worker->task.flags = PF_KTHREAD;
	pin(softirqd, 1, 1);
	pin(worker, 1, 1);
	measure(100 * MS, 2 * SECOND);
	expect_at_most(longest_wait_ms(owner), 20);
	expect_at_least(millicores(owner), 200);
	expect_at_least(thread_millicores(softirqd), 200);
}

TEST(nothing_waits_ten_seconds_however_starved)
{
	u32 crowd, throttled;

	attach_cores(2, 1);
	crowd = add_entity(.tier = TIER_BACKGROUND);
	throttled = add_entity(.tier = TIER_NORMAL, .request = 10, .limit = 10);
	spawn(crowd, 1000);
	spawn(throttled, 500);
	spawn(add_entity(.tier = TIER_HIGH), 2);
	spawn(SYSTEM_ENTITY, 1);
	measure(0, 20 * SECOND);
	expect_at_most(longest_wait_ms(crowd), 6000);
	expect_at_most(longest_wait_ms(throttled), 6000);
	expect_at_least(millicores(SYSTEM_ENTITY), 490);
}

TEST(a_thread_leaves_a_cpu_that_real_time_work_takes)
{
	struct thread *thread;

	attach_cores(2, 1);
	thread = spawn(SYSTEM_ENTITY, 1);
	run_for(10 * MS);
	run_real_time(thread->cpu, SECOND);
	measure(0, SECOND);
	expect_near(millicores(SYSTEM_ENTITY), 1000);
}

TEST(a_thread_that_polls_yields_to_its_own_container)
{
	u32 entity;

	attach_cores(1, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 500);
	spawn(entity, 2, .run = 10 * US, .yields = true);
	measure(10 * MS, 100 * MS);
	expect_at_most(longest_wait_ms(entity), 0.01);
}

static const struct machine wide_machines[] = { { 1, 1, 32, 2 }, { 2, 2, 16, 2 } };

TEST_TABLE(a_throttled_thread_pinned_on_a_large_machine_is_released_on_time, wide_machines)
{
	u32 entity;

	attach(wide_machines[number]);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 200);
	pin(spawn(entity, 1), (s32)nr_cpus - 3, (s32)nr_cpus - 3);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(entity), 200);
	/* A slice of up to 7 ms is repaid in 28, and the look-ahead moves that by up to 4.2. */
	expect_at_most(longest_wait_ms(entity), 33);
}

static const u32 exiting_tiers[] = { TIER_NORMAL, TIER_BACKGROUND };

/* They take turns in the local DSQ, so the CPU never dispatches and nothing can renew its turn. */
TEST_TABLE(two_exiting_tasks_on_one_cpu_do_not_preempt_each_other_for_ever, exiting_tiers)
{
	struct thread *two;

	attach_cores(1, 2);
	two = spawn(add_entity(.tier = exiting_tiers[number], .limit = 100), 2);
	for (u32 i = 0; i < 2; i++) {
		two[i].task.flags = PF_EXITING;
		pin(&two[i], 0, 0);
	}
	pin(spawn(add_entity(.tier = TIER_CRITICAL, .request = 1000, .max_claims = 1), 1), 1, 1);
	pin(spawn(add_entity(.tier = TIER_HIGH, .request = 100), 1, .run = MS, .sleep = MS), 0, 0);
	measure(0, 100 * MS);
	expect_at_least(thread_millicores(&two[0]) + thread_millicores(&two[1]), 450);
}

/* The kernel refuses memory or drops a lock, and the work that a large machine multiplies. */
#pragma once

#include "node.h"

TEST(a_task_whose_state_could_not_be_allocated_at_its_fork_still_has_its_limit)
{
	struct thread *t;
	u32 entity;

	attach_cores(2, 1);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 200);
	threads[0].has_no_state = true;
	threads[0].allocations_to_fail = 3;
	t = spawn(entity, 1);
	measure(SECOND, 4 * SECOND);
	expect_near(thread_millicores(t), 200);
	expect_near(failed_allocations, 3);
}

TEST(a_throttled_container_goes_on_while_timers_cannot_be_started)
{
	u32 entity;

	attach_cores(2, 1);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 200);
	spawn(entity, 1);
	timers_fail = true;
	measure(0, 4 * SECOND);
	expect_at_most(longest_wait_ms(entity), (double)SWEEP_PERIOD / MS);
	expect_at_least(failed_allocations, 1);
	timers_fail = false;
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(entity), 200);
}

TEST(a_cpu_that_reserves_quota_twice_leaks_none)
{
	u32 entity;

	attach_cores(4, 1);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 100);
	for (u32 i = 0; i < 4; i++) {
		run_for(SECOND);
		reserve_quota(0, entity, 0, now);
		reserve_quota(0, entity, 0, now);
		release_quota(&cpus[0]);
	}
	spawn(entity, 1);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(entity), 100);
}

static const struct machine growing_machines[] = { { 1, 1, 4, 2 }, { 2, 12, 8, 2 } };

TEST_TABLE(idle_cpus_do_not_each_keep_a_timer_for_a_throttled_container, growing_machines)
{
	u32 entity;

	attach(growing_machines[number]);
	entity = add_entity(.tier = TIER_NORMAL, .limit = 2000);
	spawn(entity, nr_cpus);
	measure(SECOND, 2 * SECOND);
	expect_near(millicores(entity), 2000);
	expect_at_most((double)nr_timers_fired / 2 / nr_domains, 750);
}

TEST(waking_the_wrong_cpu_for_a_pinned_thread_does_not_wake_them_all)
{
	u32 entity;

	attach((struct machine){ 1, 2, 32, 2 });
	entity = add_entity(.tier = TIER_NORMAL, .limit = 200);
	pin(spawn(entity, 1), 40, 40);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(entity), 200);
	expect_at_most((double)nr_dispatches / 4, 400);
}

/* The CPUs take strict turns, so every waker searches before any of them has reserved a CPU. */
TEST(wakers_that_collide_all_find_an_idle_cpu)
{
	struct thread *wakees;
	u32 entity;

	attach_cores(16, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 1000);
	for (s32 cpu = 0; cpu < 8; cpu++)
		pin(spawn(entity, 1), cpu, cpu);
	wakees = spawn(entity, 8);
	for (u32 i = 0; i < 8; i++)
		wakees[i].wakes_at = 0;
	run_for(10 * MS + 100 * US);
	races = races_at_every_step = true;
	for (u32 cpu = 0; cpu < 8; cpu++)
		model_cpus[cpu].to_wake[model_cpus[cpu].nr_to_wake++] = &wakees[cpu];
	run_for(0);
	for (u32 i = 0; i < 8; i++)
		expect_at_least(is_running(&wakees[i]), 1);
}

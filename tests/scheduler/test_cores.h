/* Where threads run: the fence, lending, claims on whole cores, and devices. */
#pragma once

#include "node.h"

/*
 * Makes a node of four cores with busy neighbours, and a container that requests three and owns
 * two.
 */
static u32 owner_of_two_cores(u32 *neighbours)
{
	u32 owner;

	attach_cores(4, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .shares = 3072, .limit = 3000, .max_claims = 3);
	give_cpus(owner, 2, 5, false);
	*neighbours = add_entity(.tier = TIER_BACKGROUND);
	spawn(*neighbours, 16);
	run_for(SECOND);
	return owner;
}

static const struct behaviour hot_threads[] = {
	{ .run = 0 },
	{ .run = 100 * US, .barrier = 3 },
	{ .run = 100 * US, .sleep = 100 * US },
	{ .run = 100 * US, .yields = true },
};

TEST_TABLE(three_hot_threads_each_keep_a_core_and_neighbours_get_the_fourth, hot_threads)
{
	u32 neighbours, owner = owner_of_two_cores(&neighbours);
	struct thread *three = spawn_with(owner, 3, hot_threads[number]);

	three[1].does.run += three[1].does.run / 10;
	measure(100 * MS, SECOND);
	for (u32 i = 0; i < 3; i++) {
		expect_at_least(percent_alone_on_core(&three[i]), 99.9);
		expect_at_most(three[i].migrations, 0);
		expect_at_least(three[i].cpu, 2);
	}
	expect_at_most(longest_wait_ms(owner), 0);
	expect_near(millicores(neighbours), 2000);
}

TEST(a_claimed_core_goes_back_to_the_neighbours_when_its_thread_stays_asleep)
{
	u32 neighbours, owner = owner_of_two_cores(&neighbours);
	struct thread *three = spawn(owner, 3, .run = 100 * US, .sleep = 100 * US);

	run_for(100 * MS);
	for (u32 i = 0; i < 3; i++)
		three[i].does.sleep = 0;
	measure(2 * CLAIM_AFTER_SLEEP + MS, 10 * MS);
	expect_near(millicores(neighbours), 4000);
}

TEST(high_with_a_profile_keeps_neighbours_off_its_cores_only_while_it_runs)
{
	struct thread *two;
	u32 neighbours;

	attach_cores(4, 2);
	neighbours = add_entity(.tier = TIER_BACKGROUND);
	spawn(neighbours, 16);
	two = spawn(add_entity(.tier = TIER_HIGH, .request = 100, .claims_while_running = 1), 2,
		    .run = 400 * US, .sleep = 400 * US);
	measure(SECOND, SECOND);
	expect_at_least(percent_alone_on_core(&two[0]), 95);
	expect_at_least(percent_alone_on_core(&two[1]), 95);
	expect_near(millicores(neighbours), 6000);
}

TEST(high_with_a_profile_shares_with_its_own_tier_evenly)
{
	u32 profiled, plain, neighbours;

	attach_cores(4, 2);
	profiled = add_entity(.tier = TIER_HIGH, .request = 500, .claims_while_running = 1);
	plain = add_entity(.tier = TIER_HIGH, .request = 500);
	neighbours = add_entity(.tier = TIER_BACKGROUND);
	spawn(profiled, 12);
	spawn(plain, 12);
	spawn(neighbours, 4);
	measure(SECOND, 5 * SECOND);
	expect_near(millicores(profiled), millicores(plain));
	expect_near(millicores(neighbours), 80);
}

TEST(hot_threads_return_to_their_own_cores_after_real_time_work)
{
	u32 neighbours, owner = owner_of_two_cores(&neighbours);

	spawn(owner, 3);
	run_for(100 * MS);
	for (s32 cpu = 2; cpu <= 5; cpu++)
		run_real_time(cpu, 100 * US);
	measure(30 * MS, 100 * MS);
	expect_near(millicores(neighbours), 2000);
}

TEST(a_lent_core_serves_background_until_its_owner_wakes)
{
	struct thread *server;
	u32 owner, borrower, normal;

	attach_cores(2, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 2);
	give_cpus(owner, 2, 3, true);
	borrower = add_entity(.tier = TIER_BACKGROUND);
	normal = add_entity(.tier = TIER_NORMAL, .request = 100);
	spawn(borrower, 8);
	spawn(normal, 8);
	server = spawn(owner, 1, .run = 2 * MS, .sleep = 8 * MS);
	measure(SECOND, 4 * SECOND);
	expect_at_most(longest_wait_ms(owner), 0);
	expect_at_least(percent_alone_on_core(server), 100);
	expect_near(millicores(borrower), 2 * 800 + 20);
	expect_at_most(millicores(normal), 2000);
}

TEST(a_task_pinned_to_anothers_core_gets_five_percent_of_it)
{
	struct thread *outsider;
	u32 owner;

	attach_cores(2, 1);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 1);
	give_cpus(owner, 1, 1, false);
	pin(spawn(owner, 1), 1, 1);
	outsider = spawn(SYSTEM_ENTITY, 1);
	pin(outsider, 1, 1);
	measure(SECOND, 10 * SECOND);
	expect_between(thread_millicores(outsider), 45, 55);
}

TEST(a_dedicated_thread_keeps_its_cpu_among_the_others_of_its_container)
{
	struct thread *dedicated;
	u32 owner;

	attach_cores(2, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 2, .has_roles = 1,
			   .has_dedicated_cpus = 1);
	give_cpus(owner, 2, 3, false);
	spawn(owner, 6);
	dedicated = spawn(owner, 1, .run = MS, .sleep = MS);
	dedicated->role = (struct thread_role){ CLASS_LATENCY, 2 + 1 };
	measure(100 * MS, SECOND);
	expect_near(thread_millicores(dedicated), 500);
	expect_at_most(dedicated->migrations, 0);
}

TEST(busy_threads_take_a_core_each_before_they_share_one)
{
	struct thread *eight;

	attach((struct machine){ 2, 2, 2, 2 });
	eight = spawn(add_entity(.tier = TIER_NORMAL, .request = 1000), 8);
	measure(20 * MS, SECOND);
	for (u32 i = 0; i < 8; i++)
		expect_at_least(percent_alone_on_core(&eight[i]), 100);
}

TEST(pairs_that_pass_messages_stay_on_one_cpu_each_and_rarely_dispatch)
{
	u32 entity, neighbours;

	attach_cores(4, 2);
	entity = add_entity(.tier = TIER_NORMAL, .request = 2000);
	neighbours = add_entity(.tier = TIER_BACKGROUND);
	for (u32 i = 0; i < 4; i++)
		spawn_pair(entity, 10 * US);
	spawn(neighbours, 16);
	measure(100 * MS, 200 * MS);
	expect_near(millicores(entity), 4000);
	expect_near(millicores(neighbours), 4000);
	expect_at_most(100.0 * nr_dispatches / nr_wakeups, 2);
}

TEST(a_thread_moves_next_to_its_containers_devices)
{
	struct thread *feeder;

	attach((struct machine){ 2, 1, 2, 1 });
	feeder = spawn(add_entity(.tier = TIER_HIGH, .request = 500, .near_domains = BIT(1)), 1);
	pin(feeder, 0, 0);
	run_for(100 * MS);
	pin(feeder, 0, 3);
	run_for(20 * MS);
	expect_between(feeder->cpu, 2, 3);
}

/* Makes a container that owns CPUs 2-3 of eight, and is confined to them by the scheduler alone. */
static u32 owner_that_sees_every_cpu(void)
{
	u32 owner;

	attach((struct machine){ 2, 1, 2, 2 });
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 2, .is_confined = 1,
			   .narrows_affinity = 1);
	give_cpus(owner, 2, 3, false);
	return owner;
}

TEST(a_confined_container_stays_on_its_cores_but_for_threads_that_pin_themselves_elsewhere)
{
	u32 owner = owner_that_sees_every_cpu();
	struct thread *inside = spawn(owner, 4), *outside = spawn(owner, 3);

	for (u32 i = 0; i < 3; i++)
		pin(&outside[i], 0, 1);
	measure(100 * MS, SECOND);
	for (u32 i = 0; i < 4; i++)
		expect_near(thread_millicores(&inside[i]), 500);
	expect_near(millicores(owner), 4000);
}

TEST(a_confined_container_that_loses_its_cores_goes_on_in_the_shared_pool)
{
	u32 owner = owner_that_sees_every_cpu();

	spawn(owner, 6);
	run_for(100 * MS);
	entity_specs[owner].owned_domains = entity_specs[owner].is_confined = 0;
	give_cpus(add_entity(.tier = TIER_CRITICAL, .max_claims = 2), 2, 3, false);
	measure(2 * SWEEP_PERIOD, SECOND);
	expect_near(millicores(owner), 6000);
}

TEST(each_rank_stays_next_to_its_gpu_even_beside_idle_cpus)
{
	struct thread *ranks;
	u32 trainer;

	attach((struct machine){ 2, 1, 2, 1 });
	trainer = add_entity(.tier = TIER_HIGH, .request = 1000, .has_roles = 1,
			     .narrows_affinity = 1);
	ranks = spawn(trainer, 5);
	run_for(100 * MS);
	for (u32 i = 0; i < 5; i++)
		ranks[i].role.gpu_domains = BIT(i < 4);
	measure(50 * MS, SECOND);
	for (u32 i = 0; i < 5; i++) {
		expect_at_most(ranks[i].node_changes, 0);
		expect_between(cpu_specs[ranks[i].cpu].domain, i < 4, i < 4);
	}
	expect_near(millicores(trainer), 3000);

	for (u32 i = 0; i < 5; i++)
		ranks[i].role.gpu_domains = 0;
	measure(50 * MS, SECOND);
	expect_near(millicores(trainer), 4000);
}

TEST(a_kernel_thread_uses_an_owned_core_only_while_its_owner_does_not)
{
	struct thread *reader, *worker;
	u32 owner, neighbours;

	attach_cores(2, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 2);
	give_cpus(owner, 2, 3, false);
	neighbours = add_entity(.tier = TIER_NORMAL, .request = 1000);
	spawn(neighbours, 4);
	reader = spawn(owner, 1, .run = 300 * US, .sleep = 2700 * US);
	worker = spawn(SYSTEM_ENTITY, 1, .run = 200 * US, .sleep = 910 * US);
	worker->task.flags = PF_KTHREAD;
	measure(100 * MS, 2 * SECOND);
	expect_at_least(percent_alone_on_core(worker), 80);
	expect_at_least(percent_alone_on_core(reader), 100);
	expect_at_most(longest_wait_ms(owner), 0);
	expect_at_least(millicores(neighbours), 1960);
}

TEST(a_kernel_thread_does_not_borrow_the_core_of_a_thread_that_waits_at_a_barrier)
{
	u32 neighbours, owner = owner_of_two_cores(&neighbours);
	struct thread *three = spawn(owner, 3, .run = 100 * US, .barrier = 3);

	three[0].does.run = 200 * US;
	run_for(100 * MS);
	spawn(SYSTEM_ENTITY, 1, .run = 50 * US, .sleep = 1370 * US)->task.flags = PF_KTHREAD;
	measure(100 * MS, SECOND);
	for (u32 i = 0; i < 3; i++)
		expect_at_most(three[i].migrations, 0);
}

TEST(the_frequency_governor_hears_of_a_busy_cpu_about_once_a_tick)
{
	struct thread *busy, *pair;

	attach_cores(2, 1);
	busy = spawn(SYSTEM_ENTITY, 1);
	pair = spawn(SYSTEM_ENTITY, 1, .run = 10 * US, .sleep = 10 * US);
	run_for(SECOND);
	expect_between(model_cpus[busy->cpu].governor_calls, 245, 340);
	expect_between(model_cpus[pair->cpu].governor_calls, 245, 340);
}

/* A kick can come before the task that it is for has reached the queue, so it says nothing here. */
TEST(a_task_that_was_sent_to_a_cpu_goes_before_one_that_is_pinned_there)
{
	struct thread *outsider, *sent;
	u32 owner;

	attach_cores(2, 1);
	owner = add_entity(.tier = TIER_CRITICAL, .max_claims = 1);
	give_cpus(owner, 1, 1, false);
	outsider = spawn(SYSTEM_ENTITY, 2);
	sent = spawn(owner, 1, .run = 10 * US, .sleep = SECOND);
	pin(&outsider[0], 1, 1);
	pin(&outsider[1], 1, 1);
	run_for(10 * MS);
	sent->state.queued_at = now;
	join_cpu_queue(&sent->task, &sent->state, 1);
	sent->cpu = 1;
	enqueue_thread(sent, 0);
	expect_at_least(cpu_dsqs[1].first == sent, 1);
}

/* Who gets how much CPU time: tiers, requests, floors, shares, and nice values. */
#pragma once

#include "node.h"

static const u32 tick_rates[] = { 100, 250, 1000 };

TEST_TABLE(a_higher_tier_takes_all_but_the_floor, tick_rates)
{
	u32 high, background;

	tick_ns = SECOND / tick_rates[number];
	attach_cores(4, 1);
	high = add_entity(.tier = TIER_HIGH, .request = 500);
	background = add_entity(.tier = TIER_BACKGROUND);
	spawn(high, 4);
	spawn(background, 16);
	measure(SECOND, 20 * SECOND);
	expect_near(millicores(high), 3960);
	expect_between(millicores(background), 38, 44);
}

TEST_TABLE(requests_and_the_normal_floor_hold_against_high, tick_rates)
{
	u32 normal, tiny, high;

	tick_ns = SECOND / tick_rates[number];
	attach_cores(2, 1);
	normal = add_entity(.tier = TIER_NORMAL, .request = 500);
	tiny = add_entity(.tier = TIER_NORMAL, .request = 10);
	high = add_entity(.tier = TIER_HIGH, .request = 500);
	spawn(normal, 2);
	spawn(tiny, 1);
	spawn(high, 4);
	measure(SECOND, 20 * SECOND);
	/* They share the floor of 100m, and the lighter user has most of it. */
	expect_between(millicores(normal), 495, 520);
	expect_between(millicores(tiny), 80, 110);
	expect_at_least(millicores(high), 1390);
}

TEST_TABLE(a_container_with_no_request_gets_the_whole_normal_floor, tick_rates)
{
	u32 tiny;

	tick_ns = SECOND / tick_rates[number];
	attach_cores(2, 1);
	tiny = add_entity(.tier = TIER_NORMAL);
	spawn(tiny, 1);
	spawn(add_entity(.tier = TIER_HIGH, .request = 500), 4);
	measure(SECOND, 20 * SECOND);
	expect_near(millicores(tiny), 100);
}

static const struct {
	struct machine machine;
	u32 large_threads, small_threads;
} share_cases[] = {
	{ { 1, 1, 2, 1 }, 2, 2 },   { { 1, 1, 2, 1 }, 2, 64 },	{ { 1, 1, 4, 2 }, 8, 64 },
	{ { 1, 2, 2, 2 }, 16, 16 }, { { 2, 1, 2, 2 }, 16, 16 },
};

TEST_TABLE(shares_split_the_surplus_whatever_the_number_of_threads, share_cases)
{
	u32 large, small;

	attach(share_cases[number].machine);
	large = add_entity(.tier = TIER_NORMAL, .request = 300);
	small = add_entity(.tier = TIER_NORMAL, .request = 100);
	spawn(large, share_cases[number].large_threads);
	spawn(small, share_cases[number].small_threads);
	measure(SECOND, 10 * SECOND);
	expect_between(millicores(large) / millicores(small), 2.9, 3.1);
}

/* A slice lasts until a tick, and the smaller container may get several in a row by its request. */
TEST_TABLE(shares_hold_at_any_tick_rate, tick_rates)
{
	u32 large, small;

	tick_ns = SECOND / tick_rates[number];
	attach_cores(2, 1);
	large = add_entity(.tier = TIER_NORMAL, .request = 300);
	small = add_entity(.tier = TIER_NORMAL, .request = 100);
	spawn(large, 2);
	spawn(small, 2);
	spawn(SYSTEM_ENTITY, 1, .run = 1500 * US, .sleep = 18100 * US);
	measure(300 * MS, 10 * SECOND);
	expect_near(millicores(large) / millicores(small), 3);
}

TEST(shares_hold_among_more_containers_than_a_dispatch_compares)
{
	u32 first = nr_entities + FIRST_FREE_ENTITY, count = 60;

	attach_cores(4, 2);
	for (u32 i = 0; i < count; i++)
		spawn(add_entity(.tier = TIER_LOW, .shares = i % 2 ? 300 : 100), 2);
	measure(2 * SECOND, 20 * SECOND);
	for (u32 i = 0; i < count; i++)
		expect_between(millicores(first + i) / (i % 2 ? 200.0 : 200.0 / 3), 0.9, 1.1);
}

TEST(a_request_holds_among_more_containers_than_a_dispatch_compares)
{
	u32 requester;

	attach_cores(2, 1);
	for (u32 i = 0; i < 100; i++)
		spawn(add_entity(.tier = TIER_NORMAL, .shares = 1000), 1);
	requester = add_entity(.tier = TIER_NORMAL, .request = 500, .shares = 2);
	spawn(requester, 1);
	measure(2 * SECOND, 10 * SECOND);
	expect_near(millicores(requester), 500);
}

static const struct {
	u32 cpus, heavy, light;
	bool races_in_step;
} nice_cases[] = {
	{ 2, 100, 33, false }, { 2, 100, 33, true }, { 2, 100, 80, true },
	{ 2, 305, 100, true }, { 2, 100, 11, true }, { 8, 100, 33, true },
};

/* CPUs tick together, so one dispatches while another has yet to queue the thread that it ran. */
TEST_TABLE(nice_values_order_the_threads_of_a_container, nice_cases)
{
	const typeof(*nice_cases) *row = &nice_cases[number];
	double millicores_of[2] = {};

	races = races_in_step = row->races_in_step;
	attach_cores(row->cpus, 1);
	spawn(add_entity(.tier = TIER_NORMAL, .request = 500), 2 * row->cpus);
	for_each_thread(t) t->task.scx.weight = t->task.pid % 2 ? row->light : row->heavy;
	measure(SECOND, 10 * SECOND);
	for_each_thread(t) millicores_of[t->task.pid % 2] += thread_millicores(t);
	expect_near(millicores_of[0] / millicores_of[1], (double)row->heavy / row->light);
}

TEST_TABLE(an_idle_background_container_soon_gets_the_floor_from_a_busy_one, tick_rates)
{
	u32 probed;

	tick_ns = SECOND / tick_rates[number];
	attach_cores(2, 1);
	spawn(add_entity(.tier = TIER_HIGH, .request = 500), 4);
	spawn(add_entity(.tier = TIER_BACKGROUND), 8);
	probed = add_entity(.tier = TIER_BACKGROUND);
	spawn(probed, 1, .run = 900 * US, .sleep = 207 * MS);
	measure(SECOND, 60 * SECOND);
	expect_at_most(longest_wait_ms(probed), 80);
}

TEST(an_idle_background_container_runs_on_a_node_that_low_fills)
{
	u32 probed;

	attach_cores(4, 1);
	spawn(add_entity(.tier = TIER_LOW), 8);
	probed = add_entity(.tier = TIER_BACKGROUND);
	spawn(probed, 1, .run = 900 * US, .sleep = 207 * MS);
	spawn(add_entity(.tier = TIER_BACKGROUND), 8);
	measure(SECOND, 20 * SECOND);
	expect_at_most(longest_wait_ms(probed), 80);
	expect_at_least(millicores(FIRST_FREE_ENTITY), 3960);
}

TEST(threads_that_pass_messages_get_no_more_than_their_share)
{
	u32 pairs, busy;

	attach_cores(2, 1);
	pairs = add_entity(.tier = TIER_LOW, .shares = 100);
	busy = add_entity(.tier = TIER_LOW, .shares = 100);
	for (u32 i = 0; i < 4; i++)
		spawn_pair(pairs, 20 * US);
	spawn(busy, 2);
	measure(SECOND, 3 * SECOND);
	expect_between(millicores(pairs), 950, 1050);
}

TEST(unbound_kernel_threads_do_not_share_the_systems_request)
{
	struct thread *workers;

	attach_cores(8, 1);
	spawn(add_entity(.tier = TIER_HIGH, .request = 4000), 8);
	spawn(SYSTEM_ENTITY, 4);
	workers = spawn(SYSTEM_ENTITY, 2);
	workers[0].task.flags = workers[1].task.flags = PF_KTHREAD;
	measure(SECOND, 4 * SECOND);
	/* By the default kernel's weights, each would get about half a CPU. */
	expect_at_least(thread_millicores(&workers[0]), 900);
	expect_at_least(millicores(SYSTEM_ENTITY) - 2 * thread_millicores(&workers[0]), 500);
}

TEST(a_higher_tier_gets_the_cpus_of_other_domains)
{
	u32 high;

	attach((struct machine){ 2, 2, 2, 2 });
	spawn(add_entity(.tier = TIER_BACKGROUND), 32);
	run_for(SECOND);
	high = add_entity(.tier = TIER_HIGH, .request = 100);
	spawn(high, 16);
	measure(100 * MS, 4 * SECOND);
	expect_at_least(millicores(high), 0.985 * 16000);
}

static const struct machine crowded_machines[] = { { 1, 1, 8, 2 }, { 1, 1, 2, 2 }, { 1, 2, 4, 2 } };

TEST_TABLE(shares_hold_for_requests_down_to_ten_millicores, crowded_machines)
{
	u32 first = FIRST_FREE_ENTITY, count = 32;

	attach(crowded_machines[number]);
	for (u32 i = 0; i < count; i++)
		spawn(add_entity(.tier = TIER_NORMAL, .request = 10 + i % 8 * 10), 2);
	measure(2 * SECOND, 8 * SECOND);
	for (u32 i = 0; i < count; i++) {
		double fair = nr_cpus * 1000.0 * entity_specs[first + i].request / (count * 45);

		expect_between(millicores(first + i) / fair, 0.9, 1.1);
	}
}

TEST(a_thread_at_nice_19_waits_under_a_second_among_eight_others)
{
	u32 entity;

	attach_cores(1, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 500);
	spawn(entity, 8);
	spawn(entity, 1)->task.scx.weight = 1;
	measure(SECOND, 10 * SECOND);
	expect_at_most(longest_wait_ms(entity), 1000);
}

/* Limits hold, and a container at its limit never stands still for long. */
#pragma once

#include "node.h"

static u32 watched_entity;
static u64 last_ran_at, longest_stand_still;

static void note_stand_still(void)
{
	static bool was_running;
	bool runs = false;

	for_each_cpu(cpu) runs |=
		model_cpus[cpu].current && model_cpus[cpu].current->entity == watched_entity;
	if (was_running || !last_ran_at)
		last_ran_at = now;
	longest_stand_still = max(longest_stand_still, now - last_ran_at);
	was_running = runs;
}

static const struct {
	struct machine machine;
	u32 hz, threads, limit, period_ms, neighbours;
} limit_cases[] = {
	{ { 1, 1, 2, 1 }, 250, 2, 200, 100, 0 },     { { 1, 1, 2, 1 }, 250, 16, 1500, 100, 0 },
	{ { 1, 1, 4, 2 }, 250, 16, 100, 100, 0 },    { { 1, 1, 4, 2 }, 250, 16, 100, 100, 16 },
	{ { 1, 1, 4, 2 }, 250, 192, 100, 100, 16 },  { { 1, 1, 4, 2 }, 100, 16, 100, 100, 16 },
	{ { 1, 1, 4, 2 }, 1000, 16, 100, 100, 16 },  { { 1, 1, 4, 2 }, 250, 16, 10, 100, 16 },
	{ { 1, 1, 4, 2 }, 250, 16, 500, 20, 16 },    { { 2, 6, 8, 2 }, 250, 192, 100, 100, 0 },
	{ { 2, 6, 8, 2 }, 250, 192, 100, 100, 200 }, { { 2, 6, 8, 2 }, 250, 192, 4000, 100, 200 },
	{ { 2, 2, 2, 2 }, 250, 16, 10, 100, 16 },    { { 2, 2, 2, 2 }, 250, 16, 500, 20, 16 },
	{ { 2, 2, 2, 2 }, 100, 16, 100, 100, 16 },   { { 2, 2, 2, 2 }, 1000, 3, 900, 100, 0 },
};

TEST_TABLE(a_limit_holds_and_its_container_runs_in_every_period, limit_cases)
{
	typeof(*limit_cases) it = limit_cases[number];

	tick_ns = SECOND / it.hz;
	attach(it.machine);
	watched_entity = add_entity(.tier = TIER_NORMAL, .request = it.limit, .limit = it.limit,
				    .period_us = it.period_ms * 1000);
	spawn(watched_entity, it.threads);
	spawn(add_entity(.tier = TIER_BACKGROUND), it.neighbours);
	check_when_settled = note_stand_still;
	measure(SECOND, 6 * SECOND);
	expect_near(millicores(watched_entity), it.limit);
	expect_at_most((double)longest_stand_still / MS, it.period_ms);
}

TEST(a_pod_limit_binds_its_containers_together)
{
	u32 pod, few, many;

	attach_cores(4, 2);
	pod = add_entity(.tier = TIER_NORMAL, .limit = 700);
	few = add_entity(.tier = TIER_NORMAL, .request = 100, .parent = pod);
	many = add_entity(.tier = TIER_NORMAL, .request = 100, .parent = pod, .limit = 600);
	spawn(few, 2);
	spawn(many, 8);
	measure(SECOND, 8 * SECOND);
	expect_near(millicores(few) + millicores(many), 700);
	/* With CPUs to spare, the default kernel would split it by their numbers of threads. */
	expect_between(millicores(few), 140, 350);
}

/* In the second case, the limit is their pod's. */
TEST_CASES(threads_that_sleep_in_several_domains_get_their_whole_limit, 2)
{
	u32 pod, entity;
	struct thread *first;

	attach((struct machine){ 2, 3, 1, 2 });
	pod = add_entity(.tier = TIER_NORMAL, .limit = number ? 200 : 4000);
	entity = add_entity(.tier = TIER_NORMAL, .parent = pod, .limit = number ? 0 : 200);
	first = spawn(entity, nr_domains, .run = MS, .sleep = 6 * MS);
	for (s32 domain = 0; domain < (s32)nr_domains; domain++)
		pin(&first[domain], 2 * domain, 2 * domain + 1);
	measure(SECOND, 8 * SECOND);
	expect_near(millicores(entity), 200);
	expect_at_most(longest_wait_ms(entity), 300);
}

TEST(threads_that_pass_messages_cannot_slip_past_a_limit)
{
	u32 entity;

	attach_cores(4, 2);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100, .limit = 300);
	spawn_pair(entity, 20 * US);
	spawn_pair(entity, 20 * US);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(entity), 300);
}

static const u32 bursts_ms[] = { 0, 20 };

TEST_TABLE(an_idle_container_saves_up_its_quota_and_its_burst, bursts_ms)
{
	u32 entity;

	attach_cores(1, 1);
	entity =
		add_entity(.tier = TIER_NORMAL, .limit = 200, .burst_us = bursts_ms[number] * 1000);
	run_for(SECOND);
	spawn(entity, 1);
	measure(0, SECOND);
	/* Over one second, a millicore is a millisecond. The last slice can overdraw. */
	expect_between(millicores(entity) - 200 - 20, bursts_ms[number], bursts_ms[number] + 5);
}

TEST(an_owner_exceeds_its_limit_on_its_own_cores_and_nowhere_else)
{
	u32 owner;

	attach_cores(4, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .limit = 1000, .max_claims = 1);
	give_cpus(owner, 2, 3, false);
	spawn(owner, 8);
	measure(SECOND, 4 * SECOND);
	expect_near(millicores(owner), 2000);
}

static const struct {
	struct machine machine;
	u32 hz, limit;
} pinned_cases[] = {
	{ { 1, 1, 4, 1 }, 250, 200 }, { { 1, 2, 1, 1 }, 250, 200 },  { { 1, 2, 1, 1 }, 250, 50 },
	{ { 1, 2, 1, 1 }, 100, 800 }, { { 2, 2, 1, 1 }, 1000, 200 }, { { 2, 2, 1, 1 }, 250, 800 },
	{ { 2, 2, 1, 1 }, 250, 50 },  { { 2, 6, 1, 1 }, 250, 200 },  { { 2, 6, 1, 1 }, 250, 800 },
};

TEST_TABLE(pinned_threads_of_a_throttled_container_each_get_a_part, pinned_cases)
{
	typeof(*pinned_cases) it = pinned_cases[number];
	struct thread *pinned;
	double even;

	tick_ns = SECOND / it.hz;
	attach(it.machine);
	even = (double)it.limit / nr_cpus;
	pinned = spawn(add_entity(.tier = TIER_NORMAL, .limit = it.limit), nr_cpus);
	for_each_cpu(cpu) pin(&pinned[cpu], cpu, cpu);
	measure(SECOND, 20 * SECOND);
	expect_near(millicores(pinned->entity), it.limit);
	for_each_cpu(cpu) expect_between(thread_millicores(&pinned[cpu]), even / 2, even * 1.5);
}

/* Busy threads stay on their NUMA node, unless that would cost them more than the move. */
#pragma once

#include "node.h"

static void spawn_busy_containers(u32 count)
{
	for (u32 i = 0; i < count; i++)
		spawn(add_entity(.tier = TIER_NORMAL, .request = 100), 1);
}

/* Returns how often the containers' threads changed node. */
static double node_changes(void)
{
	double changes = 0;

	for_each_thread(t) changes += t->entity == SYSTEM_ENTITY ? 0 : (double)t->node_changes;
	return changes;
}

static const u32 threads_on_eight_cpus[] = { 7, 9, 12, 17 };

TEST_TABLE(a_busy_thread_seldom_changes_numa_node, threads_on_eight_cpus)
{
	attach((struct machine){ 2, 1, 2, 2 });
	spawn_busy_containers(threads_on_eight_cpus[number]);
	spawn(SYSTEM_ENTITY, 2, .run = 200 * US, .sleep = 7 * MS);
	measure(SECOND, 10 * SECOND);
	expect_at_most(node_changes() / 10.0 / threads_on_eight_cpus[number], 0.2);
}

/* Each NUMA node has kernel threads of its own, such as kcompactd. */
static const struct {
	u64 run;
	bool is_worth_moving;
} node_bound_work[] = { { 20 * US, false }, { 700 * US, false }, { 30 * MS, true } };

TEST_TABLE(a_preempted_thread_waits_a_moment_before_it_leaves_its_numa_node, node_bound_work)
{
	typeof(*node_bound_work) it = node_bound_work[number];
	struct thread *busy;

	attach((struct machine){ 2, 1, 2, 1 });
	busy = spawn(add_entity(.tier = TIER_NORMAL, .request = 100), 3);
	for (s32 node = 0; node < 2; node++) {
		struct thread *worker =
			spawn(SYSTEM_ENTITY, 1, .run = it.run, .sleep = (170 + 41 * node) * MS);

		worker->task.flags = PF_KTHREAD;
		pin(worker, 2 * node, 2 * node + 1);
	}
	measure(SECOND, 10 * SECOND);
	if (it.is_worth_moving)
		expect_at_least(millicores(busy->entity), 2950);
	else
		expect_at_most(node_changes(), 0);
}

static const u32 threads_on_four_cpus[] = { 5, 7 };

TEST_TABLE(an_odd_thread_is_not_passed_back_and_forth_between_numa_nodes, threads_on_four_cpus)
{
	attach((struct machine){ 2, 1, 2, 1 });
	spawn_busy_containers(threads_on_four_cpus[number]);
	spawn(SYSTEM_ENTITY, 1, .run = 200 * US, .sleep = 6800 * US);
	measure(5 * SECOND, 30 * SECOND);
	expect_at_most(node_changes(), 4);
}

TEST(numa_nodes_even_out_containers_that_all_started_on_one)
{
	attach((struct machine){ 2, 1, 2, 1 });
	for (u32 i = 0; i < 12; i++)
		pin(spawn(add_entity(.tier = TIER_NORMAL, .request = 10), 1), 0, 1);
	run_for(SECOND);
	for_each_thread(t) pin(t, 0, 3);
	measure(10 * SECOND, 4 * SECOND);
	for_each_thread(t) expect_between(thread_millicores(t), 280, 405);
}

TEST(new_threads_spread_over_the_caches_and_nodes_of_an_idle_machine)
{
	u32 in_domain[MAX_DOMAINS] = {};

	attach((struct machine){ 2, 4, 8, 2 });
	spawn(add_entity(.tier = TIER_NORMAL, .request = 1000), 16);
	run_for(100 * MS);
	for_each_thread(t) in_domain[cpu_specs[t->cpu].domain]++;
	for (u32 domain = 0; domain < nr_domains; domain++)
		expect_near(in_domain[domain], 2);
}

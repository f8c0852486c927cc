/* Weights and limits of cgroups inside a container, and of systemd units. */
#pragma once

#include "node.h"

static const struct {
	u32 cpus, heavy, heavy_threads, light, light_threads;
} weight_cases[] = {
	{ 1, 900, 1, 100, 3 },	{ 1, 9, 1, 1, 3 },	  { 1, 100, 16, 100, 1 },
	{ 4, 300, 4, 100, 32 }, { 2, 10000, 8, 2000, 2 }, { 1, 100, 3, 1, 1 },
};

TEST_TABLE(weights_divide_a_containers_time_and_add_nothing_to_it, weight_cases)
{
	typeof(*weight_cases) it = weight_cases[number];
	struct thread *heavy, *light;
	u32 entity, other, root;

	attach_cores(it.cpus, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100);
	other = add_entity(.tier = TIER_NORMAL, .request = 100);
	root = add_weighted_cgroup(entity, NO_CGROUP, 0);
	heavy = move_to(add_weighted_cgroup(entity, root, it.heavy),
			spawn(entity, it.heavy_threads), it.heavy_threads);
	light = move_to(add_weighted_cgroup(entity, root, it.light),
			spawn(entity, it.light_threads), it.light_threads);
	spawn(other, it.cpus);
	measure(SECOND, 20 * SECOND);
	expect_between(threads_millicores(heavy, it.heavy_threads) /
			       threads_millicores(light, it.light_threads) * it.light / it.heavy,
		       0.95, 1.05);
	expect_near(millicores(entity), millicores(other));
}

TEST(a_new_weight_counts_although_no_thread_sleeps)
{
	u32 entity, root, changed;
	struct thread *one;

	attach_cores(1, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100);
	root = add_weighted_cgroup(entity, NO_CGROUP, 0);
	changed = add_weighted_cgroup(entity, root, 900);
	one = move_to(add_weighted_cgroup(entity, changed, 100), spawn(entity, 1), 1);
	move_to(add_weighted_cgroup(entity, root, 100), spawn(entity, 3), 3);
	run_for(SECOND);
	cgroup_weights[changed].weight = 1;
	measure(SECOND, 20 * SECOND);
	expect_between(thread_millicores(one), 9, 11);
}

/* As system.slice and user.slice do, where most units are asleep. */
TEST(a_weight_counts_only_among_runnable_siblings)
{
	struct thread *unit, *sibling, *session;
	u32 root, system, user;

	attach_cores(1, 1);
	root = add_weighted_cgroup(SYSTEM_ENTITY, NO_CGROUP, 0);
	system = add_weighted_cgroup(SYSTEM_ENTITY, root, 100);
	user = add_weighted_cgroup(SYSTEM_ENTITY, root, 100);
	unit = move_to(add_weighted_cgroup(SYSTEM_ENTITY, system, 300), spawn(SYSTEM_ENTITY, 1), 1);
	sibling = move_to(add_weighted_cgroup(SYSTEM_ENTITY, system, 100), spawn(SYSTEM_ENTITY, 4),
			  4);
	move_to(add_weighted_cgroup(SYSTEM_ENTITY, system, 10000),
		spawn(SYSTEM_ENTITY, 1, .run = 10 * US, .sleep = 50 * MS), 1);
	session = move_to(add_weighted_cgroup(SYSTEM_ENTITY, user, 1), spawn(SYSTEM_ENTITY, 2), 2);
	measure(SECOND, 20 * SECOND);
	expect_near(thread_millicores(unit), 375);
	expect_near(threads_millicores(sibling, 4), 125);
	expect_near(threads_millicores(session, 2), 500);
}

TEST_CASES(weights_add_up_while_threads_race_and_weights_change, 20)
{
	u32 entity, root, last = 0;

	races = true;
	attach_cores(4, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100);
	last = root = add_weighted_cgroup(entity, NO_CGROUP, 0);
	for (u32 i = 0; i < 6; i++)
		last = add_weighted_cgroup(entity, root + random_below(last - root + 1), 100);
	spawn(entity, 8, .run = 250 * US, .sleep = 250 * US);
	for (u32 round = 0; round < 100; round++) {
		move_to(root + random_below(last - root + 1), &threads[random_below(nr_threads)],
			1);
		cgroup_weights[root + 1 + random_below(last - root)].weight =
			1 + random_below(10000);
		run_for(MS);
	}
	for_each_thread(t) t->does.sleep = 0;
	run_for(10 * MS);
	for (u32 cgroup = root; cgroup <= last; cgroup++)
		expect_at_most(cgroup_loads[cgroup].word + cgroup_loads[cgroup].nr_threads, 0);
}

TEST(a_cgroup_with_a_limit_competes_with_its_siblings_by_weight)
{
	struct thread *heavy, *light;
	u32 entity, limited, root;

	attach_cores(1, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100);
	limited = add_nested_limit(entity, 900);
	root = add_weighted_cgroup(entity, NO_CGROUP, 0);
	heavy = move_to(add_weighted_cgroup(limited, root, 400), spawn(limited, 1), 1);
	light = move_to(add_weighted_cgroup(entity, root, 100), spawn(entity, 3), 3);
	measure(SECOND, 10 * SECOND);
	expect_near(thread_millicores(heavy), 800);
	expect_near(threads_millicores(light, 3), 200);
}

TEST(limits_inside_a_container_hold_and_add_nothing_to_its_own)
{
	u32 entity, outer, inner, beside;

	attach_cores(4, 1);
	entity = add_entity(.tier = TIER_NORMAL, .request = 100, .limit = 1500);
	outer = add_nested_limit(entity, 500);
	inner = add_nested_limit(outer, 200);
	beside = add_nested_limit(entity, 1400);
	spawn(outer, 2);
	spawn(inner, 8);
	measure(SECOND, 8 * SECOND);
	expect_near(millicores(inner), 200);
	expect_near(millicores(outer), 300);
	spawn(beside, 4);
	measure(SECOND, 8 * SECOND);
	expect_near(millicores(outer) + millicores(inner) + millicores(beside), 1500);
}

/* In the second case the owner may use shared CPUs too. */
TEST_CASES(a_limit_inside_an_owner_holds_on_its_own_cores, 2)
{
	u32 owner, nested;

	attach_cores(2, 2);
	owner = add_entity(.tier = TIER_CRITICAL, .limit = 2000, .max_claims = 2);
	give_cpus(owner, 2, 3, false);
	nested = add_nested_limit(owner, 200);
	spawn(nested, 4);
	spawn(owner, 1);
	for_each_thread(t) pin(t, number ? 0 : 2, 3);
	measure(SECOND, 8 * SECOND);
	expect_near(millicores(nested), 200);
	expect_at_least(millicores(owner), 900);
}

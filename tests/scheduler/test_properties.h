/*
 * Rules that hold on any node. Each case draws a machine and its containers from its seed, and lets
 * the CPUs race. Times are multiples of one step, so that many events fall at the same instant.
 */
#pragma once

#include "node.h"

#define STEP (250 * US)
#ifndef SEEDS
#define SEEDS 60
#endif

/* Adds tasks that are above the usual rules: exiting ones, kernel threads and lock holders. */
static bool has_kernel_tasks;

static void pin_at_random(struct thread *t)
{
	s32 first = (s32)random_below(nr_cpus);

	pin(t, first, first + (s32)random_below(nr_cpus - first));
}

/* `is_plain` leaves out limits, which rightly keep a thread waiting beside an idle CPU. */
static void build_random_node(bool is_plain)
{
	static const u32 rates[] = { 100, 250, 1000 };
	s32 unowned;

	races = true;
	tick_ns = SECOND / rates[random_below(3)];
	attach((struct machine){ 1 + random_below(2), 1 + random_below(2), 1 + random_below(2),
				 1 + random_below(2) });
	unowned = (s32)nr_cpus;
	for (u32 count = 1 + random_below(5); count; count--) {
		struct entity_spec spec = { .tier = random_below(NR_TIERS), .shares = 100 };
		bool is_owner = spec.tier == TIER_CRITICAL && unowned > (s32)smt_width;
		u32 entity;

		spec.request = is_low_tier(spec.tier) || is_owner ? 0 : 50 + random_below(100);
		spec.limit = is_plain || random_below(2) ? 0 : 50 + random_below(1500);
		spec.max_claims = is_owner || spec.tier == TIER_CRITICAL ? 1 : 0;
		spec.is_confined = is_owner && !random_below(3);
		spec.has_roles = !random_below(3);
		spec.claims_while_running = spec.has_roles && spec.tier == TIER_HIGH;
		spec.narrows_affinity = spec.is_confined || spec.has_roles;
		entity = add_entity_with(spec);
		if (is_owner) {
			unowned -= (s32)smt_width;
			give_cpus(entity, unowned, unowned + (s32)smt_width - 1, random_below(2));
		}
		for (u32 size = 1 + random_below(nr_cpus); size; size--) {
			struct thread *t = spawn(entity, 1, .run = STEP * random_below(8),
						 .sleep = STEP * (1 + random_below(8)));

			if (!random_below(4))
				pin_at_random(t);
			t->role.gpu_domains = random_below(BIT(nr_domains));
			if (!is_plain && has_kernel_tasks && !random_below(4))
				t->task.flags = random_below(2) ? PF_EXITING : PF_KTHREAD;
			t->task.__state = t->task.flags == PF_KTHREAD ? TASK_UNINTERRUPTIBLE : 0;
			if (!is_plain && has_kernel_tasks && !random_below(4))
				t->does.in_kernel = t->does.run / 2;
		}
	}
}

/* Runs the node in short stretches, and changes some thread's affinity after each. */
static void run_with_churn(u64 duration)
{
	for (u64 until = now + duration; now < until;) {
		run_for(40 * STEP);
		pin_at_random(&threads[random_below(nr_threads)]);
	}
}

static bool may_use(const struct thread *t, s32 cpu)
{
	return is_allowed(t, cpu) && fence_admits(t->entity, cpu) &&
	       (!t->state.is_narrowed || affinity_has(&t->state, cpu));
}

static bool is_pinned_outsider(const struct thread *t)
{
	for_each_cpu(cpu)
	{
		if (may_use(t, cpu))
			return false;
	}
	return true;
}

static void check_fence(void)
{
	for_each_cpu(cpu)
	{
		const struct thread *t = model_cpus[cpu].current;

		if (t && !(is_allowed(t, cpu) && (may_use(t, cpu) || is_pinned_outsider(t))))
			fail("thread %d of entity %u runs on CPU %d", t->task.pid, t->entity, cpu);
	}
}

/* A claim that outlasts a sleep is released when the domain's timer next finds it expired. */
static bool was_claimed_lately(s32 cpu)
{
	u32 domain = cpu_specs[cpu].domain;

	for_each_bit(index, core_of(cpu) & domains[domain].claimed) {
		s32 claimer = cpu_at(domain, index);

		if (!is_idle(claimer) || now <= cpus[claimer].claimed_until + CLAIM_AFTER_SLEEP)
			return true;
	}
	return false;
}

/* Returns whether the thread was preempted in another NUMA node, and may still wait for that. */
static bool waits_for_its_node(const struct thread *t, s32 cpu)
{
	return !t->state.is_asleep && now < t->waiting_since + NODE_WAIT &&
	       !in_same_node(cpu_specs[t->cpu].domain, cpu_specs[cpu].domain);
}

/* A CPU may stay idle beside a task for as long as the shortest timer, if their events collided. */
static void check_no_idle_cpu_beside_work(void)
{
	static u64 since[MAX_THREADS];

	for_each_thread(t)
	{
		s32 idle = NO_CPU;

		for_each_cpu(cpu)
		{
			if (is_runnable(t) && !is_running(t) && is_idle(cpu) && may_use(t, cpu) &&
			    !waits_for_its_node(t, cpu) &&
			    !(is_low_tier(entity_specs[t->entity].tier) && was_claimed_lately(cpu)))
				idle = cpu;
		}
		if (idle == NO_CPU)
			since[t - threads] = 0;
		else if (!since[t - threads])
			since[t - threads] = now;
		else if (now > since[t - threads] + MIN_SLICE)
			fail("CPU %d has been idle for %llu µs while thread %d of entity %u waits",
			     idle, (now - since[t - threads]) / US, t->task.pid, t->entity);
	}
}

/* Every count that the scheduler keeps must match what is really there. */
static void check_counts(void)
{
	static u32 waiting[MAX_DOMAINS][16], runnable[16];
	static u64 reserved[16];

	memset(waiting, 0, sizeof(waiting));
	memset(runnable, 0, sizeof(runnable));
	memset(reserved, 0, sizeof(reserved));
	for_each_thread(t)
	{
		if (t->state.queue)
			waiting[(t->state.queue - 1) / MAX_ENTITIES][t->entity]++;
		runnable[t->entity] += is_runnable(t) && entity_specs[t->entity].max_claims;
	}
	for_each_cpu(cpu)
	{
		if (cpus[cpu].reserved_limit && is_idle(cpu))
			fail("idle CPU %d has quota reserved", cpu);
		reserved[cpus[cpu].reserved_limit] += cpus[cpu].reserved_amount;
		if (cpus[cpu].cpu_queue_length != (u64)cpu_dsqs[cpu].length)
			fail("the count of CPU %d's own queue is wrong", cpu);
	}
	for (u32 entity = FIRST_FREE_ENTITY; entity < nr_entities; entity++) {
		if (entities[entity].nr_runnable != runnable[entity] ||
		    entities[entity].limit_reserved != reserved[entity])
			fail("the counts of entity %u are wrong", entity);
		for (u32 domain = 0; domain < nr_domains; domain++) {
			u64 lists = *list_word(domain, entity_specs[entity].tier, 0) |
				    *list_word(domain, THROTTLED_LIST, 0);
			u32 length = queue_length(&queue_map[queue_number(entity, domain)]);

			if (length != waiting[domain][entity] || (length && !(lists & BIT(entity))))
				fail("the queue of entity %u is miscounted or not listed", entity);
		}
	}
}

TEST_CASES(no_wake_up_is_lost_and_no_cpu_idles_beside_work_it_may_do, SEEDS)
{
	build_random_node(true);
	check_when_settled = check_no_idle_cpu_beside_work;
	run_with_churn(200 * MS);
}

TEST_CASES(the_fence_holds, SEEDS)
{
	build_random_node(false);
	check_when_settled = check_fence;
	run_for(200 * MS);
}

TEST_CASES(counts_and_reservations_add_up, SEEDS)
{
	build_random_node(false);
	check_when_settled = check_counts;
	run_with_churn(200 * MS);
}

TEST(a_waiting_thread_that_moves_to_another_class_is_no_longer_counted)
{
	struct thread *pair, *waiting;

	attach_cores(1, 1);
	pair = spawn(add_entity(.tier = TIER_CRITICAL, .request = 500, .max_claims = 1), 2);
	run_for(10 * MS);
	waiting = is_running(pair) ? pair + 1 : pair;
	remove_from_dsq(waiting);
	waiting->task.scx.flags &= ~SCX_TASK_QUEUED;
	temper_disable(&waiting->task);
	check_when_settled = check_counts;
	run_for(10 * MS);
	expect_between(queue_length(&queue_map[queue_number(waiting->entity, 0)]), 0, 0);
}

TEST_CASES(no_mix_of_tasks_keeps_the_cpus_rescheduling_or_one_thread_waiting, SEEDS)
{
	has_kernel_tasks = true;
	build_random_node(false);
	for (u32 round = 0; round < 20; round++) {
		run_with_churn(10 * MS);
		run_real_time((s32)random_below(nr_cpus), STEP * (1 + random_below(80)));
	}
	/* Real tasks finish exiting, and real kernel threads sleep. */
	for_each_thread(t)
	{
		if (t->task.flags)
			t->does = (struct behaviour){ .run = STEP };
	}
	races = false;
	measure(0, 7 * SECOND);
	for (u32 entity = FIRST_FREE_ENTITY; entity < nr_entities; entity++)
		expect_at_most(longest_wait_ms(entity), 5000);
}

TEST_CASES(nobody_exceeds_a_limit_and_busy_containers_get_their_request, SEEDS)
{
	build_random_node(false);
	races = false;
	measure(500 * MS, 4 * SECOND);
	for (u32 entity = FIRST_FREE_ENTITY; entity < nr_entities; entity++) {
		const struct entity_spec *spec = &entity_specs[entity];
		bool is_busy = false;

		for_each_thread(t) is_busy |= t->entity == entity && !t->does.run &&
					      t->task.nr_cpus_allowed == (int)nr_cpus;
		/* Up to a period's quota may have been saved before the window. */
		if (spec->limit && !spec->owned_domains)
			expect_at_most(millicores(entity), 1.03 * spec->limit);
		if (is_busy)
			expect_at_least(millicores(entity),
					0.95 * min(spec->request, spec->limit ?: -1U));
	}
}

/* What tests are written in: building a node as user space would, and checking what it did. */
#pragma once

#include "core.h"

struct machine {
	u32 nodes, caches_per_node, cores_per_cache, threads_per_core;
};

static struct kernfs_node kernfs_nodes[MAX_CGROUPS];
static struct cgroup cgroups[MAX_CGROUPS];

static void register_cgroup(u32 id, struct membership membership)
{
	kernfs_nodes[id].id = id;
	cgroup_map[id] = membership;
	cgroups[id].kn = &kernfs_nodes[id];
}

static void register_entity(u32 entity, struct entity_spec spec)
{
	spec.account = spec.account ?: entity;
	spec.shares = spec.shares ?: max(spec.request * 1024 / 1000, 2);
	spec.period_us = spec.period_us ?: 100000;
	entity_specs[entity] = spec;
	register_cgroup(entity, (struct membership){ entity, NO_CGROUP });
	forgive_debt(&entity);
}

/*
 * Attaches the scheduler. CPUs are numbered in order, so on two threads a core is 0-1, 2-3, and so
 * on.
 */
static void attach(struct machine machine)
{
	u32 width = machine.cores_per_cache * machine.threads_per_core;

	nr_domains = machine.nodes * machine.caches_per_node;
	nr_cpus = nr_domains * width;
	smt_width = machine.threads_per_core;
	for_each_cpu(cpu)
	{
		u32 domain = cpu / width, index = cpu % width;
		struct domain_spec *spec = &domain_specs[domain];

		cpu_specs[cpu] = (struct cpu_spec){ .bit = BIT(index),
						    .core = (BIT(smt_width) - 1)
							    << (index - index % smt_width),
						    .domain = domain,
						    .online = 1 };
		spec->cpus[index] = cpu;
		spec->shared = spec->all |= BIT(index);
		spec->nr_shared++;
		spec->first_of_core |= index % smt_width ? 0 : BIT(index);
		spec->reserved |= cpu < (s32)smt_width ? BIT(index) : 0;
		spec->same_node = spec->same_package =
			(BIT(machine.caches_per_node) - 1)
			<< (domain - domain % machine.caches_per_node);
		model_cpus[cpu].local.exists = true;
	}
	global_dsq.exists = true;
	plugin_tgid = -1;
	first_wait_bound_ns = 16 * US;
	nr_entities = FIRST_FREE_ENTITY;
	register_entity(SYSTEM_ENTITY, (struct entity_spec){ .tier = TIER_NORMAL, .request = 500 });
	if (temper_init())
		fail("the scheduler did not attach");
	kick_every_cpu(NULL);
	settle();
}

/* Attaches it to a machine with one cache. */
static void attach_cores(u32 cores, u32 threads_per_core)
{
	attach((struct machine){ 1, 1, cores, threads_per_core });
}

static u32 add_entity_with(struct entity_spec spec)
{
	u32 entity = nr_entities, count = entity + 1;

	grow_entities(&count);
	register_entity(entity, spec);
	generation++;
	return entity;
}

#define add_entity(fields...) add_entity_with((struct entity_spec){ fields })

/* Adds the entity of a cgroup with a limit, below a container or below another such entity. */
static u32 add_nested_limit(u32 parent, u32 limit)
{
	struct entity_spec spec = entity_specs[parent], *account = &entity_specs[spec.account];

	spec.limit = limit;
	spec.request = 0;
	spec.parent = parent;
	spec.next_in_account = account->next_in_account;
	return account->next_in_account = add_entity_with(spec);
}

/* Adds a cgroup with a weight, whose tasks are in the entity. With NO_CGROUP, it is a root. */
static u32 add_weighted_cgroup(u32 entity, u32 parent, u32 weight)
{
	static u32 last;
	u32 cgroup = ++last;

	cgroup_weights[cgroup] =
		(struct cgroup_weight){ weight, parent, cgroup_weights[parent].root ?: cgroup };
	register_cgroup(MAX_ENTITIES + cgroup, (struct membership){ entity, cgroup });
	return cgroup;
}

/* Gives the entity the CPUs from `first` to `last`, and lends them if asked. */
static void give_cpus(u32 entity, s32 first, s32 last, bool lent)
{
	for (s32 cpu = first; cpu <= last; cpu++) {
		struct domain_spec *domain = &domain_specs[cpu_specs[cpu].domain];

		cpu_specs[cpu].owner = entity;
		entity_specs[entity].owned_domains |= BIT(cpu_specs[cpu].domain);
		domain->shared &= ~cpu_specs[cpu].bit;
		domain->lent |= lent ? cpu_specs[cpu].bit : 0;
		domain->nr_shared--;
	}
	generation++;
	kick_every_cpu(NULL);
	send_kicks();
}

/* Sets a thread's affinity as sched_setaffinity() does, whether it runs, waits or sleeps. */
static void pin(struct thread *t, s32 first, s32 last)
{
	bool was_running = is_running(t);

	memset(t->affinity, 0, sizeof(t->affinity));
	for (s32 cpu = first; cpu <= last; cpu++)
		t->affinity[cpu / 64] |= BIT(cpu);
	t->task.nr_cpus_allowed = last - first + 1;
	temper_set_cpumask(&t->task, t->task.cpus_ptr);
	if (!is_runnable(t) || (was_running && is_allowed(t, t->cpu)))
		return;
	this_cpu = t->cpu;
	if (was_running) {
		temper_stopping(&t->task, false);
		model_cpus[t->cpu].current = NULL;
		model_cpus[t->cpu].must_reschedule = true;
		t->waiting_since = now;
	}
	remove_from_dsq(t);
	move_to_cpu(t, is_allowed(t, t->cpu) ? t->cpu : first);
	enqueue_thread(t, 0);
	model_cpus[t->cpu].must_reschedule |= is_idle(t->cpu);
	send_kicks();
}

/* Forks threads, which start when time next passes. Returns the first; the others follow it. */
static struct thread *spawn_with(u32 entity, u32 count, struct behaviour does)
{
	struct thread *first = &threads[nr_threads];

	if (nr_threads + count > MAX_THREADS)
		fail("the model has room for %d threads", MAX_THREADS);
	for (struct thread *t = first; t < first + count; t++) {
		t->task.pid = t->task.tgid = (int)++nr_threads;
		t->task.scx.weight = 100;
		t->task.cpus_ptr = &t->task.cpus_mask;
		t->task.cgroups = &t->css_set;
		t->css_set.dfl_cgrp = &cgroups[entity];
		t->entity = entity;
		t->does = does;
		t->run_left = does.run;
		t->wakes_at = now;
		temper_init_task(&t->task, NULL);
		pin(t, 0, (s32)nr_cpus - 1);
	}
	return first;
}

#define spawn(entity, count, fields...) spawn_with(entity, count, (struct behaviour){ fields })

/* Moves threads to a cgroup from add_weighted_cgroup(), and returns the first. */
static struct thread *move_to(u32 cgroup, struct thread *first, u32 count)
{
	for (struct thread *t = first; t < first + count; t++)
		t->css_set.dfl_cgrp = &cgroups[MAX_ENTITIES + cgroup];
	return first;
}

/* Makes two threads that pass a message back and forth, each working for `run`. */
static struct thread *spawn_pair(u32 entity, u64 run)
{
	struct thread *pair = spawn(entity, 2, .run = run);

	pair[0].does.wakes = &pair[1];
	pair[1].does.wakes = &pair[0];
	pair[1].wakes_at = 0;
	return pair;
}

static void run_real_time(s32 cpu, u64 duration)
{
	model_cpus[cpu].real_time_until = now + duration;
	model_cpus[cpu].must_reschedule = true;
}

static u64 window;
static u64 runtime_before[MAX_THREADS];

/* Lets the node settle for `warm_up`, and then takes the figures below over `duration`. */
static void measure(u64 warm_up, u64 duration)
{
	run_for(warm_up);
	for_each_thread(t)
	{
		runtime_before[t - threads] = t->task.se.sum_exec_runtime;
		t->longest_wait = t->time_alone_on_core = t->runs = 0;
		t->migrations = t->node_changes = 0;
		t->waiting_since = now;
	}
	nr_dispatches = nr_wakeups = nr_timers_fired = 0;
	run_for(window = duration);
}

static u64 runtime_of(const struct thread *t)
{
	return t->task.se.sum_exec_runtime - runtime_before[t - threads];
}

static double thread_millicores(const struct thread *t)
{
	return 1000.0 * (double)runtime_of(t) / (double)window;
}

static double threads_millicores(const struct thread *first, u32 count)
{
	double sum = 0;

	for (const struct thread *t = first; t < first + count; t++)
		sum += thread_millicores(t);
	return sum;
}

static double millicores(u32 entity)
{
	double sum = 0;

	for_each_thread(t) sum += t->entity == entity ? thread_millicores(t) : 0;
	return sum;
}

/* Returns the longest that one of the entity's threads has waited, counting waits that go on. */
static double longest_wait_ms(u32 entity)
{
	u64 longest = 0;

	for_each_thread(t)
	{
		if (t->entity != entity)
			continue;
		longest = max(longest, t->longest_wait);
		if (is_runnable(t) && !is_running(t))
			longest = max(longest, now - t->waiting_since);
	}
	return (double)longest / MS;
}

static double percent_alone_on_core(const struct thread *t)
{
	return 100.0 * (double)t->time_alone_on_core / (double)runtime_of(t);
}

static void expect_within(const char *what, double value, double low, double high)
{
	if (getenv("VERBOSE"))
		printf("    %s is %.2f\n", what, value);
	if (!(value >= low && value <= high))
		fail("%s is %.2f, and should be from %.2f to %.2f", what, value, low, high);
}

#define expect_between(value, low, high) expect_within(#value, (double)(value), low, high)
#define expect_at_most(value, high) expect_between(value, 0, high)
#define expect_at_least(value, low) expect_between(value, low, __builtin_inf())
#define expect_near(value, target) expect_between(value, 0.98 * (target), 1.02 * (target))

/* Each case of a test runs in a process of its own, so it starts with a scheduler just loaded. */
void add_test(const char *name, void (*test)(u32), u32 cases);

#define TEST_CASES(name, cases)                                                                    \
	static void name(u32 number);                                                              \
	__attribute__((constructor)) static void add_##name(void)                                  \
	{                                                                                          \
		add_test(#name, name, cases);                                                      \
	}                                                                                          \
	static void name(u32 number)
#define TEST(name) TEST_CASES(name, 1)
/* The test runs once for each row of a table, and finds its own as `table[number]`. */
#define TEST_TABLE(name, table) TEST_CASES(name, sizeof(table) / sizeof(*(table)))

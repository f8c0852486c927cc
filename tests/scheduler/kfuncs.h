/* The kfuncs, helpers and maps that the scheduler calls, with the checks that would eject it. */
#pragma once

#include "model.h"

static struct dsq entity_dsqs[MAX_DOMAINS * MAX_ENTITIES], rescue_dsqs[MAX_CPUS],
	cpu_dsqs[MAX_CPUS];
static struct dsq global_dsq;
static struct queue queue_map[MAX_DOMAINS * MAX_ENTITIES];
static struct entity_stats stats_map[MAX_ENTITIES];
/* Each entity has a cgroup whose id is its slot. The ids of weighted cgroups follow those. */
#define MAX_CGROUPS (MAX_ENTITIES + MAX_WEIGHTED_CGROUPS)
static struct membership cgroup_map[MAX_CGROUPS];

static struct dsq *find_dsq(u64 id, s32 local_cpu)
{
	if (id == SCX_DSQ_GLOBAL)
		return &global_dsq;
	if (id == SCX_DSQ_LOCAL)
		return &model_cpus[local_cpu].local;
	if ((id & SCX_DSQ_LOCAL_ON) == SCX_DSQ_LOCAL_ON)
		return &model_cpus[(u32)id].local;
	if (id >> 32)
		return id >> 32 == 1 ? &rescue_dsqs[(u32)id] : &cpu_dsqs[(u32)id];
	return &entity_dsqs[id];
}

enum place { AT_HEAD, AT_TAIL, BY_VTIME };

static void add_to_dsq(struct dsq *dsq, struct thread *t, enum place place)
{
	struct thread **link = &dsq->first;

	if (!dsq->exists)
		fail("a task was put in a DSQ that does not exist");
	while (*link && (place == AT_TAIL ||
			 (place == BY_VTIME &&
			  (s64)((*link)->task.scx.dsq_vtime - t->task.scx.dsq_vtime) <= 0)))
		link = &(*link)->next;
	t->next = *link;
	*link = t;
	t->dsq = dsq;
	dsq->length++;
}

static void remove_from_dsq(struct thread *t)
{
	struct thread **link;

	if (!t->dsq)
		return;
	for (link = &t->dsq->first; *link != t; link = &(*link)->next)
		;
	*link = t->next;
	t->dsq->length--;
	t->dsq = NULL;
}

static void move_to_cpu(struct thread *t, s32 cpu)
{
	if (t->cpu == cpu)
		return;
	t->migrations++;
	if (!(domain_specs[cpu_specs[cpu].domain].same_node & BIT(cpu_specs[t->cpu].domain)))
		t->node_changes++;
	t->cpu = cpu;
}

static bool take_first_allowed(struct dsq *dsq)
{
	for (struct thread *t = dsq->first; t; t = t->next) {
		if (is_allowed(t, this_cpu)) {
			remove_from_dsq(t);
			move_to_cpu(t, this_cpu);
			add_to_dsq(&model_cpus[this_cpu].local, t, AT_TAIL);
			return true;
		}
	}
	return false;
}

bool bpf_cpumask_test_cpu(u32 cpu, const struct cpumask *mask)
{
	return is_allowed((void *)mask - offsetof(struct thread, task.cpus_mask), (s32)cpu);
}

s32 scx_bpf_create_dsq(u64 id, s32 node)
{
	if (find_dsq(id, 0)->exists)
		fail("a DSQ was created twice");
	find_dsq(id, 0)->exists = true;
	return 0;
}

s32 scx_bpf_dsq_nr_queued(u64 id)
{
	return find_dsq(id, this_cpu)->length;
}

void scx_bpf_kick_cpu(s32 cpu, u64 flags)
{
	struct model_cpu *kicker = &model_cpus[this_cpu];

	if (cpu < 0 || cpu >= (s32)nr_cpus)
		fail("CPU %d was kicked", cpu);
	if (flags == SCX_KICK_IDLE && !is_idle(cpu) && !model_cpus[cpu].is_locked)
		return;
	kicker->kicks[kicker->nr_kicks].cpu = cpu;
	kicker->kicks[kicker->nr_kicks++].flags = flags;
}

s32 scx_bpf_task_cpu(const struct task_struct *p)
{
	return ((const struct thread *)p)->cpu;
}

bool scx_bpf_task_set_slice(struct task_struct *p, u64 slice)
{
	p->scx.slice = slice;
	return true;
}

void scx_bpf_cpuperf_set(s32 cpu, u32 performance)
{
	model_cpus[cpu].governor_calls++;
}

void bpf_rcu_read_lock(void)
{
}

void bpf_rcu_read_unlock(void)
{
}

/* The model has one clock, which is always right. */
struct rq *scx_bpf_locked_rq(void)
{
	return NULL;
}

/* An iterator holds its DSQ, and the last task that it returned and that is still there. */
int bpf_iter_scx_dsq_new(struct bpf_iter_scx_dsq *it, u64 id, u64 flags)
{
	*it = (struct bpf_iter_scx_dsq){ { (u64)find_dsq(id, this_cpu) } };
	return 0;
}

struct task_struct *bpf_iter_scx_dsq_next(struct bpf_iter_scx_dsq *it)
{
	struct dsq *dsq = (void *)it->opaque[0];
	struct thread *kept = (void *)it->opaque[1], *last = (void *)it->opaque[2], *next;

	if (last && last->dsq == dsq)
		kept = last;
	next = kept && kept->dsq == dsq ? kept->next : dsq->first;
	it->opaque[1] = (u64)kept;
	it->opaque[2] = (u64)next;
	return next ? &next->task : NULL;
}

void bpf_iter_scx_dsq_destroy(struct bpf_iter_scx_dsq *it)
{
}

bool scx_bpf_dsq_insert___v2___weak(struct task_struct *p, u64 id, u64 slice, u64 flags)
{
	struct thread *t = (struct thread *)p;

	if (t->insertion.is_pending || t->dsq)
		fail("a task was queued twice");
	if ((id & SCX_DSQ_LOCAL_ON) == SCX_DSQ_LOCAL_ON)
		fail("a task was pushed to another CPU, which a cpuset change turns into an "
		     "ejection");
	p->scx.slice = slice;
	t->insertion = (typeof(t->insertion)){ .dsq = id, .flags = flags, .is_pending = true };
	return true;
}

bool __scx_bpf_dsq_insert_vtime(struct task_struct *p, struct scx_bpf_dsq_insert_vtime_args *args)
{
	scx_bpf_dsq_insert___v2___weak(p, args->dsq_id, args->slice, args->enq_flags);
	p->scx.dsq_vtime = args->vtime;
	return ((struct thread *)p)->insertion.is_sorted = true;
}

bool scx_bpf_dsq_move_to_local___v2___weak(u64 id, u64 flags)
{
	if (!model_cpus[this_cpu].is_dispatching || !find_dsq(id, this_cpu)->exists)
		fail("a task was taken outside a dispatch, or from a DSQ that does not exist");
	trace("tries DSQ %llx, which holds %d", id, find_dsq(id, this_cpu)->length);
	return take_first_allowed(find_dsq(id, this_cpu));
}

bool scx_bpf_dsq_move(struct bpf_iter_scx_dsq *it, struct task_struct *p, u64 id, u64 flags)
{
	struct thread *t = (struct thread *)p;

	if (t->dsq != (struct dsq *)it->opaque[0])
		return false;
	if (id == SCX_DSQ_LOCAL && !is_allowed(t, this_cpu))
		fail("a task was moved to a CPU outside its affinity");
	remove_from_dsq(t);
	if (id == SCX_DSQ_LOCAL)
		move_to_cpu(t, this_cpu);
	add_to_dsq(find_dsq(id, this_cpu), t, AT_TAIL);
	return true;
}

void *bpf_map_lookup_elem(void *map, const void *key)
{
	u32 index = *(const u32 *)key;

	if (map == &queues)
		return index < nr_domains * MAX_ENTITIES ? &queue_map[index] : NULL;
	if (map == &timers)
		return index <= SWEEP_TIMER ? &model_timers[index].entry : NULL;
	if (map == &entity_stats)
		return index < MAX_ENTITIES ? &stats_map[index] : NULL;
	return &cgroup_map[index];
}

void *bpf_task_storage_get(void *map, struct task_struct *p, void *value, u64 flags)
{
	struct thread *t = (struct thread *)p;

	if (!t)
		return NULL;
	if (map != &tasks)
		return &t->role;
	if (t->has_no_state && flags) {
		t->has_no_state = t->allocations_to_fail;
		t->allocations_to_fail -= t->has_no_state;
	}
	return t->has_no_state ? NULL : &t->state;
}

u64 bpf_ktime_get_ns(void)
{
	return now;
}

u32 bpf_get_smp_processor_id(void)
{
	return this_cpu;
}

u64 bpf_get_current_pid_tgid(void)
{
	return 0;
}

struct task_struct *bpf_get_current_task_btf(void)
{
	return (struct task_struct *)model_cpus[this_cpu].current;
}

long bpf_probe_read_kernel_str(void *to, u32 size, const void *from)
{
	return snprintf(to, size, "%s", (const char *)from);
}

long bpf_timer_init(struct bpf_timer *timer, void *map, u64 flags)
{
	return 0;
}

long bpf_timer_set_callback(struct bpf_timer *timer, void *callback)
{
	((struct model_timer *)timer)->callback = callback;
	return 0;
}

long bpf_timer_start(struct bpf_timer *timer, u64 delay, u64 flags)
{
	/* The kernel allocates only where it cannot start the timer at once, as under a lock. */
	if (timers_fail && model_cpus[this_cpu].is_locked)
		return -ENOMEM;
	trace("sets timer %td to %llu µs", (struct model_timer *)timer - model_timers, delay / US);
	((struct model_timer *)timer)->fires_at = now + delay;
	((struct model_timer *)timer)->cpu = this_cpu;
	return 0;
}

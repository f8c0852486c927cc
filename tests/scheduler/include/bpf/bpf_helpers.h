/* Stands in for libbpf's header of this name, so that bpf/ compiles as ordinary C. */
#pragma once

#include <stddef.h>

#define SEC(name)
#define __ksym
#define __weak
#define __arg_trusted
#define __arg_nonnull
#undef __always_inline
#define __always_inline inline __attribute__((always_inline))
#define __noinline __attribute__((noinline))
#define __uint(name, value) int(*name)[value]
#define __type(name, type) typeof(type) *name

/* The scheduler asks for the newest name of each kfunc first, and the model has only those. */
#define bpf_ksym_exists(kfunc) true

/*
 * The scheduler has this around each atomic and each array index, so it is where races can happen.
 */
#ifdef COUNT_INSTRUCTIONS
#define barrier_var(variable) asm volatile("" : "+r"(variable))
#else
#define barrier_var(variable) let_another_cpu_run()
#endif
void let_another_cpu_run(void);

struct bpf_timer;
struct task_struct;

void *bpf_map_lookup_elem(void *map, const void *key);
void *bpf_task_storage_get(void *map, struct task_struct *p, void *value, u64 flags);
u64 bpf_ktime_get_ns(void);
u32 bpf_get_smp_processor_id(void);
u64 bpf_get_current_pid_tgid(void);
struct task_struct *bpf_get_current_task_btf(void);
long bpf_probe_read_kernel_str(void *to, u32 size, const void *from);
long bpf_timer_init(struct bpf_timer *timer, void *map, u64 flags);
long bpf_timer_set_callback(struct bpf_timer *timer, void *callback);
long bpf_timer_start(struct bpf_timer *timer, u64 delay, u64 flags);

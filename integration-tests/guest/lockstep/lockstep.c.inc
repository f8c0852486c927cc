/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Runs every vCPU on one host thread, against one clock that counts instructions.
 *
 * In each round every vCPU gets one turn, and the clock moves by a whole turn whether the vCPU ran or
 * not. So guest time says nothing about the host, and all vCPUs have the same speed. A vCPU whose SMT
 * sibling is awake gets only part of its turn.
 *
 * This file is included in QEMU's round-robin accelerator, and replaces its main loop.
 */
#include "hw/boards.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"

#define INSTRUCTIONS_PER_US 500
/* In instructions, so a round takes 4 us. */
#define TURN 2000
/*
 * An idle guest jumps straight to a timer that is this near, since sleeping would take the host longer.
 * It waits for others in real time, or its time-outs would expire while the host is still answering.
 */
#define MAX_SKIPPED_NS (200 * SCALE_US)
/* QEMU's own requests, such as a pause, are looked at after this many rounds at the latest. */
#define MAX_ROUNDS 256
/* An interrupt or a kick can end a run before its first instruction, but not this often in a turn. */
#define MAX_EMPTY_RUNS 8

typedef struct {
    CPUState *cpu;
    /* NULL without SMT. */
    CPUState *sibling;
    /* The instructions that it may still run. */
    int64_t credit;
} LockstepCpu;

static LockstepCpu *lockstep_cpus;
static int lockstep_nr_cpus;
static int lockstep_smt_percent;
/* The instruction count at which the next round begins. */
static int64_t lockstep_next_round;

static void lockstep_init(void)
{
    const char *smt = getenv("LOCKSTEP_SMT");
    CPUState *cpu;

    if (!icount_enabled() || current_machine->smp.threads > 2 ||
        qemu_strtoi(smt, NULL, 10, &lockstep_smt_percent) || lockstep_smt_percent < 1 ||
        lockstep_smt_percent > 100) {
        error_report("use -icount shift=0, at most two threads a core, and LOCKSTEP_SMT=1..100");
        exit(1);
    }
    lockstep_nr_cpus = current_machine->smp.cpus;
    lockstep_cpus = g_new0(LockstepCpu, lockstep_nr_cpus);
    CPU_FOREACH(cpu) {
        lockstep_cpus[cpu->cpu_index].cpu = cpu;
        if (current_machine->smp.threads == 2) {
            lockstep_cpus[cpu->cpu_index ^ 1].sibling = cpu;
        }
    }
    /* A guest that is restored from a snapshot does not start at zero. */
    lockstep_next_round = icount_get_raw();
}

static bool lockstep_sleeps(CPUState *cpu)
{
    return cpu->halted && !(cpu->interrupt_request && cpu_has_work(cpu));
}

static void lockstep_turn(LockstepCpu *own)
{
    CPUState *cpu = own->cpu;
    bool shares_core = own->sibling && !own->sibling->halted;
    int empty_runs = 0;

    /* A turn ends between two translated blocks, and the next one gets what is left. */
    own->credit = MIN(own->credit, TURN) + (shares_core ? TURN * lockstep_smt_percent / 100 : TURN);
    current_cpu = cpu;
    lockstep_out_of_credit = false;
    while (own->credit > 0 && !lockstep_out_of_credit && empty_runs < MAX_EMPTY_RUNS &&
           !lockstep_sleeps(cpu)) {
        int64_t ran;

        if (!cpu_work_list_empty(cpu)) {
            BQL_LOCK_GUARD();
            qemu_wait_io_event_common(cpu);
        }
        if (cpu->stop || cpu->stopped) {
            return;
        }
        cpu->icount_budget = cpu->neg.icount_decr.u16.low = own->credit;
        /* No other thread runs guest code, so tcg_cpu_exec()'s memory barriers are not needed. */
        qatomic_set(&cpu->running, true);
        cpu_exec(cpu);
        qatomic_set(&cpu->running, false);
        ran = own->credit - cpu->neg.icount_decr.u16.low;
        lockstep_count(cpu);
        own->credit -= ran;
        empty_runs += !ran;
    }
    if (cpu->halted) {
        own->credit = 0;
    }
}

/* Returns whether any vCPU ran. */
static bool lockstep_round(void)
{
    bool ran = false;

    for (int index = 0; index < lockstep_nr_cpus; index++) {
        if (!lockstep_sleeps(lockstep_cpus[index].cpu)) {
            /* The turns follow each other on the clock, so that no vCPU sees it go back. */
            lockstep_advance_to(lockstep_next_round + index * TURN);
            lockstep_turn(&lockstep_cpus[index]);
            ran = true;
        }
    }
    lockstep_next_round += lockstep_nr_cpus * TURN;
    lockstep_advance_to(lockstep_next_round);
    return ran;
}

/* Runs rounds until a timer is due, all vCPUs sleep, or QEMU kicks us because either has changed. */
static void lockstep_run_until_timer(void)
{
    int64_t wait_ns = qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL, QEMU_TIMER_ATTR_ALL);
    int64_t rounds = wait_ns < 0 ? MAX_ROUNDS
                                 : DIV_ROUND_UP(wait_ns, TURN * 1000 / INSTRUCTIONS_PER_US);

    if (all_cpu_threads_idle()) {
        if (wait_ns >= 0 && wait_ns <= MAX_SKIPPED_NS) {
            lockstep_next_round += rounds * lockstep_nr_cpus * TURN;
            lockstep_advance_to(lockstep_next_round);
        } else {
            /* QEMU's main thread lets the time pass, and wakes us. */
            qemu_notify_event();
            qemu_cond_wait_bql(first_cpu->halt_cond);
        }
        return;
    }
    qatomic_set(&lockstep_kicked, false);
    bql_unlock();
    rounds = MIN(rounds, MAX_ROUNDS);
    /* Each turn takes this lock too, which costs less while it is held already. */
    WITH_RCU_READ_LOCK_GUARD() {
        while (lockstep_round() && --rounds > 0 && !qatomic_read(&lockstep_kicked)) {
            continue;
        }
    }
    bql_lock();
}

/* Called with the BQL held, once the guest has been started. */
static G_NORETURN void lockstep_main_loop(void)
{
    CPUState *cpu;

    lockstep_init();
    for (;;) {
        if (runstate_is_running()) {
            icount_account_warp_timer();
            icount_handle_deadline();
            lockstep_run_until_timer();
        } else if (all_cpu_threads_idle()) {
            qemu_cond_wait_bql(first_cpu->halt_cond);
        }
        CPU_FOREACH(cpu) {
            current_cpu = cpu;
            qemu_wait_io_event_common(cpu);
        }
    }
}

/*
 * Counts the scheduler's instructions for each wake-up and each dispatch, on a small node and on a
 * large one. These are this machine's instructions for the C in bpf/, without the kernel's side of
 * any kfunc. count-instructions.awk adds the counting to the compiler's output, and knows only
 * x86-64.
 */
#define COUNT_INSTRUCTIONS
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "node.h"

#define DISPATCHES 10000

struct cost {
	double wakeup, dispatch;
};

volatile u64 instructions;
static u64 in_wakeups, in_dispatches;

static void start_counting(void)
{
	instructions = 0;
}

/*
 * All that is not part of a wake-up counts towards dispatches: starting, stopping, idling, timers.
 */
static void stop_counting(bool is_wakeup)
{
	*(is_wakeup ? &in_wakeups : &in_dispatches) += instructions;
}

/* Every container has the same threads, and together they want `load` percent of the node. */
static const struct load {
	const char *name;
	u32 percent;
	bool is_limited;
} loads[] = {
	{ "A third full", 33, false },
	{ "Nearly full", 90, false },
	{ "Overloaded", 200, false },
	{ "Overloaded, all throttled", 200, true },
};

static struct cost count(struct machine machine, u32 containers, struct load load)
{
	u64 run = MS;

	attach(machine);
	for (u32 i = 0; i < containers; i++) {
		u32 wanted = nr_cpus * load.percent * 10 / containers,
		    share = nr_cpus * 500 / containers;
		u32 tier = TIER_HIGH + i % 4;
		u32 entity = add_entity(.tier = tier, .request = is_low_tier(tier) ? 0 : share,
					.limit = load.is_limited ? share : 0);

		for (u32 thread = 0; thread < 3; thread++) {
			struct thread *t = spawn(entity, 1, .run = run + random_below(50) * US,
						 .sleep = run * 3000 / wanted - run);

			t->cpu = (s32)random_below(nr_cpus);
			t->wakes_at += random_below(t->does.sleep);
		}
	}
	measure(200 * MS, 0);
	before_callback = start_counting;
	after_callback = stop_counting;
	while (nr_dispatches < DISPATCHES)
		run_for(100 * US);
	return (struct cost){ (double)in_wakeups / (double)max(nr_wakeups, 1),
			      (double)in_dispatches / (double)nr_dispatches };
}

int main(void)
{
	static const struct machine machines[] = { { 1, 1, 4, 2 }, { 2, 12, 8, 2 } };
	struct cost *costs =
		mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int status;

	puts("| Load | A wake-up: 8 CPUs, 10 containers | 384, 1,000 | Growth | A dispatch: 8, 10 "
	     "| 384, 1,000 | Growth |");
	puts("|---|---|---|---|---|---|---|");
	for (u32 i = 0; i < sizeof(loads) / sizeof(*loads); i++) {
		for (u32 large = 0; large < 2; large++) {
			fflush(stdout);
			if (!fork()) {
				costs[large] = count(machines[large], large ? 1000 : 10, loads[i]);
				exit(0);
			}
			if (wait(&status) < 0 || status)
				return 1;
		}
		printf("| %s | %.0f | %.0f | %.2f | %.0f | %.0f | %.2f |\n", loads[i].name,
		       costs[0].wakeup, costs[1].wakeup, costs[1].wakeup / costs[0].wakeup,
		       costs[0].dispatch, costs[1].dispatch, costs[1].dispatch / costs[0].dispatch);
	}
	return 0;
}

/*
 * Runs the scheduler's tests. The first argument keeps those whose names contain it, and the second
 * keeps one case. VERBOSE=1 in the environment shows each figure.
 */
#include <sys/wait.h>
#include <unistd.h>

#include "test_cores.h"
#include "test_faults.h"
#include "test_kernel_mode.h"
#include "test_limits.h"
#include "test_numa.h"
#include "test_properties.h"
#include "test_shares.h"
#include "test_waits.h"
#include "test_weights.h"

#define MAX_TESTS 128
/* A case takes milliseconds, so this only ends one that loops for ever. */
#define TIMEOUT_SECONDS 120

static struct {
	const char *name;
	void (*run)(u32);
	u32 cases;
} tests[MAX_TESTS];
static u32 nr_tests;

void add_test(const char *name, void (*run)(u32), u32 cases)
{
	tests[nr_tests++] = (typeof(*tests)){ name, run, cases };
}

static bool passes(void (*run)(u32), u32 number)
{
	int status;

	fflush(stdout);
	if (!fork()) {
		alarm(TIMEOUT_SECONDS);
		random_state = 0x9e3779b97f4a7c15ULL * (number + 1);
		run(number);
		exit(0);
	}
	return wait(&status) > 0 && !status;
}

int main(int argc, char **argv)
{
	u32 ran = 0, failed = 0;

	is_tracing = getenv("TRACE");
	for (u32 i = 0; i < nr_tests; i++) {
		if (argc > 1 && !strstr(tests[i].name, argv[1]))
			continue;
		printf("%s\n", tests[i].name);
		for (u32 number = 0; number < tests[i].cases; number++) {
			if (argc > 2 && number != strtoul(argv[2], NULL, 10))
				continue;
			ran++;
			if (!passes(tests[i].run, number)) {
				printf("    FAILED in case %u\n", number);
				failed++;
			}
		}
	}
	printf("%u cases, of which %u failed\n", ran, failed);
	return failed || !ran;
}

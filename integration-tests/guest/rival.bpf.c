/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Somebody else's scheduler, for a test. With no callbacks the kernel runs one global queue. */
char LICENSE[] __attribute__((section("license"))) = "Dual MIT/GPL";

struct sched_ext_ops {
	char name[128];
} rival __attribute__((section(".struct_ops.link"))) = { .name = "rival" };

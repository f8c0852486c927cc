/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* Atomics, bit sets and loops, written in forms that the BPF verifier checks quickly. */
#pragma once

#include "kernel.h"

#define US 1000ULL
#define MS (1000 * US)
#define SECOND (1000 * MS)

#define BIT(n) (1ULL << ((n) & 63))
#define BITS_FROM(n) (~0ULL << ((n) & 63))
#define READ_ONCE(x) (*(volatile typeof(x) *)&(x))

/* The verifier checks a global function once, where it would check a static one at every call. */
#define global __noinline

static __always_inline u64 min(u64 a, u64 b)
{
	return a < b ? a : b;
}

static __always_inline u64 max(u64 a, u64 b)
{
	return a > b ? a : b;
}

/* Returns the index in a form that the verifier can see is in range. `size` is a power of two. */
static __always_inline u64 within(u64 index, u64 size)
{
	barrier_var(index);
	return index & (size - 1);
}

/*
 * Gives the address of an element of a global array, whose length is a power of two. Unlike
 * within(), it lets clang work out each address once and keep it. It is one block of assembly so
 * that clang can keep only the finished pointer: in a loop, the verifier forgets an offset's
 * bounds.
 */
#ifdef __bpf__
#define element_of(array, index)                                                                   \
	({                                                                                         \
		typeof(&(array)[0]) element;                                                       \
		asm("%0 = %2; %0 &= %3; %0 *= %4; %0 += %1"                                        \
		    : "=&r"(element)                                                               \
		    : "r"(array), "r"((u64)(u32)(index)),                                          \
		      "i"(sizeof(array) / sizeof(*(array)) - 1), "i"(sizeof(*(array))));           \
		element;                                                                           \
	})
#else
#define element_of(array, index) (&(array)[within(index, sizeof(array) / sizeof(*(array)))])
#endif

/* Using an atomic's result makes clang emit the form that is a full barrier on every CPU. */
static __always_inline u64 ordered(u64 result)
{
	barrier_var(result);
	return result;
}

#define atomic_add(word, n) ordered(__sync_fetch_and_add(word, n))
#define atomic_or(word, bits) ordered(__sync_fetch_and_or(word, bits))
#define atomic_clear(word, bits) ordered(__sync_fetch_and_and(word, ~(bits)))
#define compare_and_swap(word, from, to) (__sync_val_compare_and_swap(word, from, to) == (from))

/* Sets bits atomically. Reading first keeps the cache line shared when nothing changes. */
static __always_inline void set_bits(u64 *word, u64 bits)
{
	if ((READ_ONCE(*word) & bits) != bits)
		atomic_or(word, bits);
}

/* Clears bits atomically, and returns true to the one caller that found them set. */
static __always_inline bool clear_bits(u64 *word, u64 bits)
{
	return (READ_ONCE(*word) & bits) && (atomic_clear(word, bits) & bits);
}

/*
 * Every run of six bits in this number is different, so each of its 64 shifts starts differently.
 */
#define DE_BRUIJN 0x0218a392cd3d5dbfULL
#define SHIFT(n) [(DE_BRUIJN << (n)) >> 58] = (n)
#define SHIFTS_4(n) SHIFT(n), SHIFT((n) + 1), SHIFT((n) + 2), SHIFT((n) + 3)
#define SHIFTS_16(n) SHIFTS_4(n), SHIFTS_4((n) + 4), SHIFTS_4((n) + 8), SHIFTS_4((n) + 12)
static const u8 de_bruijn_shifts[64] = { SHIFTS_16(0), SHIFTS_16(16), SHIFTS_16(32),
					 SHIFTS_16(48) };

/* Returns the number of the lowest set bit. BPF has no instruction for that. */
static __always_inline u32 lowest_bit(u64 bits)
{
	u64 lowest = bits & -bits;

	/* Clang would recognise the idiom, and replace it with an operation that BPF lacks. */
	barrier_var(lowest);
	return de_bruijn_shifts[(lowest * DE_BRUIJN) >> 58];
}

/* Returns the first set bit at or after `start`, going round to the beginning if need be. */
static __always_inline u32 next_bit(u64 bits, u32 start)
{
	return lowest_bit((bits & BITS_FROM(start)) ?: bits);
}

/* Returns the number of set bits, by adding up ever wider fields of the word. */
static __always_inline u32 count_bits(u64 bits)
{
	bits -= (bits >> 1) & 0x5555555555555555ULL;
	bits = (bits & 0x3333333333333333ULL) + ((bits >> 2) & 0x3333333333333333ULL);
	return (((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0fULL) * 0x0101010101010101ULL) >> 56;
}

/* Returns false once the kernel's loop budget is spent, which proves that the loop ends. */
static __always_inline bool may_loop(void)
{
#ifdef __bpf__
	asm goto("may_goto %l0" : : : : spent);
	return true;
spent:
	return false;
#else
	return true;
#endif
}

/* A counter that starts from an unknown value spares the verifier from unrolling its loop. */
static volatile u32 unknown_zero;

/* Hides the step from clang, which would derive further counters that start from known values. */
static __always_inline u32 successor(u32 i)
{
	barrier_var(i);
	return i + 1;
}

#define for_range(i, end) for (u32 i = unknown_zero; i < (end) && may_loop(); i = successor(i))
#define for_each_bit(i, bits)                                                                      \
	for (u64 left_##i = (bits), i; left_##i && may_loop() && (i = lowest_bit(left_##i), true); \
	     left_##i &= left_##i - 1)

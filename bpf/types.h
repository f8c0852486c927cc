/* SPDX-License-Identifier: MIT OR GPL-2.0 */
/* The integer types that libbpf's headers expect, and short names for them. */
#pragma once

#include <stdbool.h>

typedef unsigned char __u8, u8;
typedef unsigned short __u16, u16, __be16;
typedef unsigned int __u32, u32, __be32, __wsum;
typedef unsigned long long __u64, u64;
typedef int __s32, s32;
typedef long long __s64, s64;

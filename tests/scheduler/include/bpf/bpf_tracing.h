/* Stands in for libbpf's header of this name: a callback is an ordinary function. */
#pragma once

#define BPF_PROG(name, args...) name(args)

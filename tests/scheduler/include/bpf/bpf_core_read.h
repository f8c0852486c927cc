/* Stands in for libbpf's header of this name: the model's fields need no relocation. */
#pragma once

#define BPF_CORE_READ_BITFIELD(pointer, field) ((pointer)->field)

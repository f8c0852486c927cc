/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Finds the translated block for an address, which the guest needs at every return from a function.
 *
 * QEMU's own cache for that is by virtual address, so each switch between processes empties it, and a
 * scheduler's benchmark does little else. This one is by where the code lies in the host's memory. It
 * outlasts any change of the page tables, and since one thread runs all vCPUs, they share it.
 *
 * This file is included in QEMU's execution loop.
 */
#define BLOCK_CACHE_BITS 17

typedef struct {
    uintptr_t host_address;
    TranslationBlock *tb;
} CachedBlock;

static CachedBlock cached_blocks[1 << BLOCK_CACHE_BITS] QEMU_ALIGNED(2 << 20);

void lockstep_forget_blocks(void)
{
    madvise(cached_blocks, sizeof(cached_blocks), MADV_HUGEPAGE);
    memset(cached_blocks, 0, sizeof(cached_blocks));
}

static inline CachedBlock *cached_block_at(uintptr_t host_address)
{
    return &cached_blocks[host_address * 0x9e3779b97f4a7c15 >> (64 - BLOCK_CACHE_BITS)];
}

/* A block whose code has been overwritten has CF_INVALID, and so matches no cflags. */
static inline bool block_matches(const CachedBlock *cached, uintptr_t host_address, uint64_t cs_base,
                                 uint32_t flags, uint32_t cflags)
{
    return cached->host_address == host_address && cached->tb->flags == flags &&
           cached->tb->cs_base == cs_base && tb_cflags(cached->tb) == cflags;
}

/* Walks the page tables if it has to, and so may raise a page fault. */
static TranslationBlock *__attribute__((noinline))
find_block_slowly(CPUState *cpu, vaddr pc, uint64_t cs_base, uint32_t flags, uint32_t cflags)
{
    CachedBlock *cached;
    TranslationBlock *tb;
    void *host;

    if (get_page_addr_code_hostp(cpu_env(cpu), pc, &host) == -1) {
        return NULL;
    }
    cached = cached_block_at((uintptr_t)host);
    if (block_matches(cached, (uintptr_t)host, cs_base, flags, cflags)) {
        return cached->tb;
    }
    tb = tb_htable_lookup(cpu, pc, cs_base, flags, cflags);
    /* A block on two pages also depends on where the second is mapped. */
    if (tb && tb_page_addr1(tb) == -1) {
        *cached = (CachedBlock){ (uintptr_t)host, tb };
    }
    return tb;
}

/* Returns NULL if the block has yet to be translated. */
static inline QEMU_ALWAYS_INLINE TranslationBlock *
lockstep_find_block(CPUState *cpu, vaddr pc, uint64_t cs_base, uint32_t flags, uint32_t cflags)
{
    bool is_user = (flags & HF_CPL_MASK) == 3;
    CPUTLBDescFast *tlb = &cpu->neg.tlb.f[is_user ? MMU_USER64_IDX : MMU_KNOSMAP64_IDX];
    CPUTLBEntry *page = &tlb->table[(pc >> TARGET_PAGE_BITS) & (tlb->mask >> CPU_TLB_ENTRY_BITS)];

    if (likely(page->addr_code == (pc & TARGET_PAGE_MASK))) {
        uintptr_t host_address = pc + page->addend;
        CachedBlock *cached = cached_block_at(host_address);

        if (likely(block_matches(cached, host_address, cs_base, flags, cflags))) {
            return cached->tb;
        }
    }
    return find_block_slowly(cpu, pc, cs_base, flags, cflags);
}

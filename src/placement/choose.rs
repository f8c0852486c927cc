//! Which of the free cores to take.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    millicores::Millicores,
    topology::{Core, CoreIndex, Topology},
};

type Level = fn(&Core) -> usize;

const CACHE: Level = |core| core.cache;
const NODE: Level = |core| core.numa_node;
const PACKAGE: Level = |core| core.package;
const MACHINE: Level = |_| 0;

/// Free cores that add `needed` to `held`, best first; all of them if they fall short.
pub fn choose(
    topology: &Topology,
    free: &BTreeSet<CoreIndex>,
    held: &[CoreIndex],
    needed: Millicores,
) -> Vec<CoreIndex> {
    if needed == Millicores::ZERO {
        return Vec::new();
    }
    let chooser = Chooser { cores: topology.cores(), held, cpus: needed.whole_cpus() as usize };
    let free: Vec<CoreIndex> = free.iter().copied().collect();
    let scopes =
        [CACHE, NODE, PACKAGE, MACHINE].map(|level| chooser.split(&free, level).into_values());
    let options =
        scopes.into_iter().flatten().map(|scope| (chooser.fill_from(&scope), scope.len()));
    // Among equals the tightest scope wins, which keeps the large ones whole for large claims.
    options
        .min_by_key(|(picked, room)| (chooser.cost(picked), *room))
        .map(|(picked, _)| picked)
        .unwrap_or_default()
}

struct Chooser<'a> {
    cores: &'a [Core],
    held: &'a [CoreIndex],
    cpus: usize,
}

impl Chooser<'_> {
    fn split(&self, cores: &[CoreIndex], level: Level) -> BTreeMap<usize, Vec<CoreIndex>> {
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for &core in cores {
            parts.entry(level(&self.cores[core])).or_default().push(core);
        }
        parts
    }

    fn width(&self, cores: &[CoreIndex]) -> usize {
        cores.iter().map(|&core| self.cores[core].cpus.len()).sum()
    }

    /// Fast and wide cores first; then beside those held; then from the roomiest node and cache.
    fn fill_from(&self, scope: &[CoreIndex]) -> Vec<CoreIndex> {
        let preferences = [NODE, CACHE]
            .map(|level| (level, self.split(self.held, level), self.split(scope, level)));
        let mut order = scope.to_vec();
        order.sort_by_cached_key(|&index| {
            let core = &self.cores[index];
            let nearness = preferences.each_ref().map(|(level, held, free)| {
                let part = level(core);
                (!held.contains_key(&part), Reverse(free.get(&part).map(Vec::len)), part)
            });
            (core.kind, Reverse(core.cpus.len()), nearness)
        });
        let mut covered = 0;
        order.retain(|&core| {
            let needed = covered < self.cpus;
            covered += self.cores[core].cpus.len();
            needed
        });
        order
    }

    /// Compared in order.
    fn cost(&self, picked: &[CoreIndex]) -> [usize; 6] {
        let all = [self.held, picked].concat();
        let span = |level| self.split(&all, level).len();
        let shortfall = self.cpus.saturating_sub(self.width(picked));
        let slowness = picked.iter().map(|&core| self.cores[core].kind).sum();
        [shortfall, span(NODE), slowness, picked.len(), span(CACHE), span(PACKAGE)]
    }
}

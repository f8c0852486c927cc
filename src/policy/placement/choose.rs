//! Choosing which of the free cores a container takes: near its devices, and close together.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::ResolvedContainer;
use crate::model::{
    cpuset::CpuSet,
    millicores::Millicores,
    topology::{Core, CoreIndex, Topology},
};

type Level = fn(&Core) -> usize;

const CACHE: Level = |core| core.cache;
const NODE: Level = |core| core.numa_node;
const PACKAGE: Level = |core| core.package;
const MACHINE: Level = |_| 0;

/// The CPUs and the cores that a container still lacks. A core that it takes counts against both.
#[derive(Clone, Copy)]
pub struct Need {
    cpus: usize,
    cores: usize,
}

impl Need {
    /// Works out what is left of its request and its exclusive threads, beyond the cores that it
    /// holds.
    pub fn of(resolved: &ResolvedContainer, topology: &Topology, held: &[CoreIndex]) -> Self {
        let width = held.iter().map(|&core| topology.cores()[core].cpus.len()).sum();
        Self {
            cpus: resolved.container.request.less(Millicores::of_cpus(width)).whole_cpus() as usize,
            cores: resolved.settings.exclusive_threads().saturating_sub(held.len()),
        }
    }

    /// Whether it lacks nothing.
    pub fn is_met(self) -> bool {
        self.cpus == 0 && self.cores == 0
    }
}

/// Returns free cores that meet the container's need, the best first. If they fall short, it
/// returns all of them.
pub fn choose(
    topology: &Topology,
    free: &BTreeSet<CoreIndex>,
    resolved: &ResolvedContainer,
    held: &[CoreIndex],
) -> Vec<CoreIndex> {
    let (mut free, mut all): (Vec<_>, _) = (free.iter().copied().collect(), held.to_vec());
    while let Some(core) = next_near_devices(topology, &free, resolved, &all) {
        free.retain(|&other| other != core);
        all.push(core);
    }
    all.extend(nearest_together(topology, &free, &all, Need::of(resolved, topology, &all)));
    all.split_off(held.len())
}

/// Picks one core next to the devices that are furthest below their share of the cores.
fn next_near_devices(
    topology: &Topology,
    free: &[CoreIndex],
    resolved: &ResolvedContainer,
    held: &[CoreIndex],
) -> Option<CoreIndex> {
    let within = |cores: &[CoreIndex], near: &CpuSet| -> Vec<CoreIndex> {
        cores.iter().copied().filter(|&core| topology.cores()[core].cpus.overlaps(near)).collect()
    };
    let need = Some(Need::of(resolved, topology, held)).filter(|need| !need.is_met())?;
    let devices = |near: &CpuSet| resolved.near.iter().filter(|&other| other == near).count();
    let fullness = |near: &CpuSet| (within(held, near).len() as f64 + 0.5) / devices(near) as f64;
    let open = resolved.near.iter().filter(|near| !within(free, near).is_empty());
    let near = open.min_by(|a, b| fullness(a).total_cmp(&fullness(b)))?;
    let share = |whole: usize| (whole * devices(near)).div_ceil(resolved.near.len());
    let need = Need { cpus: share(need.cpus), cores: share(need.cores) };
    nearest_together(topology, &within(free, near), &within(held, near), need).first().copied()
}

fn nearest_together(
    topology: &Topology,
    free: &[CoreIndex],
    held: &[CoreIndex],
    need: Need,
) -> Vec<CoreIndex> {
    if need.is_met() {
        return Vec::new();
    }
    let chooser = Chooser { cores: topology.cores(), held, need };
    let scopes =
        [CACHE, NODE, PACKAGE, MACHINE].map(|level| chooser.split(free, level).into_values());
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
    need: Need,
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

    /// Takes cores from `scope` until the need is met. It prefers fast and wide cores, then those
    /// beside the ones held, then the NUMA node and cache with most room.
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
        let (mut cpus, mut cores) = (0, 0);
        order.retain(|&core| {
            let needed = cpus < self.need.cpus || cores < self.need.cores;
            (cpus, cores) = (cpus + self.cores[core].cpus.len(), cores + 1);
            needed
        });
        order
    }

    /// Rates a choice. Lower is better, and earlier figures count before later ones.
    fn cost(&self, picked: &[CoreIndex]) -> [usize; 6] {
        let all = [self.held, picked].concat();
        let span = |level| self.split(&all, level).len();
        let shortfall = self.need.cpus.saturating_sub(self.width(picked))
            + self.need.cores.saturating_sub(picked.len());
        let slowness = picked.iter().map(|&core| self.cores[core].kind).sum();
        [shortfall, span(NODE), slowness, picked.len(), span(CACHE), span(PACKAGE)]
    }
}

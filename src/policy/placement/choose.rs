//! Choosing which of the free cores a container takes: near its devices, and close together.

use std::cmp::Reverse;

use super::ResolvedContainer;
use crate::model::{
    cpuset::CpuSet,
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
    /// Works out what is left of its request and of the cores that it wants, beyond those that it
    /// holds.
    pub fn of(resolved: &ResolvedContainer, topology: &Topology, held: &[CoreIndex]) -> Self {
        let width = held.iter().map(|&core| topology.cores()[core].cpus.len()).sum();
        let (request, settings) = (resolved.container.request, &resolved.settings);
        let cores = settings.exclusive_threads().max(settings.cores);
        Self { cpus: request.whole_cpus() as usize, cores }.less(width, held.len())
    }

    /// Returns what would be left after taking so many cores with so many CPUs in all.
    pub fn less(self, cpus: usize, cores: usize) -> Self {
        Self { cpus: self.cpus.saturating_sub(cpus), cores: self.cores.saturating_sub(cores) }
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
    mut free: Vec<CoreIndex>,
    resolved: &ResolvedContainer,
    held: &[CoreIndex],
) -> Vec<CoreIndex> {
    let mut all = held.to_vec();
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
    if need.is_met() || free.is_empty() {
        return Vec::new();
    }
    let cores = topology.cores();
    let held_in = [NODE, CACHE].map(|level| (level, count_by(cores, held, level)));
    let chooser = Chooser { cores, held, held_in, need };
    let by_level = [CACHE, NODE, PACKAGE, MACHINE].map(|level| {
        let mut sorted = free.to_vec();
        sorted.sort_by_key(|&core| level(&cores[core]));
        (level, sorted)
    });
    let scopes = by_level
        .iter()
        .flat_map(|(level, sorted)| sorted.chunk_by(|&a, &b| level(&cores[a]) == level(&cores[b])));
    // A scope that falls short can never beat the whole machine.
    let is_enough = |scope: &[CoreIndex]| need.less(chooser.width(scope), scope.len()).is_met();
    // A package is often one NUMA node or the whole machine, and need not be tried twice.
    let mut distinct = Vec::new();
    for scope in scopes.filter(|scope| scope.len() == free.len() || is_enough(scope)) {
        if !distinct.contains(&scope) {
            distinct.push(scope);
        }
    }
    let options = distinct.into_iter().map(|scope| (chooser.fill_from(scope), scope.len()));
    // Among equals the tightest scope wins, which keeps the large ones whole for large demands.
    options
        .min_by_key(|(picked, room)| (chooser.cost(picked), *room))
        .map(|(picked, _)| picked)
        .unwrap_or_default()
}

/// Counts the `chosen` cores in each part of a level, by the part's number.
fn count_by(cores: &[Core], chosen: &[CoreIndex], level: Level) -> Vec<usize> {
    let parts = chosen.iter().map(|&core| level(&cores[core]));
    let mut counts = vec![0; parts.clone().max().map_or(0, |last| last + 1)];
    parts.for_each(|part| counts[part] += 1);
    counts
}

struct Chooser<'a> {
    cores: &'a [Core],
    held: &'a [CoreIndex],
    /// How many cores are held in each NUMA node, and in each cache.
    held_in: [(Level, Vec<usize>); 2],
    need: Need,
}

impl Chooser<'_> {
    fn width(&self, cores: &[CoreIndex]) -> usize {
        cores.iter().map(|&core| self.cores[core].cpus.len()).sum()
    }

    /// Takes cores from `scope` until the need is met. It prefers fast and wide cores, then those
    /// beside the ones held, then the NUMA node and cache with most room.
    fn fill_from(&self, scope: &[CoreIndex]) -> Vec<CoreIndex> {
        let preferences = (self.held_in.each_ref())
            .map(|(level, held)| (level, held, count_by(self.cores, scope, *level)));
        let mut order = scope.to_vec();
        order.sort_by_cached_key(|&index| {
            let core = &self.cores[index];
            let nearness = preferences.each_ref().map(|(level, held, free)| {
                let part = level(core);
                (held.get(part).is_none_or(|&count| count == 0), Reverse(free[part]), part)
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
        let span = |level| count_by(self.cores, &all, level).iter().filter(|&&n| n > 0).count();
        let shortfall = self.need.cpus.saturating_sub(self.width(picked))
            + self.need.cores.saturating_sub(picked.len());
        let slowness = picked.iter().map(|&core| self.cores[core].kind).sum();
        [shortfall, span(NODE), slowness, picked.len(), span(CACHE), span(PACKAGE)]
    }
}

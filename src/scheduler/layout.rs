//! Cutting the machine into the scheduler's domains: CPUs that share a cache, 64 at most.

use std::collections::BTreeMap;

use crate::model::{
    cpuset::CpuSet,
    topology::{Core, Topology},
};

/// As in bpf/interface.h.
pub const MAX_CPUS: usize = 1024;
pub const MAX_DOMAINS: usize = 64;
pub const DOMAIN_CPUS: usize = 64;

#[derive(Debug)]
pub struct Domain {
    /// Fast cores first, and each core's CPUs together.
    pub cpus: Vec<usize>,
    pub first_of_core: CpuSet,
    /// Every domain: this one, those on its NUMA node, those in its package, then the rest.
    pub nearest: Vec<usize>,
    /// How many of those are on its NUMA node.
    pub near: usize,
}

impl Domain {
    pub fn mask(&self, cpus: &CpuSet) -> u64 {
        self.cpus
            .iter()
            .enumerate()
            .filter(|&(_, &cpu)| cpus.contains(cpu))
            .map(|(place, _)| 1 << place)
            .sum()
    }
}

pub fn domains(topology: &Topology) -> Result<Vec<Domain>, String> {
    if let Some(cpu) = topology.cpus().iter().find(|&cpu| cpu >= MAX_CPUS) {
        return Err(format!(
            "the scheduler handles CPUs 0-{}, and this machine has CPU {cpu}",
            MAX_CPUS - 1
        ));
    }
    // With too many caches, settle for NUMA nodes; with too many of those, for any cut.
    let levels: [fn(&Core) -> usize; 3] = [|core| core.cache, |core| core.numa_node, |_| 0];
    let fits = |parts: &Vec<Vec<&Core>>| {
        parts.len() <= MAX_DOMAINS && parts.iter().all(|part| width(part) <= DOMAIN_CPUS)
    };
    let parts = levels.into_iter().map(|level| cut(topology, level)).find(fits);
    let parts = parts.ok_or_else(|| format!("a core has more than {DOMAIN_CPUS} CPUs"))?;

    let domain = |(this, cores): (usize, &Vec<&Core>)| {
        let remote_node = |other: usize| parts[other][0].numa_node != cores[0].numa_node;
        let remote_package = |other: usize| parts[other][0].package != cores[0].package;
        // Starting from itself, each domain has a different first neighbour.
        let mut nearest: Vec<usize> = (this..parts.len()).chain(0..this).collect();
        nearest.sort_by_key(|&other| (remote_node(other), remote_package(other)));
        Domain {
            cpus: cores.iter().flat_map(|core| core.cpus.iter()).collect(),
            first_of_core: cores.iter().filter_map(|core| core.cpus.iter().next()).collect(),
            near: nearest.iter().filter(|&&other| !remote_node(other)).count(),
            nearest,
        }
    };
    Ok(parts.iter().enumerate().map(domain).collect())
}

fn width(cores: &[&Core]) -> usize {
    cores.iter().map(|core| core.cpus.len()).sum()
}

fn cut(topology: &Topology, level: fn(&Core) -> usize) -> Vec<Vec<&Core>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for core in topology.cores() {
        groups.entry(level(core)).or_default().push(core);
    }
    let mut parts = Vec::new();
    for mut cores in groups.into_values() {
        cores.sort_by_key(|core| (core.numa_node, core.kind));
        let widest = cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1);
        let pieces = cores.len().div_ceil((DOMAIN_CPUS / widest).max(1));
        parts.extend(cores.chunks(cores.len().div_ceil(pieces)).map(<[_]>::to_vec));
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        cpuset::cpus,
        topology::{machine, uniform},
    };

    #[test]
    fn siblings_are_adjacent_and_the_own_node_is_nearest() {
        let topology = machine(
            (0..8).map(|core| ([core, core + 8].into_iter().collect(), core / 4, core / 2, 0)),
        );
        let domains = domains(&topology).unwrap();
        assert_eq!(domains[1].cpus, [2, 10, 3, 11]);
        assert_eq!(domains[1].mask(&domains[1].first_of_core), 0b0101);
        assert_eq!(domains[1].mask(&cpus("3,11,12")), 0b1100);
        assert_eq!((domains[1].nearest.as_slice(), domains[1].near), ([1, 0, 2, 3].as_slice(), 2));
    }

    #[test]
    fn the_largest_machines_fit() {
        let sizes = |topology| {
            domains(&topology).unwrap().iter().map(|domain| domain.cpus.len()).collect::<Vec<_>>()
        };
        assert_eq!(sizes(uniform(36, 2)), [36, 36]);
        assert_eq!(sizes(uniform(512, 2)), [64; 16]);
        assert_eq!(
            sizes(machine((0..1024).map(|cpu| (
                [cpu].into_iter().collect(),
                cpu / 32,
                cpu / 4,
                0
            )))),
            [32; 32]
        );
        assert!(domains(&uniform(1025, 1)).unwrap_err().contains("CPU 1024"));
    }
}

//! The machine: which CPUs share a core, a cache and a NUMA node.

use serde::{Deserialize, Serialize};

use super::cpuset::CpuSet;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Core {
    /// Its online CPUs. Cores of one machine can differ in how many they have.
    pub cpus: CpuSet,
    pub package: usize,
    /// The OS's number for its nearest memory.
    pub numa_node: usize,
    /// Its last-level cache, numbered across the machine. A cache never spans NUMA nodes here.
    pub cache: usize,
    /// 0 for the fastest kind of core, then 1, and so on.
    pub kind: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Its PCI address first; then device nodes, the kernel's names, and NVIDIA's index and UUID.
    pub names: Vec<String>,
    /// The CPUs next to it.
    pub cpus: CpuSet,
}

pub fn nvidia_index(index: impl std::fmt::Display) -> String {
    format!("nvidia:{index}")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Topology {
    cpus: CpuSet,
    /// Includes those that are no core's nearest, such as a GPU's memory.
    numa_nodes: CpuSet,
    cores: Vec<Core>,
    devices: Vec<Device>,
}

/// A core's place in [`Topology::cores`].
pub type CoreIndex = usize;

impl Topology {
    pub fn new(mut cores: Vec<Core>, numa_nodes: CpuSet) -> Self {
        cores.sort_by_key(|core| core.cpus.iter().next());
        Self {
            cpus: CpuSet::union(cores.iter().map(|core| &core.cpus)),
            numa_nodes,
            cores,
            devices: Vec::new(),
        }
    }

    pub fn with_devices(self, devices: Vec<Device>) -> Self {
        Self { devices, ..self }
    }

    pub fn smt_width(&self) -> usize {
        self.cores.iter().map(|core| core.cpus.len()).max().unwrap_or(1)
    }

    pub fn core_of(&self, cpu: usize) -> Option<CoreIndex> {
        self.cores.iter().position(|core| core.cpus.contains(cpu))
    }

    /// Quick for a core's own CPUs, as each plan looks up every granted core.
    pub fn core_overlapping(&self, cpus: &CpuSet) -> Option<CoreIndex> {
        let first = cpus.iter().next();
        let same_start = self.cores.binary_search_by_key(&first, |core| core.cpus.iter().next());
        same_start.ok().or_else(|| self.cores.iter().position(|core| core.cpus.overlaps(cpus)))
    }

    /// The CPUs next to each device that has one of these names, unless it is next to them all.
    pub fn cpus_near(&self, names: &[String]) -> Vec<CpuSet> {
        let named = self
            .devices
            .iter()
            .filter(|device| device.names.iter().any(|name| names.contains(name)));
        let local = named.filter(|device| {
            device.cpus.overlaps(&self.cpus) && !self.cpus.is_subset(&device.cpus)
        });
        local.map(|device| device.cpus.clone()).collect()
    }

    pub fn cpus(&self) -> &CpuSet {
        &self.cpus
    }

    /// In the order of their first CPUs.
    pub fn cores(&self) -> &[Core] {
        &self.cores
    }

    pub fn cpus_of(&self, cores: &[CoreIndex]) -> CpuSet {
        CpuSet::union(cores.iter().map(|&index| &self.cores[index].cpus))
    }

    /// Every NUMA node but those that belong to other CPUs: CUDA fails without its device's node.
    pub fn memory_for(&self, cpus: &CpuSet) -> CpuSet {
        let nodes = |near: bool| -> CpuSet {
            let cores = self.cores.iter().filter(|core| core.cpus.overlaps(cpus) == near);
            cores.map(|core| core.numa_node).collect()
        };
        &(&self.numa_nodes - &nodes(false)) | &nodes(true)
    }
}

/// Cores given as `(cpus, NUMA node, cache, kind)`.
#[cfg(test)]
pub fn machine(cores: impl IntoIterator<Item = (CpuSet, usize, usize, usize)>) -> Topology {
    let core = |(cpus, numa_node, cache, kind)| Core { cpus, package: 0, numa_node, cache, kind };
    let cores: Vec<_> = cores.into_iter().map(core).collect();
    let nodes = cores.iter().map(|core| core.numa_node).collect();
    Topology::new(cores, nodes)
}

#[cfg(test)]
pub fn uniform(cores: usize, width: usize) -> Topology {
    machine((0..cores).map(|core| ((core * width..(core + 1) * width).collect(), 0, 0, 0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::cpuset::cpus;

    #[test]
    fn a_core_is_found_whichever_of_its_cpus_has_gone() {
        let topology = machine(["0,4", "5", "2", "3,7"].map(|list| (cpus(list), 0, 0, 0)));
        let found =
            ["0,4", "1,5", "2,6", "7", "8", ""].map(|list| topology.core_overlapping(&cpus(list)));
        assert_eq!(found, [Some(0), Some(3), Some(1), Some(2), None, None]);
    }

    #[test]
    fn bound_memory_keeps_nodes_without_cpus() {
        let cores = machine([(cpus("0"), 0, 0, 0), (cpus("1"), 1, 1, 0)]).cores;
        assert_eq!(Topology::new(cores, cpus("0-1,8")).memory_for(&cpus("1")), cpus("1,8"));
    }
}

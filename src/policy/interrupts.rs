//! Deciding where interrupts go while cores are owned, and when they go back.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::model::{cpuset::CpuSet, topology::Topology};

/// The kernel's number for an interrupt.
pub type Irq = u32;

/// The CPUs to keep interrupts off. With none, every interrupt goes back to where it was.
#[derive(Clone, Debug, PartialEq)]
pub struct InterruptGoal {
    pub owned: CpuSet,
    pub topology: Arc<Topology>,
}

/// An interrupt whose affinity the plugin has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub from: CpuSet,
    pub to: CpuSet,
}

/// The interrupts that are to be put back some day.
pub type Moves = BTreeMap<Irq, Move>;

/// What has come of keeping interrupts off owned cores, as `temper status` shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InterruptReport {
    /// How many interrupts are away from where they were.
    pub moved: usize,
    /// The interrupts that the kernel delivers to an owned CPU and refuses to move.
    pub immovable: Vec<Immovable>,
    /// What keeps the plugin from moving interrupts, or from keeping irqbalance off owned cores.
    pub problem: Option<String>,
}

/// An interrupt that stays on an owned CPU, as those of an NVMe drive's queues do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Immovable {
    pub irq: Irq,
    /// The name that its driver gave it.
    pub name: String,
    pub cpus: CpuSet,
}

impl InterruptGoal {
    /// Returns what is left of an affinity without the owned CPUs. If that is nothing, it returns
    /// the shared CPUs of the same NUMA node, and failing that all the shared CPUs.
    fn place(&self, affinity: &CpuSet) -> CpuSet {
        let (cores, shared) = (self.topology.cores(), self.topology.cpus() - &self.owned);
        let touched = cores.iter().filter(|core| core.cpus.overlaps(affinity));
        let nodes: CpuSet = touched.map(|core| core.numa_node).collect();
        let near = cores.iter().filter(|core| nodes.contains(core.numa_node));
        let near = CpuSet::union(near.map(|core| &core.cpus));
        [affinity & &shared, &near & &shared]
            .into_iter()
            .find(|it| !it.is_empty())
            .unwrap_or(shared)
    }

    /// Returns the affinity that an interrupt should have in place of `current`, and the move to
    /// remember then. `earlier` is the move that is remembered now.
    pub fn decide(&self, current: &CpuSet, earlier: Option<&Move>) -> (CpuSet, Option<Move>) {
        // If somebody else has set it since, their choice is the one to go back to.
        let from = earlier.filter(|it| it.to == *current).map_or(current, |it| &it.from);
        if !from.overlaps(&self.owned) {
            return (from.clone(), None);
        }
        let to = self.place(from);
        (to.clone(), Some(Move { from: from.clone(), to }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{cpuset::cpus, topology::machine};

    #[test]
    fn an_interrupt_leaves_owned_cpus_stays_on_its_node_and_goes_back() {
        let topology =
            Arc::new(machine((0..8).map(|cpu| ([cpu].into_iter().collect(), cpu / 4, 0, 0))));
        let moved = |from, to| Some(Move { from: cpus(from), to: cpus(to) });
        // The owned CPUs, its affinity and its last move; then its next affinity and move.
        let cases = [
            ("2-3", "0-7", None, "0-1,4-7", moved("0-7", "0-1,4-7")),
            ("2-3", "5", None, "5", None),
            ("5-6", "5", None, "4,7", moved("5", "4,7")),
            ("4-7", "5", moved("5", "4,7"), "0-3", moved("5", "0-3")),
            ("4", "4,7", moved("5", "4,7"), "5", None),
            ("", "4,7", moved("5", "4,7"), "5", None),
            ("", "1", moved("5", "4,7"), "1", None),
        ];
        for (owned, current, earlier, affinity, remembered) in cases {
            let goal = InterruptGoal { owned: cpus(owned), topology: topology.clone() };
            let decided = goal.decide(&cpus(current), earlier.as_ref());
            assert_eq!(decided, (cpus(affinity), remembered), "{current} beside {owned}");
        }
    }
}

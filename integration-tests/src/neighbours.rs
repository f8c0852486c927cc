//! Noisy neighbours: Burstable `background` pods with one busy thread each.

use anyhow::Result;

use crate::{ContainerSpec, Guest, Pod};

impl Guest {
    /// Starts neighbours that sleep until [`Self::start_spinners`], so that the node can be
    /// measured idle first.
    pub fn run_neighbours(&self, count: usize, request: i64) -> Result<Vec<Pod>> {
        let container = ContainerSpec::new("spin 1 --after /run/load/go", request);
        let spec = |number| container.clone().in_pod(&format!("neighbour-{number}"), "background");
        self.run_pods(&(0..count).map(spec).collect::<Vec<_>>())
    }

    /// Makes every sleeping neighbour start spinning at the same moment.
    pub fn start_spinners(&self) -> Result<()> {
        self.sh("sleep 2; exec 3>/run/load/go; sleep 1").map(drop)
    }
}

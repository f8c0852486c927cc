//! Noisy neighbours: Burstable `background` pods with one busy thread each.

use anyhow::Result;

use crate::{ContainerSpec, Guest, Pod};

impl Guest {
    /// They sleep until [`Self::start_spinners`], so that the node can be measured idle first.
    pub fn run_neighbours(&self, count: usize, request: i64) -> Result<Vec<Pod>> {
        let container = ContainerSpec::new("spin 1 --after /run/load/go", request);
        let spec = |number| container.clone().in_pod(&format!("neighbour-{number}"), "background");
        self.run_pods(&(0..count).map(spec).collect::<Vec<_>>())
    }

    /// Returns once they are, which a starved thread has to run for.
    pub fn freeze(&self, pods: &[Pod], frozen: bool) -> Result<()> {
        let pods = pods.iter().map(|pod| pod.cgroup.as_str()).collect::<Vec<_>>().join(" ");
        let value = u8::from(frozen);
        self.sh(&format!(
            "for pod in {pods}; do echo {value} >$pod/cgroup.freeze; done
             for pod in {pods}; do until [[ $(<$pod/cgroup.events) = *'frozen {value}' ]]; do sleep 0.2; done; done"
        ))
        .map(drop)
    }

    pub fn start_spinners(&self) -> Result<()> {
        self.sh("sleep 2; exec 3>/run/load/go; sleep 1").map(drop)
    }
}

//! Without sched_ext: holding back `low` and `background` pods through their cgroups.
//!
//! Each pod's weight goes on record before it is changed, so a later process can put it back.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{ContainerPolicy, Policy};
use crate::{config::FallbackMethod, sys::stored::Stored};

const WEIGHT: &str = "cpu.weight";
const IDLE: &str = "cpu.idle";
const LOWEST_WEIGHT: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    pods: BTreeMap<PathBuf, Demotion>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Demotion {
    /// What the kubelet made of the pod's shares.
    weight: u32,
    method: FallbackMethod,
}

impl Stored for Record {
    const FILE: &str = "fallback.json";
    const VERSION: u32 = 1;
}

pub struct Fallback {
    root: PathBuf,
    run_dir: Option<PathBuf>,
    record: Record,
    warned: bool,
}

impl Fallback {
    pub fn new(root: &Path, run_dir: Option<PathBuf>) -> Self {
        let record = run_dir.as_deref().map(Record::load).unwrap_or_default();
        Self { root: root.to_owned(), run_dir, record, warned: false }
    }

    pub fn enforce(&mut self, policy: &Policy) {
        let pods = scavenging_pods(&policy.containers);
        self.restore(|pod, demotion| !pods.contains(&pod) || demotion.method != policy.fallback);

        let mut record = self.record.clone();
        let mut due = Vec::new();
        for pod in pods {
            let folder = self.root.join(pod);
            // A weight above the lowest is new, or the kubelet has written it again for a resize.
            let Some(weight) = read(&folder, WEIGHT) else { continue };
            let idle = policy.fallback == FallbackMethod::Idle;
            if weight > LOWEST_WEIGHT || (idle && read(&folder, IDLE) == Some(0)) {
                record.pods.insert(pod.to_owned(), Demotion { weight, method: policy.fallback });
                due.push((folder, if idle { IDLE } else { WEIGHT }));
            }
        }
        self.keep(record);
        for (folder, file) in due {
            self.write(&folder, file, 1);
        }
    }

    pub fn undo(&mut self) {
        self.restore(|_, _| true);
    }

    fn restore(&mut self, chosen: impl Fn(&Path, Demotion) -> bool) {
        let mut record = self.record.clone();
        record.pods.retain(|pod, demotion| {
            if !chosen(pod, *demotion) {
                return true;
            }
            let folder = self.root.join(pod);
            let was_idle = demotion.method == FallbackMethod::Idle;
            if was_idle {
                self.write(&folder, IDLE, 0);
            }
            if was_idle || read(&folder, WEIGHT) == Some(LOWEST_WEIGHT) {
                self.write(&folder, WEIGHT, demotion.weight);
            }
            false
        });
        self.keep(record);
    }

    fn keep(&mut self, record: Record) {
        if record != self.record
            && let Some(Err(error)) = self.run_dir.as_deref().map(|folder| record.store(folder))
        {
            warn!("cannot record the pods' weights, so a kill would leave them lowered: {error}");
        }
        self.record = record;
    }

    fn write(&mut self, folder: &Path, file: &str, value: u32) {
        let path = folder.join(file);
        match fs::write(&path, value.to_string()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound && !self.warned => {
                warn!("cannot write {value} to {}: {error}", path.display());
                self.warned = true;
            }
            _ => {}
        }
    }
}

fn read(folder: &Path, file: &str) -> Option<u32> {
    fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok()
}

/// A pod with any container of a higher tier keeps its weight.
fn scavenging_pods(containers: &[ContainerPolicy]) -> Vec<&Path> {
    let mut pods = HashMap::new();
    for container in containers {
        if let Some(pod) = container.pod_cgroup() {
            *pods.entry(pod).or_insert(true) &= container.tier.scavenges();
        }
    }
    pods.into_iter().filter_map(|(pod, scavenges)| scavenges.then_some(pod)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{container::Tier, cpuset::cpus, millicores::Millicores, topology::uniform},
        scheduler::policy_for,
    };

    #[test]
    fn the_released_record_opens_whole() {
        let by_weight = include_str!("../../tests/released/fallback.json");
        let by_idle = include_str!("../../tests/released/fallback-idle.json");
        for (record, was_idle) in [(by_weight, "0"), (by_idle, "1")] {
            let root = tempfile::tempdir().unwrap();
            let pod = root.path().join("kubepods/burstable/pod0003");
            fs::create_dir_all(&pod).unwrap();
            fs::write(pod.join(WEIGHT), "1").unwrap();
            fs::write(pod.join(IDLE), was_idle).unwrap();
            fs::write(root.path().join("fallback.json"), record).unwrap();

            Fallback::new(root.path(), Some(root.path().into())).undo();
            let restored = [WEIGHT, IDLE].map(|file| fs::read_to_string(pod.join(file)).unwrap());
            assert_eq!(restored, ["39", "0"]);
        }
    }

    #[test]
    fn weights_come_back_after_a_resize_and_a_kill() {
        let root = tempfile::tempdir().unwrap();
        let pod = |name: &str| root.path().join("kubepods").join(name);
        for name in ["podlow", "podmixed"] {
            fs::create_dir_all(pod(name)).unwrap();
            fs::write(pod(name).join(WEIGHT), "39\n").unwrap();
        }
        let weights = || ["podlow", "podmixed"].map(|name| read(&pod(name), WEIGHT).unwrap());
        let containers = vec![
            policy_for("podlow", "a", Tier::Low, 0),
            policy_for("podmixed", "b", Tier::Low, 0),
            policy_for("podmixed", "c", Tier::Normal, 0),
        ];
        let policy = Policy {
            topology: uniform(1, 1).into(),
            enforce: true,
            observing: false,
            fallback: FallbackMethod::Weight,
            system_request: Millicores(0),
            lent: cpus(""),
            reserved: cpus("0"),
            containers,
        };
        let start = || Fallback::new(root.path(), Some(root.path().into()));

        let mut fallback = start();
        fallback.enforce(&policy);
        assert_eq!(weights(), [1, 39]);
        fs::write(pod("podlow").join(WEIGHT), "79\n").unwrap();
        fallback.enforce(&policy);
        fallback.enforce(&policy);
        assert_eq!(weights(), [1, 39]);

        start().undo();
        assert_eq!(weights(), [79, 39]);
    }
}

//! The plan and the plugin's health, as `plan` and `status` print them.

use serde::{Deserialize, Serialize};

use crate::{
    config::Mode,
    model::{
        container::{ContainerId, Placement, Tier},
        cpuset::CpuSet,
        topology::Topology,
    },
    monitor::Snapshot,
    policy::placement::{Assignment, Plan, ResolvedContainer},
    scheduler::Health,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub version: String,
    /// Connected to the runtime, and synchronized.
    pub ready: bool,
    pub runtime: String,
    pub problems: Vec<String>,
    pub mode: Mode,
    /// Empty if it is the config's.
    pub mode_reason: String,
    pub safe_mode: bool,
    /// The runtime has every cpuset, and the scheduler is not running against the mode.
    pub settled: bool,
    /// By the audit, since the plugin started.
    pub repairs: u64,
    pub scheduler: Health,
    #[serde(flatten)]
    pub pools: Pools,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pools {
    pub reserved_cpus: CpuSet,
    pub shared_cpus: CpuSet,
}

impl Pools {
    pub fn of(plan: &Plan) -> Self {
        Self { reserved_cpus: plan.reserved.clone(), shared_cpus: plan.shared.clone() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub node: NodeStatus,
    pub containers: Vec<ContainerReport>,
    pub topology: Topology,
}

#[derive(Debug, Serialize)]
pub struct PlanReport {
    #[serde(flatten)]
    pub pools: Pools,
    pub containers: Vec<ContainerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerReport {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub tier: Tier,
    pub placement: Placement,
    pub owned_cpus: CpuSet,
    pub cpus: CpuSet,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// The runtime's, so a manifest's containers have none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: ContainerId,
    /// Since the scheduler was loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescues: Option<u64>,
}

impl ContainerReport {
    pub fn new(resolved: &ResolvedContainer, assignment: &Assignment) -> Self {
        let ResolvedContainer { container, settings, .. } = resolved;
        Self {
            namespace: container.pod.namespace.clone(),
            pod: container.pod.name.clone(),
            container: container.name.clone(),
            tier: settings.tier,
            placement: assignment.placement,
            owned_cpus: assignment.owned.clone(),
            cpus: assignment.cpus.clone(),
            reason: assignment.reason(resolved),
            profile: settings.fitted().map(|profile| profile.name.clone()),
            id: container.id.clone(),
            throttled_seconds: None,
            rescues: None,
        }
    }

    pub fn path(&self) -> String {
        format!("{}/{}/{}", self.namespace, self.pod, self.container)
    }
}

impl From<Snapshot> for Status {
    fn from(Snapshot { node, topology, containers, probe, .. }: Snapshot) -> Self {
        let report = |placed: &crate::monitor::PlacedContainer| {
            let counters = probe.as_ref().and_then(|probe| probe.counters(placed.id()));
            ContainerReport {
                throttled_seconds: counters.map(|all| all.throttling.throttled_ns as f64 / 1e9),
                rescues: counters.map(|all| all.rescues),
                ..ContainerReport::new(&placed.resolved, &placed.assignment)
            }
        };
        Self {
            node,
            containers: containers.iter().map(report).collect(),
            topology: (*topology).clone(),
        }
    }
}

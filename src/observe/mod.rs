//! What the plugin tells about itself, and the admin socket that it tells it on.

mod admin;

pub use admin::{fetch_status, remove_socket, serve};
use serde::{Deserialize, Serialize};

use crate::{
    config::Mode,
    cpuset::CpuSet,
    placement::{Assignment, Plan, Tenant},
    scheduler::{Counters, Health},
    topology::Topology,
    workload::{ContainerId, Placement, Tier},
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// Connected to the runtime, and synchronized.
    pub ready: bool,
    pub runtime: String,
    pub problems: Vec<String>,
    pub mode: Mode,
    pub scheduler: Health,
    #[serde(flatten)]
    pub plan: PlanReport,
    pub topology: Topology,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanReport {
    pub reserved_cpus: CpuSet,
    pub shared_cpus: CpuSet,
    pub containers: Vec<ContainerReport>,
}

#[derive(Debug, Serialize, Deserialize)]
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
    /// The runtime's, so a manifest's containers have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<ContainerId>,
    #[serde(flatten)]
    pub counters: Option<Counters>,
}

impl PlanReport {
    pub fn new<'a>(plan: &Plan, tenants: impl Iterator<Item = &'a Tenant>) -> Self {
        let report = |(Tenant { container, treatment }, assignment): (&Tenant, &Assignment)| {
            ContainerReport {
                namespace: container.pod.namespace.clone(),
                pod: container.pod.name.clone(),
                container: container.name.clone(),
                tier: treatment.tier,
                placement: assignment.placement,
                owned_cpus: assignment.owned.clone(),
                cpus: assignment.cpus.clone(),
                reason: assignment.reason.clone(),
                id: Some(container.id.clone()),
                counters: None,
            }
        };
        Self {
            reserved_cpus: plan.reserved.clone(),
            shared_cpus: plan.shared.clone(),
            containers: tenants.zip(&plan.assignments).map(report).collect(),
        }
    }
}

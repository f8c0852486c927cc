//! Placing the pods of manifests on a machine, as the running plugin would.

use crate::{
    api::{ContainerReport, PlanReport},
    config::Config,
    model::{container::Container, topology::Topology},
    policy::placement::{self, PlacementContext, ResolvedContainer},
    state::Pools,
};

/// Places `replicas` copies of each pod, in the order given, as if the scheduler were running.
pub fn plan(
    pods: &[Vec<Container>],
    replicas: u16,
    config: &Config,
    topology: &Topology,
) -> PlanReport {
    let mut containers = Vec::new();
    for (pod, replica) in pods.iter().flat_map(|pod| (0..replicas).map(move |n| (pod, n))) {
        for mut container in pod.iter().cloned() {
            container.id = containers.len().to_string();
            if replicas > 1 {
                container.pod.name += &format!("-{replica}");
            }
            containers.push(ResolvedContainer::new(container, config, topology));
        }
    }
    let containers: Vec<_> = containers.iter().collect();
    let context = PlacementContext { topology, config, mode: config.mode, scheduler_runs: true };
    // A runtime creates containers one at a time, and earlier owners keep their cores.
    let mut grants = Vec::new();
    for arrived in 1..containers.len() {
        grants = placement::grants(context, &containers[..arrived], &grants);
    }
    let plan = placement::plan(context, &containers, &grants);
    let containers = containers.iter().zip(&plan.assignments).map(|(resolved, assignment)| {
        ContainerReport { id: String::new(), ..ContainerReport::new(resolved, assignment) }
    });
    PlanReport { pools: Pools::of(&plan), containers: containers.collect() }
}

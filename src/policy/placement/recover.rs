//! Recovering grants from the cpusets that running containers already have.

use super::{Grant, PlacementContext, ResolvedContainer, choose::choose};
use crate::model::cpuset::CpuSet;

/// Adds a grant for each owner that `known` lacks: the cores in its cpuset and in nobody else's.
pub fn recover(
    context: PlacementContext,
    running: &[(&ResolvedContainer, &CpuSet)],
    known: &[Grant],
) -> Vec<Grant> {
    let PlacementContext { topology, config, .. } = context;
    let reserved = config.reserved_on(topology);
    let cores = topology.cores();
    let mut grants = known.to_vec();
    grants.retain(|grant| {
        running.iter().any(|(resolved, _)| resolved.container.id == grant.container)
    });

    for &(owner, cpus) in running {
        let id = &owner.container.id;
        if owner.bar_to_owning(context.mode).is_some()
            || grants.iter().any(|grant| grant.container == *id)
        {
            continue;
        }
        // A cpuset that was never narrowed, or that may hold borrowed cores, is no evidence.
        let witnesses = running.iter().filter(|(other, cpus)| {
            let borrows = owner.settings.lend_idle && other.settings.tier.scavenges();
            other.container.id != *id
                && !other.settings.ignore
                && !borrows
                && *cpus != topology.cpus()
        });
        let granted = grants.iter().flat_map(|grant| &grant.cores);
        let taken =
            CpuSet::union(witnesses.map(|&(_, cpus)| cpus).chain(granted).chain([&reserved]));
        let alone = cpus - &taken;
        let candidates =
            (0..cores.len()).filter(|&core| cores[core].cpus.is_subset(&alone)).collect();
        let held = choose(topology, &candidates, owner, &[]);
        grants.push(Grant {
            container: id.clone(),
            cores: held.iter().map(|&core| cores[core].cpus.clone()).collect(),
        });
    }
    grants
}

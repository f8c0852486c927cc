//! Deciding how many cores each owner holds.
//!
//! A core is firm if the container's request covers all its CPUs, and is then held for certain. Any
//! further core is soft, and is held only while the shared pool has room for everyone's requests.

use std::collections::{BTreeSet, HashMap};

use super::{
    Grant, ResolvedContainer,
    choose::{Need, choose},
};
use crate::model::{
    cpuset::CpuSet,
    millicores::Millicores,
    topology::{CoreIndex, Topology},
};

/// A container that may own cores, and those that it holds so far.
pub struct Claim<'a> {
    pub resolved: &'a ResolvedContainer,
    /// Its cores, with the firm ones first.
    pub cores: Vec<CoreIndex>,
    /// The cores that it gave up in this round, and would rather have back than any others.
    yielded: Vec<CoreIndex>,
}

impl<'a> Claim<'a> {
    /// Returns the container's ID.
    pub fn id(&self) -> &'a str {
        &self.resolved.container.id
    }

    fn request(&self) -> Millicores {
        self.resolved.container.request
    }
}

/// The machine's cores while one plan is being made.
pub struct Allocator<'a> {
    topology: &'a Topology,
    free: BTreeSet<CoreIndex>,
    /// The requests of the `normal` and higher containers that may not own cores.
    shared_requests: Millicores,
    /// The claims, oldest first.
    pub claims: Vec<Claim<'a>>,
}

impl<'a> Allocator<'a> {
    /// Starts from whatever part of the `previous` grants is still possible.
    pub fn open(
        topology: &'a Topology,
        reserved: &CpuSet,
        shared_requests: Millicores,
        claimants: &[&'a ResolvedContainer],
        previous: &[Grant],
    ) -> Self {
        let cores = topology.cores();
        let mut free: BTreeSet<_> =
            (0..cores.len()).filter(|&core| !cores[core].cpus.overlaps(reserved)).collect();
        let ages: HashMap<&str, usize> = previous
            .iter()
            .enumerate()
            .map(|(age, grant)| (grant.container.as_str(), age))
            .collect();
        let age = |resolved: &ResolvedContainer| ages.get(resolved.container.id.as_str()).copied();

        let mut claimants = claimants.to_vec();
        claimants.sort_by_key(|resolved| age(resolved).unwrap_or(usize::MAX));
        let mut claims = Vec::new();
        for resolved in claimants {
            let held = age(resolved).map(|age| previous[age].cores.as_slice()).unwrap_or_default();
            // Matching by overlap lets a core outlive one of its CPUs going offline.
            let held = held.iter().filter_map(|cpus| topology.core_overlapping(cpus));
            claims.push(Claim {
                resolved,
                cores: held.filter(|core| free.remove(core)).collect(),
                yielded: Vec::new(),
            });
        }
        Self { topology, free, shared_requests, claims }
    }

    /// Returns what each claim holds, by CPU numbers, which stay valid if the topology changes.
    pub fn grants(&self) -> Vec<Grant> {
        let grant = |claim: &Claim| Grant {
            container: claim.id().to_owned(),
            cores: claim
                .cores
                .iter()
                .map(|&core| self.topology.cores()[core].cpus.clone())
                .collect(),
        };
        self.claims.iter().map(grant).collect()
    }

    /// Returns how many CPUs these cores have.
    pub fn width(&self, cores: &[CoreIndex]) -> usize {
        cores.iter().map(|&core| self.topology.cores()[core].cpus.len()).sum()
    }

    fn capacity(&self, cores: &[CoreIndex]) -> Millicores {
        Millicores::of_cpus(self.width(cores))
    }

    fn uncovered(&self, claim: &Claim) -> Millicores {
        claim.request().less(self.capacity(&claim.cores))
    }

    /// Returns how many of the claim's cores its request covers entirely.
    pub fn firm_count(&self, claim: &Claim) -> usize {
        (0..=claim.cores.len())
            .rfind(|&n| self.capacity(&claim.cores[..n]) <= claim.request())
            .unwrap_or(0)
    }

    fn soft_core(&self, claim: &Claim) -> Option<CoreIndex> {
        claim.cores.last().copied().filter(|_| self.capacity(&claim.cores) > claim.request())
    }

    fn wanted(&self, claim: &Claim) -> Vec<CoreIndex> {
        choose(self.topology, &self.free, claim.resolved, &claim.cores)
    }

    /// Returns what the claim still lacks.
    pub fn need(&self, claim: &Claim) -> Need {
        Need::of(claim.resolved, self.topology, &claim.cores)
    }

    /// Returns the cores that the claim would hold if all that it wants were firm.
    pub fn obtainable(&self, claim: &Claim) -> Vec<CoreIndex> {
        let mut cores = [claim.cores.as_slice(), &self.wanted(claim)].concat();
        let others = self.claims.iter().rev().filter(|other| other.id() != claim.id());
        for &soft in others.flat_map(|other| other.cores[self.firm_count(other)..].iter().rev()) {
            if !Need::of(claim.resolved, self.topology, &cores).is_met() {
                cores.push(soft);
            }
        }
        cores
    }

    /// Returns the free core that the claim would take next, if the shared pool had room.
    pub fn next_core(&self, claim: &Claim) -> Option<CoreIndex> {
        let own = claim.yielded.iter().rfind(|core| self.free.contains(core));
        own.copied().or_else(|| self.wanted(claim).first().copied())
    }

    fn pool_suffices(&self) -> bool {
        let owned: usize = self.claims.iter().map(|claim| self.width(&claim.cores)).sum();
        let needed: Millicores = self
            .claims
            .iter()
            .map(|claim| self.uncovered(claim))
            .chain([self.shared_requests])
            .sum();
        Millicores::of_cpus(self.topology.cpus().len() - owned) >= needed
    }

    /// Applies the rules until nothing moves, because with unequal cores one step can make room for
    /// another. Planning again from the result therefore changes nothing.
    pub fn settle(&mut self) {
        for _ in 0..=self.topology.cores().len() {
            let before = self.grants();
            // A round must depend on the grants alone, as the first of the next plan will.
            self.claims.iter_mut().for_each(|claim| claim.yielded.clear());
            let oldest_first = 0..self.claims.len();
            oldest_first.clone().for_each(|claim| self.shed_excess(claim));
            oldest_first.clone().for_each(|claim| self.take_firm(claim));
            oldest_first.clone().rev().for_each(|claim| self.yield_soft(claim));
            oldest_first.for_each(|claim| self.take_soft(claim));
            if self.grants() == before {
                break;
            }
        }
    }

    fn take(&mut self, claim: usize, core: CoreIndex) {
        self.free.remove(&core);
        self.claims[claim].cores.push(core);
    }

    fn give_up_last(&mut self, claim: usize) {
        let claim = &mut self.claims[claim];
        if let Some(core) = claim.cores.pop() {
            claim.yielded.push(core);
            self.free.insert(core);
        }
    }

    fn shed_excess(&mut self, index: usize) {
        for position in (0..self.claims[index].cores.len()).rev() {
            let mut rest = self.claims[index].cores.clone();
            rest.remove(position);
            if Need::of(self.claims[index].resolved, self.topology, &rest).is_met() {
                self.free.insert(self.claims[index].cores.remove(position));
            }
        }
    }

    fn is_firm_for(&self, claim: usize, core: CoreIndex) -> bool {
        self.capacity(&[core]) <= self.uncovered(&self.claims[claim])
    }

    fn take_firm(&mut self, claim: usize) {
        let wanted = self.wanted(&self.claims[claim]);
        let free_cores_suffice = self.capacity(&wanted) >= self.uncovered(&self.claims[claim]);
        for core in wanted {
            if self.is_firm_for(claim, core) {
                self.take(claim, core);
            }
        }
        if free_cores_suffice {
            return;
        }
        for victim in (0..self.claims.len()).rev() {
            while let Some(core) = self.soft_core(&self.claims[victim])
                && self.is_firm_for(claim, core)
            {
                self.give_up_last(victim);
                self.take(claim, core);
            }
        }
    }

    fn yield_soft(&mut self, claim: usize) {
        while self.soft_core(&self.claims[claim]).is_some() && !self.pool_suffices() {
            self.give_up_last(claim);
        }
    }

    fn take_soft(&mut self, claim: usize) {
        while !self.need(&self.claims[claim]).is_met() {
            let Some(core) = self.next_core(&self.claims[claim]) else {
                return;
            };
            let firm = self.is_firm_for(claim, core);
            self.take(claim, core);
            if firm || self.pool_suffices() {
                continue;
            }
            self.give_up_last(claim);
            // A narrower core, such as an efficiency core, can still be firm.
            match self.free.iter().find(|&&core| self.is_firm_for(claim, core)) {
                Some(&narrower) => self.take(claim, narrower),
                None => return,
            }
        }
    }
}

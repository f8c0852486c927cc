//! Adding up what the tracer counts, in bounded memory.

use std::{collections::HashMap, time::Duration};

use super::tracer::{Entry, IDLE, UNLISTED};
use crate::policy::{cgroup_tree::CgroupId, findings::Times};

/// Containers can make any number of cgroups, and those beyond this many are not counted.
const MAX_VICTIMS: usize = 4096;
/// When a victim has this many causes, the smaller half of them are summed.
const MAX_CAUSES: usize = 32;

/// The time that each cgroup lost, by cause.
#[derive(Default)]
pub struct Tally {
    /// The length of the samples, which may be far less than the time that they were taken in.
    pub traced: Duration,
    pub victims: HashMap<CgroupId, Vec<(CgroupId, Times)>>,
}

impl Tally {
    /// Adds one sample, or a part of one.
    pub fn add(&mut self, traced: Duration, entries: &[Entry]) {
        self.traced += traced;
        for &Entry { victim, cause, times } in entries {
            if self.victims.len() >= MAX_VICTIMS && !self.victims.contains_key(&victim) {
                continue;
            }
            let causes = self.victims.entry(victim).or_default();
            if causes.len() >= MAX_CAUSES && !causes.iter().any(|(id, _)| *id == cause) {
                // These must stay apart, since they are no neighbour's doing or are the sum itself.
                let size = |&(id, times): &(CgroupId, Times)| match id {
                    _ if [victim, IDLE, UNLISTED].contains(&id) => f64::MAX,
                    _ => times.wait_seconds + times.sibling_seconds,
                };
                causes.sort_by(|a, b| size(b).total_cmp(&size(a)));
                let rest = causes.drain(MAX_CAUSES / 2..).map(|(_, times)| times).sum();
                add_to(causes, UNLISTED, rest);
            }
            add_to(causes, cause, times);
        }
    }
}

fn add_to(causes: &mut Vec<(CgroupId, Times)>, cause: CgroupId, times: Times) {
    match causes.iter_mut().find(|(id, _)| *id == cause) {
        Some((_, sum)) => *sum = *sum + times,
        None => causes.push((cause, times)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_containers_keep_their_totals_and_their_worst_cause_in_bounded_memory() {
        let mut tally = Tally::default();
        for victim in 1..=1000 {
            let entry = |cause| {
                let wait_seconds = if cause == 1001 - victim { 9.0 } else { 1.0 };
                Entry { victim, cause, times: Times { wait_seconds, sibling_seconds: 0.0 } }
            };
            tally.add(Duration::ZERO, &(1..=1000).map(entry).collect::<Vec<_>>());
        }
        for (victim, causes) in &tally.victims {
            let wait_for = |wanted| causes.iter().find(|it| it.0 == wanted).unwrap().1.wait_seconds;
            assert!(causes.len() <= MAX_CAUSES);
            assert_eq!(causes.iter().map(|(_, times)| times.wait_seconds).sum::<f64>(), 1008.0);
            assert_eq!([wait_for(1001 - victim), wait_for(*victim)], [9.0, 1.0]);
        }
        let flood = |victim| Entry { victim, cause: 1, times: Times::default() };
        tally.add(Duration::ZERO, &(1..100_000).map(flood).collect::<Vec<_>>());
        assert_eq!(tally.victims.len(), MAX_VICTIMS);
    }
}

//! Checking the runtime's word against the cgroups: a cpuset that something else changed, an update
//! that failed, or a container that went without an event.

use std::{path::PathBuf, time::Duration};

use crate::{
    model::{container::ContainerId, cpuset::CpuSet},
    sys::cgroup,
};

pub const PERIOD: Duration = Duration::from_secs(10);
/// A choked runtime can take this many audits to apply an update, and more would not help it.
pub const UPDATE_PATIENCE: u32 = 6;
/// After this many repairs, something is undoing them.
const MAX_REPAIRS: u32 = 3;
/// For this many audits the plugin then stands back. As many clean ones wipe the slate.
const TRUCE: u32 = 60;

/// Each container's cpuset, or None if it has no cgroup.
pub type Readings = Vec<(ContainerId, Option<CpuSet>)>;

pub fn read(containers: Vec<(ContainerId, PathBuf)>) -> Readings {
    containers.into_iter().map(|(id, path)| (id, cgroup::cpuset(&cgroup::folder(&path)))).collect()
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Fine,
    Drifted(CpuSet),
    Vanished,
}

#[derive(Default)]
pub struct History {
    /// Where cgroups cannot be seen at all, a missing one means nothing.
    was_seen: bool,
    /// The last cpuset that was both expected and found.
    confirmed: Option<CpuSet>,
    /// What was expected and found at the last audit, if they differed, and for how many in a row.
    suspicion: Option<(Option<CpuSet>, Option<CpuSet>)>,
    sightings: u32,
    repairs: u32,
    audits_since_repair: u32,
}

impl History {
    pub fn note_start(&mut self, found: Option<&CpuSet>) {
        self.was_seen |= found.is_some();
        self.confirmed = found.cloned();
    }

    pub fn is_contested(&self) -> bool {
        self.repairs > MAX_REPAIRS
    }

    /// `expected` is None where the cpuset is not ours. A difference must show twice, as an event
    /// may be on its way.
    pub fn judge(&mut self, expected: Option<&CpuSet>, found: Option<CpuSet>) -> Verdict {
        self.was_seen |= found.is_some();
        self.audits_since_repair = self.audits_since_repair.saturating_add(1);
        if self.audits_since_repair > TRUCE {
            self.repairs = 0;
        }
        let differs = match &found {
            Some(found) => {
                expected.is_some_and(|expected| expected != found) && !self.is_contested()
            }
            None => self.was_seen,
        };
        let suspicion = differs.then(|| (expected.cloned(), found.clone()));
        self.sightings =
            if self.suspicion == suspicion { self.sightings.saturating_add(1) } else { 1 };
        self.suspicion = suspicion;
        if found.as_ref() == expected {
            self.confirmed.clone_from(&found);
        }
        let update_is_due = found.is_some() && self.confirmed.as_ref() != expected;
        if !differs || self.sightings < if update_is_due { UPDATE_PATIENCE } else { 2 } {
            return Verdict::Fine;
        }
        let Some(found) = found else { return Verdict::Vanished };
        (self.suspicion, self.repairs, self.audits_since_repair) = (None, self.repairs + 1, 0);
        if self.is_contested() { Verdict::Fine } else { Verdict::Drifted(found) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::cpuset::cpus;

    #[test]
    fn a_rewritten_cpuset_is_repaired_three_times_and_then_left_for_a_while() {
        let mut history = History::default();
        history.judge(Some(&cpus("0-1")), Some(cpus("0-1")));
        let repaired =
            |_: &u32| history.judge(Some(&cpus("0-1")), Some(cpus("5"))) != Verdict::Fine;
        assert_eq!((1..=71).filter(repaired).collect::<Vec<_>>(), [2, 4, 6, 70]);
    }

    #[test]
    fn only_a_cgroup_that_was_there_can_vanish() {
        let mut history = History::default();
        let verdicts = [None, None, Some(cpus("1")), None, None]
            .map(|found| history.judge(None, found) == Verdict::Vanished);
        assert_eq!(verdicts, [false, false, false, false, true]);
    }
}

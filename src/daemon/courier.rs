//! Delivering cpusets that no reply is about to carry.
//!
//! Both ways that NRI offers can hang containerd: an unsolicited update can deadlock it, and a
//! reconnection holds up every pod until any container that is being stopped has gone. So the
//! cgroup is written directly and the next reply tells the runtime. Reconnecting is the last resort.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::{
    model::{container::ContainerId, cpuset::CpuSet},
    sys::cgroup,
};

pub const PERIOD: Duration = Duration::from_millis(500);
/// How long a reconnection waits for the runtime to be quiet.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub container: ContainerId,
    pub cgroup: PathBuf,
    pub cpus: CpuSet,
}

/// What the containers are still waiting for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backlog {
    pub writes: Vec<Write>,
    /// There is something that only a Synchronize can put right.
    pub needs_sync: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty() && !self.needs_sync
    }
}

/// Gives those that took.
pub fn write(mut writes: Vec<Write>) -> Vec<Write> {
    writes.retain(|write| cgroup::set_cpuset(&cgroup::folder(&write.cgroup), &write.cpus).is_ok());
    writes
}

#[derive(Debug, PartialEq)]
pub enum Errand {
    Wait,
    Write(Vec<Write>),
    Reconnect,
}

#[derive(Default)]
pub struct Courier {
    tried: Vec<Write>,
    stuck_since: Option<Instant>,
}

impl Courier {
    /// Call once a period. `answered` is the time of the runtime's last event.
    pub fn next(&mut self, backlog: Backlog, answered: Instant, now: Instant) -> Errand {
        if backlog.is_empty() {
            *self = Self::default();
            return Errand::Wait;
        }
        if !backlog.writes.is_empty() && backlog.writes != self.tried {
            self.tried.clone_from(&backlog.writes);
            return Errand::Write(backlog.writes);
        }
        let stuck = now - *self.stuck_since.get_or_insert(now);
        let is_quiet = now.saturating_duration_since(answered) >= PERIOD;
        if stuck.is_zero() || !(is_quiet || stuck > PATIENCE) {
            return Errand::Wait;
        }
        *self = Self::default();
        Errand::Reconnect
    }

    /// The same cpusets may be due again at once, and that would be no failure of these writes.
    pub fn note_success(&mut self, written: &[Write]) {
        self.tried.retain(|write| !written.contains(write));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::cpuset::cpus;

    /// The periods in which it writes, and in which it reconnects, if nothing that it does helps.
    fn errands(backlog: &Backlog, is_busy: bool, periods: u32) -> (Vec<u32>, Vec<u32>) {
        let (mut courier, start) = (Courier::default(), Instant::now());
        let (mut writes, mut reconnections) = (Vec::new(), Vec::new());
        for period in 1..=periods {
            let now = start + period * PERIOD;
            match courier.next(backlog.clone(), if is_busy { now } else { start }, now) {
                Errand::Wait => {}
                Errand::Write(_) => writes.push(period),
                Errand::Reconnect => reconnections.push(period),
            }
        }
        (writes, reconnections)
    }

    #[test]
    fn it_reconnects_only_after_a_write_has_failed() {
        let write = Write { container: "a".into(), cgroup: "pod/a".into(), cpus: cpus("1") };
        let backlog = Backlog { writes: vec![write], needs_sync: false };
        assert_eq!(errands(&backlog, false, 3), (vec![1], vec![3]));
        assert_eq!(errands(&Backlog::default(), false, 30), (vec![], vec![]));
    }

    #[test]
    fn a_reconnection_waits_for_quiet_but_not_for_ever() {
        let backlog = Backlog { needs_sync: true, ..Backlog::default() };
        assert_eq!(errands(&backlog, false, 2).1, [2]);
        assert_eq!(errands(&backlog, true, 30).1, [22]);
    }
}

//! Spacing out background work whose size tenants control.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

pub struct Pace {
    pub shortest: Duration,
    pub longest: Duration,
    /// Of one CPU.
    pub share: f64,
}

impl Pace {
    /// Does the work, and gives the pause that keeps it within its share.
    pub fn after(&self, work: impl FnOnce()) -> Duration {
        let cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = cpu_time();
        work();
        cpu_time().saturating_sub(before).div_f64(self.share).clamp(self.shortest, self.longest)
    }
}

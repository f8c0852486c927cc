//! Spacing out background work whose size the containers control, such as reading their threads.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The share of one CPU that a repeated job may use, and bounds on the pause between its rounds.
pub struct CpuBudget {
    pub shortest: Duration,
    pub longest: Duration,
    pub share: f64,
}

impl CpuBudget {
    /// Does one round of work, and returns the pause that keeps the job within its share.
    pub fn pause_after(&self, work: impl FnOnce()) -> Duration {
        let cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let before = cpu_time();
        work();
        cpu_time().saturating_sub(before).div_f64(self.share).clamp(self.shortest, self.longest)
    }
}

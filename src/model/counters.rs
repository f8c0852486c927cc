//! What the scheduler and the kernel count about threads and containers.

use std::array;

use serde::{Deserialize, Serialize};

use super::thread::Tid;

/// The size of the scheduler's histogram of waits. The conversion from the BPF struct stops
/// compiling if the two differ.
const WAIT_BUCKETS: usize = 20;
/// The first bucket's upper bound in seconds. Each later bucket doubles it.
const FIRST_WAIT_BOUND: f64 = 16e-6;

/// The scheduler's counters for one thread, or for all of a container's. They start at zero each
/// time the scheduler is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    /// Time spent runnable and waiting for a CPU, not counting throttling.
    pub wait_ns: u64,
    pub throttled_ns: u64,
    /// Time spent running while an SMT sibling ran a thread of the same container.
    pub beside_own_ns: u64,
    /// Time spent running while an SMT sibling ran anything else.
    pub beside_strangers_ns: u64,
    pub migrations: u64,
    pub preemptions: u64,
    /// A histogram of the waits, with the bounds that [`Self::wait_bound`] gives.
    pub waits: [u64; WAIT_BUCKETS],
}

impl Counters {
    /// Returns what was added after `earlier` was read.
    pub fn since(&self, earlier: &Self) -> Self {
        let gain = |field: fn(&Self) -> u64| field(self).saturating_sub(field(earlier));
        Self {
            wait_ns: gain(|counters| counters.wait_ns),
            throttled_ns: gain(|counters| counters.throttled_ns),
            beside_own_ns: gain(|counters| counters.beside_own_ns),
            beside_strangers_ns: gain(|counters| counters.beside_strangers_ns),
            migrations: gain(|counters| counters.migrations),
            preemptions: gain(|counters| counters.preemptions),
            waits: array::from_fn(|index| self.waits[index].saturating_sub(earlier.waits[index])),
        }
    }

    /// Returns a bucket's upper bound in seconds. The last bucket also holds every longer wait.
    pub fn wait_bound(bucket: usize) -> f64 {
        FIRST_WAIT_BOUND * f64::from(1 << bucket)
    }

    /// Estimates a quantile of the waits in seconds, by interpolating inside its bucket.
    pub fn wait_quantile(&self, quantile: f64) -> Option<f64> {
        let mut position = quantile * self.waits.iter().sum::<u64>() as f64;
        self.waits.iter().enumerate().filter(|(_, count)| **count > 0).find_map(
            |(bucket, &count)| {
                let (part, high) = (position / count as f64, Self::wait_bound(bucket));
                let low = if bucket == 0 { 0.0 } else { high / 2.0 };
                position -= count as f64;
                (part <= 1.0).then_some(low + (high - low) * part)
            },
        )
    }
}

/// The scheduler's counters for one container.
#[derive(Clone, Copy, Debug, Default)]
pub struct ContainerCounters {
    pub throttling: Throttling,
    /// How often a thread waited so long that it was run out of turn.
    pub rescues: u64,
    /// The sum over its threads.
    pub threads: Counters,
    /// It has more cgroups than the scheduler follows.
    pub has_untracked_cgroups: bool,
}

/// How much a CPU limit has held a cgroup back, in the terms of its `cpu.stat`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_ns: u64,
}

impl Throttling {
    /// Returns what was counted after `before`.
    pub fn since(&self, before: &Self) -> Self {
        Self {
            periods: self.periods.saturating_sub(before.periods),
            throttled_periods: self.throttled_periods.saturating_sub(before.throttled_periods),
            throttled_ns: self.throttled_ns.saturating_sub(before.throttled_ns),
        }
    }

    /// Returns the share of the periods in which the quota ran out.
    pub fn share_of_periods(&self) -> f64 {
        (self.throttled_periods as f64 / self.periods.max(1) as f64).min(1.0)
    }
}

/// The percentages of the last 10 seconds in which some of a cgroup's threads, or all of them,
/// waited for a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pressure {
    pub some: f32,
    pub full: Option<f32>,
}

/// Reads the scheduler's counters. Every answer is `None` while the scheduler is not running.
pub trait CounterSource: Send + Sync {
    /// Reads the counters of the container with this ID.
    fn container(&self, id: &str) -> Option<ContainerCounters>;
    /// Reads the counters of one thread, unless it has exited.
    fn thread(&self, tid: Tid) -> Option<Counters>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_come_from_the_buckets() {
        let mut counters = Counters::default();
        assert_eq!(counters.wait_quantile(0.5), None);
        (counters.waits[0], counters.waits[7]) = (98, 2);
        let micros = |quantile| (counters.wait_quantile(quantile).unwrap() * 1e6).round();
        assert_eq!([micros(0.49), micros(0.99)], [8.0, 1536.0]);
    }
}

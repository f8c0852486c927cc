//! What a container and its threads did between two readings. Pure.

use serde::{Deserialize, Serialize};

use super::reading::Reading;
use crate::model::{counters::Counters, thread::Thread};

/// In CPUs: a thread that runs or waits to run this much is hot.
const HOT: f64 = 0.3;

/// The optional figures need the scheduler.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    pub cpu_seconds: f64,
    pub wait_seconds: f64,
    pub throttled_seconds: Option<f64>,
    pub wait_p50_seconds: Option<f64>,
    pub wait_p99_seconds: Option<f64>,
    pub migrations: Option<u64>,
    pub preemptions: Option<u64>,
    pub beside_own_seconds: Option<f64>,
    pub beside_strangers_seconds: Option<f64>,
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

impl Activity {
    fn new(ran_ns: u64, waited_ns: u64, tally: Option<Counters>) -> Self {
        Self {
            cpu_seconds: seconds(ran_ns),
            wait_seconds: seconds(tally.map_or(waited_ns, |tally| tally.wait_ns)),
            throttled_seconds: tally.map(|tally| seconds(tally.throttled_ns)),
            wait_p50_seconds: tally.and_then(|tally| tally.wait_quantile(0.5)),
            wait_p99_seconds: tally.and_then(|tally| tally.wait_quantile(0.99)),
            migrations: tally.map(|tally| tally.migrations),
            preemptions: tally.map(|tally| tally.preemptions),
            beside_own_seconds: tally.map(|tally| seconds(tally.beside_own_ns)),
            beside_strangers_seconds: tally.map(|tally| seconds(tally.beside_strangers_ns)),
        }
    }
}

#[derive(Debug, Default)]
pub struct Window {
    pub seconds: f64,
    pub container: Activity,
    /// Its counters are those of the window alone. None if the threads were not read.
    pub threads: Option<Vec<(Thread, Activity)>>,
}

impl Window {
    pub fn between(before: &Reading, after: &Reading) -> Self {
        let threads = before.threads.as_ref().zip(after.threads.as_ref()).map(|(earlier, now)| {
            let activity = |thread: &Thread| {
                let recent = thread.since(earlier);
                let start = before.tallies.get(&thread.tid).copied().unwrap_or_default();
                let tally = after.tallies.get(&thread.tid).map(|tally| tally.since(&start));
                let activity = Activity::new(recent.ran_ns, recent.waited_ns, tally);
                (recent, activity)
            };
            now.iter().map(activity).collect::<Vec<_>>()
        });
        let waited_ns = threads.iter().flatten().map(|(thread, _)| thread.waited_ns).sum();
        let tally = after.tally.zip(before.tally).map(|(after, before)| after.since(&before));
        let throttled_ns =
            after.throttling.throttled_ns.saturating_sub(before.throttling.throttled_ns);
        Self {
            seconds: after.at.duration_since(before.at).as_secs_f64().max(1e-3),
            container: Activity {
                throttled_seconds: Some(seconds(throttled_ns)),
                ..Activity::new(after.ran_ns.saturating_sub(before.ran_ns), waited_ns, tally)
            },
            threads,
        }
    }

    /// In CPUs, as are the next two.
    pub fn used(&self) -> f64 {
        self.container.cpu_seconds / self.seconds
    }

    pub fn waiting(&self) -> f64 {
        self.container.wait_seconds / self.seconds
    }

    pub fn demand_of(&self, thread: &Thread) -> f64 {
        (seconds(thread.ran_ns + thread.waited_ns) / self.seconds).min(1.0)
    }

    pub fn hot_threads(&self) -> Vec<&Thread> {
        let threads = self.threads.iter().flatten().map(|(thread, _)| thread);
        threads.filter(|thread| self.demand_of(thread) >= HOT).collect()
    }
}

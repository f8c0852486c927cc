//! Measuring what containers and their threads do, and who slows whom, from cgroups, /proc, the
//! kernel's tracepoints and the scheduler's counters. `policy::findings` says what that means.

mod attribution;
mod background;
mod examine;
mod reading;
mod sampler;
mod stacking;
mod tally;
mod tracer;

use std::{
    io,
    sync::{Arc, Mutex},
    thread::sleep,
    time::Duration,
};

use tokio::sync::watch;

use self::{
    attribution::CgroupPaths,
    examine::Interval,
    reading::{Depth, Reading},
    sampler::{Coverage, Sampler},
};
use crate::{
    model::{counters::CounterSource, topology::Topology},
    policy::{
        findings::{NodeMeasurement, Summary},
        placement::PlacedContainer,
    },
    state::{NodeHandle, Snapshot},
};

/// The default for [`Options::sibling_percent`], which is an assumption. Inference threads were
/// published to keep 53% of their speed, and at the 60% often quoted for mixed work, a core's two
/// threads do a fifth more than one. From between them, an estimated gain is within a fifth of either.
pub const SIBLING_PERCENT: u8 = 56;

/// How to measure.
#[derive(Clone, Copy)]
pub struct Options {
    /// With a reason here, no BPF is loaded.
    pub why_untraced: Option<&'static str>,
    /// A thread beside a busy sibling is assumed to have this percentage of its speed.
    pub sibling_percent: u8,
}

impl Options {
    /// Returns the options for using only /proc.
    pub fn untraced(why: &'static str) -> Self {
        Self { why_untraced: Some(why), sibling_percent: SIBLING_PERCENT }
    }
}

/// What the background rounds and the requests for a measurement share.
pub struct Monitor {
    counters: Arc<dyn CounterSource>,
    sampler: Sampler,
    paths: Mutex<CgroupPaths>,
    sibling_speed: f64,
}

impl Monitor {
    /// Starts tracing, and examining every container once or twice a minute. The node is sent the
    /// findings, and the channel has the rest.
    pub fn start(
        options: Options,
        topology: Arc<Topology>,
        counters: Arc<dyn CounterSource>,
        node: NodeHandle,
    ) -> io::Result<(Arc<Self>, watch::Receiver<Arc<Summary>>)> {
        let sampler = match options.why_untraced {
            Some(why) => Sampler::off(why),
            None => Sampler::start(topology)?,
        };
        let sibling_speed = f64::from(options.sibling_percent) / 100.0;
        let monitor = Arc::new(Self { counters, sampler, paths: Mutex::default(), sibling_speed });
        background::start(monitor.clone(), node).map(|summary| (monitor, summary))
    }

    /// Watches the containers that `covers` picks for `duration`, and blocks for that long.
    pub fn measure(
        &self,
        snapshot: &Snapshot,
        covers: &dyn Fn(&PlacedContainer) -> bool,
        duration: Duration,
    ) -> NodeMeasurement {
        // An estimate for one container needs the CPU time of all the others.
        let take = |placed: &PlacedContainer| {
            let depth = if covers(placed) { Depth::Everything } else { Depth::Container };
            Reading::take(placed, &*self.counters, depth)
        };
        let read = || snapshot.containers.iter().map(take).collect::<Vec<_>>();
        let mut interval = Interval::begin(self, Coverage::Whole);
        let before = read();
        sleep(duration);
        let after = read();

        let windows = before.iter().zip(&after).map(|(a, b)| Some(b.as_ref()?.since(a.as_ref()?)));
        let mut measured = interval.examine(snapshot, windows.collect(), covers);
        for (placed, reading) in snapshot.containers.iter().zip(after) {
            if let Some(measurement) = measured.containers.get_mut(placed.id()) {
                measurement.pressure = reading.and_then(|reading| reading.pressure);
            }
        }
        measured
    }
}

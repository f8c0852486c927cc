//! Measuring what containers and their threads do, from cgroups, /proc and the scheduler's counters.
//! `policy::findings` says what the measurements mean.

mod background;
mod reading;
mod stacking;

use std::{thread::sleep, time::Duration};

pub use self::background::start;
use self::reading::{Depth, Reading};
use crate::{
    model::{counters::CounterSource, cpuset::CpuSet, thread::Tid, topology::Topology},
    policy::{
        findings::{self, Evidence, Measurement, NodeMeasurement, Window},
        placement::PlacedContainer,
    },
    sys::{host, threads},
};

/// Watches the containers for `duration`, and blocks for that long.
pub fn measure(
    containers: &[&PlacedContainer],
    topology: &Topology,
    counters: &dyn CounterSource,
    duration: Duration,
) -> NodeMeasurement {
    let read = || {
        let take = |placed: &&PlacedContainer| Reading::take(placed, counters, Depth::Everything);
        (containers.iter().map(take).collect::<Vec<_>>(), host::cpu_times())
    };
    let (before, cpus_before) = read();
    sleep(duration);
    let (after, cpus_after) = read();

    let windows = before.iter().zip(&after).map(|(a, b)| Some(b.as_ref()?.since(a.as_ref()?)));
    let mut containers = examine(containers.iter().copied().zip(windows).collect(), topology);
    for (measurement, reading) in containers.iter_mut().zip(after) {
        measurement.pressure = reading.and_then(|reading| reading.pressure);
    }
    let busy_share = |(cpu, (busy, total)): (usize, (u64, u64))| {
        let &(was_busy, was_total) = cpus_before.get(&cpu)?;
        let (busy, total) = (busy.saturating_sub(was_busy), total.saturating_sub(was_total));
        Some((cpu, (busy as f64 / total.max(1) as f64).min(1.0)))
    };
    NodeMeasurement { containers, busy: cpus_after.into_iter().filter_map(busy_share).collect() }
}

/// Gathers the rest of the evidence about each container's hot threads, and makes its findings.
fn examine(
    windows: Vec<(&PlacedContainer, Option<Window>)>,
    topology: &Topology,
) -> Vec<Measurement> {
    let hot_in = |window: &Window| window.hot_threads().iter().map(|thread| thread.tid).collect();
    let hot: Vec<Vec<Tid>> =
        windows.iter().map(|(_, window)| window.as_ref().map(hot_in).unwrap_or_default()).collect();
    let stacking = stacking::sample(&hot, topology);
    let examine = |(index, (placed, window)): (usize, (&PlacedContainer, Option<Window>))| {
        let Some(window) = window else {
            let findings = findings::demotion(placed).into_iter().collect();
            return Measurement { findings, ..Measurement::default() };
        };
        let affinities: Vec<_> = hot[index].iter().map(|&tid| threads::affinity(tid)).collect();
        let evidence = Evidence {
            placed,
            topology,
            window: &window,
            affinity: CpuSet::union(&affinities),
            stacking: stacking[index],
            mappings: &|| hot[index].first().map(|&tid| threads::mappings(tid)).unwrap_or_default(),
        };
        let (findings, stacked_share) = (evidence.findings(), evidence.stacked_share());
        Measurement { window, findings, stacked_share, pressure: None }
    };
    windows.into_iter().enumerate().map(examine).collect()
}

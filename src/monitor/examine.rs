//! Putting together the evidence about each container, and having its findings made.

use std::{
    collections::BTreeMap,
    mem,
    path::Path,
    sync::PoisonError,
    time::{Duration, Instant},
};

use super::{
    Monitor,
    sampler::{Coverage, Watch},
    stacking,
};
use crate::{
    config::Mode,
    model::{cpuset::CpuSet, thread::Tid},
    policy::{
        findings::{
            self, Evidence, Losses, Measurement, NodeLoad, NodeMeasurement, Traced, Usage, Window,
            in_cpus,
        },
        placement::PlacedContainer,
    },
    state::{SchedulerState, Snapshot},
    sys::{cgroup, host, threads},
};

/// What is measured for the node as a whole, from some moment on.
pub struct Interval<'a> {
    monitor: &'a Monitor,
    watch: Watch,
    began: Instant,
    busy_times: BTreeMap<usize, Duration>,
}

impl<'a> Interval<'a> {
    /// Starts measuring.
    pub fn begin(monitor: &'a Monitor, coverage: Coverage) -> Self {
        let watch = monitor.sampler.watch(coverage);
        Self { monitor, watch, began: Instant::now(), busy_times: host::busy_times() }
    }

    /// Returns what each container lost to whom, and restarts the count.
    fn take_traced(
        &self,
        containers: &[PlacedContainer],
        seconds: f64,
    ) -> Result<Vec<Traced>, String> {
        let (tally, paths) = (self.watch.take()?, self.monitor.paths.lock());
        let mut paths = paths.unwrap_or_else(PoisonError::into_inner);
        paths.refresh(cgroup::ROOT.as_ref(), &tally);
        Ok(paths.attribute(&tally, seconds, containers))
    }

    /// Returns the share of the time that each CPU was busy, and restarts the count.
    fn take_busy(&mut self, seconds: f64) -> Vec<(usize, f64)> {
        let before = mem::replace(&mut self.busy_times, host::busy_times());
        let busy_share = |(&cpu, busy): (&usize, &Duration)| {
            let busy = busy.saturating_sub(*before.get(&cpu)?);
            Some((cpu, (busy.as_secs_f64() / seconds.max(1e-3)).min(1.0)))
        };
        self.busy_times.iter().filter_map(busy_share).collect()
    }

    /// Ends this interval and begins the next. `windows` has an entry for each of the snapshot's
    /// containers, and those that `covers` picks are examined.
    pub fn examine(
        &mut self,
        snapshot: &Snapshot,
        windows: Vec<Option<Window>>,
        covers: &dyn Fn(&PlacedContainer) -> bool,
    ) -> NodeMeasurement {
        let seconds = mem::replace(&mut self.began, Instant::now()).elapsed().as_secs_f64();
        let busy = self.take_busy(seconds);
        let traced = self.take_traced(&snapshot.containers, seconds);
        let traced_of = |index: usize| traced.as_ref().map(|all| &all[index]).map_err(|it| &**it);
        let usage = |(index, (placed, window)): (usize, (_, &Option<Window>))| {
            usage(placed, window.as_ref(), traced_of(index).ok())
        };
        let containers = snapshot.containers.iter().zip(&windows).enumerate().map(usage).collect();
        let node = self.node_load(snapshot, containers, &busy);

        let hot_in = |(placed, window): (_, &Option<Window>)| {
            let hot = window.iter().filter(|_| covers(placed)).flat_map(Window::hot_threads);
            hot.map(|thread| thread.tid).collect()
        };
        let hot: Vec<Vec<Tid>> = snapshot.containers.iter().zip(&windows).map(hot_in).collect();
        let stacking = stacking::sample(&hot, node.topology);
        let examine = |index: usize, window: Window| {
            let (usage, hot, traced) = (&node.containers[index], &hot[index], traced_of(index));
            let affinities: Vec<_> = hot.iter().map(|&tid| threads::affinity(tid)).collect();
            let affinity = CpuSet::union(&affinities);
            let cpus = if affinity.is_empty() { node.topology.cpus() } else { &affinity };
            let losses = Losses::of(usage, &window, traced, cpus.len(), &node);
            let evidence = Evidence {
                usage,
                node: &node,
                window: &window,
                traced: traced.ok(),
                losses: &losses,
                affinity,
                stacking: stacking[index],
                mappings: &|| hot.first().map(|&tid| threads::mappings(tid)).unwrap_or_default(),
            };
            let (findings, stacked_share) = (evidence.findings(), evidence.stacked_share());
            let losses = Some(Losses { estimate: evidence.estimate(), ..losses });
            Measurement { window, findings, stacked_share, pressure: None, losses }
        };
        let all = snapshot.containers.iter().zip(windows).enumerate();
        let measured =
            all.filter(|(_, (placed, _))| covers(placed)).map(|(index, (placed, it))| {
                let unmeasured = || Measurement {
                    findings: findings::demotion(placed).into_iter().collect(),
                    ..Measurement::default()
                };
                (placed.id().clone(), it.map_or_else(unmeasured, |window| examine(index, window)))
            });
        NodeMeasurement { containers: measured.collect(), busy }
    }

    fn node_load<'b>(
        &self,
        snapshot: &'b Snapshot,
        containers: Vec<Usage<'b>>,
        busy: &[(usize, f64)],
    ) -> NodeLoad<'b> {
        let all_used: f64 = busy.iter().map(|(_, share)| share).sum();
        let has_scheduler = match (snapshot.node.mode, snapshot.node.scheduler.state) {
            (_, SchedulerState::Fallback) => false,
            (Mode::Observe, _) => Path::new("/sys/kernel/sched_ext").exists(),
            (_, state) => state != SchedulerState::Off,
        };
        NodeLoad {
            topology: &snapshot.topology,
            system_used: (all_used - containers.iter().map(|it| it.used).sum::<f64>()).max(0.0),
            containers,
            system_request: snapshot.system_request,
            reserved: &snapshot.node.pools.reserved_cpus,
            mode: snapshot.node.mode,
            has_scheduler,
            sibling_speed: self.monitor.sibling_speed,
        }
    }
}

fn usage<'a>(
    placed: &'a PlacedContainer,
    window: Option<&Window>,
    traced: Option<&Traced>,
) -> Usage<'a> {
    let Some(window) = window else { return Usage { placed, used: 0.0, wanted: 0.0 } };
    let waits = traced.map(Traced::all_waits).or(window.all_waits()).unwrap_or(0.0);
    let ceiling = placed.resolved.container.limit.map_or(f64::MAX, |limit| in_cpus(limit.rate));
    let used = window.used();
    Usage { placed, used, wanted: (used + waits / window.seconds).min(ceiling.max(used)) }
}

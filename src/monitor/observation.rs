//! Watching containers for a while: the answer to `/observe`.

use std::{thread::sleep, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Activity, Finding, PlacedContainer, Snapshot,
    activity::Window,
    reading::{self, Depth, Reading},
};
use crate::{
    api::{ContainerReport, NodeStatus},
    config::profile::{Class, Fitted},
    model::{
        counters::Pressure,
        cpuset::CpuSet,
        thread::{Thread, Tid},
        topology::Topology,
    },
    policy::findings::{self, Case},
    sys::threads,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ObserveQuery {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub container: Option<String>,
    pub seconds: Option<f64>,
}

impl ObserveQuery {
    pub const MAX_SECONDS: f64 = 60.0;

    pub fn window(&self) -> Option<Duration> {
        let seconds = self.seconds.unwrap_or(2.0);
        (0.1..=Self::MAX_SECONDS).contains(&seconds).then(|| Duration::from_secs_f64(seconds))
    }

    fn covers(&self, placed: &PlacedContainer) -> bool {
        let container = &placed.resolved.container;
        [
            (&self.namespace, &container.pod.namespace),
            (&self.pod, &container.pod.name),
            (&self.container, &container.name),
        ]
        .iter()
        .all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == *actual))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Observation {
    #[serde(flatten)]
    pub node: NodeStatus,
    pub topology: Topology,
    pub cpus: Vec<CpuObservation>,
    pub containers: Vec<ContainerObservation>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CpuObservation {
    pub cpu: usize,
    /// From 0 to 1.
    pub busy: f64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerObservation {
    #[serde(flatten)]
    pub report: ContainerReport,
    pub request_millicores: u32,
    pub limit_millicores: Option<u32>,
    pub applied_profile: Option<Fitted>,
    /// One that fits its image, where it has none.
    pub suggested_profile: Option<String>,
    /// How long it was watched; 0 where its cgroup could not be read.
    pub seconds: f64,
    pub activity: Option<Activity>,
    pub stacked_share: Option<f64>,
    pub pressure: Option<Pressure>,
    pub findings: Vec<Finding>,
    /// The busiest first.
    pub threads: Vec<ThreadObservation>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadObservation {
    pub tid: Tid,
    pub name: String,
    pub parent_pid: Tid,
    pub last_cpu: usize,
    /// How many times it was put on a CPU.
    pub runs: u64,
    pub group: Option<String>,
    pub class: Option<Class>,
    pub seat: Option<usize>,
    pub activity: Activity,
}

/// Each subject's findings and stacked share.
pub fn examine(
    cases: &[(&PlacedContainer, Option<Window>)],
    topology: &Topology,
) -> Vec<(Vec<Finding>, Option<f64>)> {
    let hot_in = |window: &Window| window.hot_threads().iter().map(|thread| thread.tid).collect();
    let hot: Vec<Vec<Tid>> =
        cases.iter().map(|(_, window)| window.as_ref().map(hot_in).unwrap_or_default()).collect();
    // More than the machine has cores must stack, so there is no need to look.
    let few =
        |set: &Vec<Tid>| if set.len() <= topology.cores().len() { set.clone() } else { Vec::new() };
    let crowding = reading::crowding(&hot.iter().map(few).collect::<Vec<_>>(), topology);
    let examine = |(index, (placed, window)): (usize, &(&PlacedContainer, Option<Window>))| {
        let Some(window) = window else {
            return (findings::demotion(placed).into_iter().collect(), None);
        };
        let affinities: Vec<_> = hot[index].iter().map(|&tid| threads::affinity(tid)).collect();
        let case = Case {
            placed,
            topology,
            window,
            affinity: CpuSet::union(&affinities),
            crowding: crowding[index],
            mappings: &|| hot[index].first().map(|&tid| threads::mappings(tid)).unwrap_or_default(),
        };
        (case.findings(), case.stacked_share())
    };
    cases.iter().enumerate().map(examine).collect()
}

/// Blocks for the length of the window.
pub fn observe(snapshot: &Snapshot, question: &ObserveQuery, window: Duration) -> Observation {
    let containers: Vec<_> =
        snapshot.containers.iter().filter(|placed| question.covers(placed)).collect();
    let read = || {
        let take = |placed: &&PlacedContainer| {
            Reading::take(placed, snapshot.probe.as_deref(), Depth::Everything)
        };
        (containers.iter().map(take).collect::<Vec<_>>(), reading::cpu_times())
    };
    let (before, cpus_before) = read();
    sleep(window);
    let (after, cpus_after) = read();

    let windows = before
        .iter()
        .zip(&after)
        .map(|(before, after)| Some(Window::between(before.as_ref()?, after.as_ref()?)));
    let cases: Vec<_> = containers.into_iter().zip(windows).collect();
    let results = examine(&cases, &snapshot.topology);
    let containers = cases.into_iter().zip(results).zip(after).map(
        |(((placed, window), (findings, stacked_share)), reading)| ContainerObservation {
            findings,
            stacked_share,
            pressure: reading.and_then(|reading| reading.pressure),
            ..describe(snapshot, placed, window)
        },
    );
    let cpus = cpus_after.into_iter().filter_map(|(cpu, (busy, total))| {
        let (was_busy, was_total) = cpus_before.get(&cpu)?;
        let busy =
            busy.saturating_sub(*was_busy) as f64 / total.saturating_sub(*was_total).max(1) as f64;
        Some(CpuObservation { cpu, busy: busy.min(1.0) })
    });
    Observation {
        node: snapshot.node.clone(),
        topology: (*snapshot.topology).clone(),
        cpus: cpus.collect(),
        containers: containers.collect(),
    }
}

fn describe(
    snapshot: &Snapshot,
    placed: &PlacedContainer,
    window: Option<Window>,
) -> ContainerObservation {
    let (container, profile) = (&placed.resolved.container, placed.resolved.settings.fitted());
    let thread = |(thread, activity): (Thread, Activity)| {
        let role = snapshot.roles.get(placed.id()).and_then(|roles| roles.get(&thread.tid));
        ThreadObservation {
            tid: thread.tid,
            name: thread.name,
            parent_pid: thread.parent,
            last_cpu: thread.last_cpu,
            runs: thread.runs,
            group: role.map(|role| role.group.clone()),
            class: role.map(|role| role.class),
            seat: role.and_then(|role| role.dedicated_cpu),
            activity,
        }
    };
    let Window { seconds, container: activity, threads } = window.unwrap_or_default();
    let mut threads: Vec<_> = threads.into_iter().flatten().map(thread).collect();
    threads.sort_by(|a, b| b.activity.cpu_seconds.total_cmp(&a.activity.cpu_seconds));
    let suggestion =
        snapshot.profiles.suggestion_for(&container.image).filter(|_| profile.is_none());
    ContainerObservation {
        report: ContainerReport::new(&placed.resolved, &placed.assignment),
        request_millicores: container.request.0,
        limit_millicores: container.limit.map(|limit| limit.rate.0),
        applied_profile: profile.cloned(),
        suggested_profile: suggestion.map(String::from),
        seconds,
        activity: (seconds > 0.0).then_some(activity),
        stacked_share: None,
        pressure: None,
        findings: Vec::new(),
        threads,
    }
}

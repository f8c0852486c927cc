//! Reading the kernel's counters. Two readings make an activity.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use super::PlacedContainer;
use crate::{
    model::{
        counters::{Counters, Pressure, Throttling},
        thread::{Thread, Tid},
        topology::Topology,
    },
    scheduler::Probe,
    sys::{cgroup, threads},
};

const GLANCES: u32 = 20;
const GLANCE_GAP: Duration = Duration::from_millis(11);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Depth {
    Container,
    Threads,
    /// Each thread's tally too, and the cgroup's pressure.
    Everything,
}

pub struct Reading {
    pub at: Instant,
    pub ran_ns: u64,
    pub throttling: Throttling,
    pub pressure: Option<Pressure>,
    pub tally: Option<Counters>,
    /// In the order of their numbers.
    pub threads: Option<Vec<Thread>>,
    pub tallies: HashMap<Tid, Counters>,
}

impl Reading {
    /// None where the cgroup is not there, as before the container starts.
    pub fn take(placed: &PlacedContainer, probe: Option<&Probe>, depth: Depth) -> Option<Self> {
        let folder = cgroup::folder(placed.cgroup.as_ref()?);
        let (ran_ns, throttling) = cgroup::cpu_stat(&folder)?;
        let at = Instant::now();
        let counters = probe.and_then(|probe| probe.counters(placed.id()));
        let threads = (depth >= Depth::Threads).then(|| threads::in_cgroup(&folder));
        let everything = depth == Depth::Everything;
        let tally = |thread: &Thread| Some((thread.tid, probe?.tally(thread.tid)?));
        Some(Self {
            at,
            ran_ns,
            throttling: counters.map_or(throttling, |counters| counters.throttling),
            pressure: everything.then(|| cgroup::pressure(&folder)).flatten(),
            tally: counters.map(|counters| counters.threads),
            tallies: threads.iter().flatten().filter(|_| everything).filter_map(tally).collect(),
            threads,
        })
    }
}

/// The shares of their runnable time that a container's hot threads had another on their core, and
/// on their very CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Crowding {
    pub core: f64,
    pub cpu: f64,
}

/// Looks at where each set of threads is, over a quarter of a second.
pub fn crowding(sets: &[Vec<Tid>], topology: &Topology) -> Vec<Crowding> {
    let mut places = vec![Vec::new(); sets.len()];
    for _ in (0..GLANCES).filter(|_| sets.iter().any(|set| set.len() > 1)) {
        sleep(GLANCE_GAP);
        for (set, places) in sets.iter().zip(&mut places).filter(|(set, _)| set.len() > 1) {
            let threads = set.iter().filter_map(|&tid| threads::glance_at(tid));
            places.push(
                threads.filter(|thread| thread.is_runnable).map(|thread| thread.last_cpu).collect(),
            );
        }
    }
    let crowding = |glances: &Vec<Vec<usize>>| Crowding {
        core: share_together(glances, |cpu| topology.core_of(cpu)),
        cpu: share_together(glances, Some),
    };
    places.iter().map(crowding).collect()
}

fn share_together(glances: &[Vec<usize>], place: impl Fn(usize) -> Option<usize>) -> f64 {
    let together = |cpus: &Vec<usize>| {
        let mut counts = HashMap::new();
        cpus.iter().for_each(|&cpu| *counts.entry(place(cpu)).or_insert(0_usize) += 1);
        counts.into_values().filter(|&count| count > 1).sum::<usize>()
    };
    let seen: usize = glances.iter().map(Vec::len).sum();
    glances.iter().map(together).sum::<usize>() as f64 / seen.max(1) as f64
}

/// Each CPU's busy and total time, in ticks.
pub fn cpu_times() -> BTreeMap<usize, (u64, u64)> {
    let times = |line: &str| {
        let (cpu, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        // The fields after the eighth are parts of the first two.
        let ticks: Vec<u64> = ticks.split(' ').take(8).filter_map(|n| n.parse().ok()).collect();
        let (total, idle) = (ticks.iter().sum::<u64>(), ticks.get(3..5)?.iter().sum::<u64>());
        Some((cpu.parse().ok()?, (total - idle, total)))
    };
    fs::read_to_string("/proc/stat").unwrap_or_default().lines().filter_map(times).collect()
}

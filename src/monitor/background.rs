//! Keeping every container's findings current, for the metrics and the pods' Events.

use std::{collections::HashMap, io, mem, sync::Arc, thread, time::Duration};

use super::{
    examine,
    reading::{Depth, Reading},
};
use crate::{
    model::{container::ContainerId, counters::CounterSource},
    policy::findings::FindingsByContainer,
    state::{Event, Message, NodeHandle, Snapshot},
    sys::cpu_budget::CpuBudget,
};

const BUDGET: CpuBudget = CpuBudget {
    shortest: Duration::from_secs(30),
    longest: Duration::from_secs(60),
    share: 0.0004,
};
/// The threads of a container that wants less than this many CPUs are not worth reading.
const BUSY: f64 = 0.3;
/// The first round waits this long, for the runtime to have listed its containers.
const FIRST_PAUSE: Duration = Duration::from_secs(2);

/// Starts a thread that examines every container once or twice a minute, and tells the node.
pub fn start(node: NodeHandle, counters: Arc<dyn CounterSource>) -> io::Result<()> {
    let run = move || {
        let mut last = HashMap::new();
        thread::sleep(FIRST_PAUSE);
        while let Ok(snapshot) = node.request(Message::Snapshot).blocking_recv() {
            let round = || node.send(Event::Findings(examine_all(snapshot, &*counters, &mut last)));
            thread::sleep(BUDGET.pause_after(round));
        }
    };
    thread::Builder::new().name("monitor".into()).spawn(run).map(drop)
}

/// Compares each container with its reading in `last`, which it replaces.
fn examine_all(
    snapshot: Snapshot,
    counters: &dyn CounterSource,
    last: &mut HashMap<ContainerId, Reading>,
) -> FindingsByContainer {
    let (mut earlier, mut windows) = (mem::take(last), Vec::new());
    for placed in &snapshot.containers {
        let before = earlier.remove(placed.id());
        let compare = |now: &Option<Reading>| Some(now.as_ref()?.since(before.as_ref()?));
        let mut now = Reading::take(placed, counters, Depth::Container);
        let is_busy = compare(&now).is_some_and(|window| window.used() + window.waiting() >= BUSY);
        if is_busy || before.is_none() || placed.resolved.settings.profile.is_some() {
            now = Reading::take(placed, counters, Depth::Threads);
        }
        // A busy container is not judged until its threads have been read twice.
        windows.push((placed, compare(&now).filter(|it| !is_busy || it.threads.is_some())));
        last.extend(now.map(|now| (placed.id().clone(), now)));
    }
    let findings = examine(windows, &snapshot.topology).into_iter().map(|it| it.findings);
    Arc::new(snapshot.containers.iter().map(|placed| placed.id().clone()).zip(findings).collect())
}

//! Keeping every container's findings current, slowly and on a thread of its own.

use std::{collections::HashMap, io, sync::Arc, thread, time::Duration};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    Finding, Query, Snapshot,
    activity::Window,
    observation::examine,
    reading::{Depth, Reading},
};
use crate::{model::container::ContainerId, sys::pace::Pace};

const PACE: Pace =
    Pace { shortest: Duration::from_secs(30), longest: Duration::from_secs(60), share: 0.0004 };
/// In CPUs. The threads of a container that wants less are not worth reading.
const BUSY: f64 = 0.3;

pub type Findings = Arc<HashMap<ContainerId, Vec<Finding>>>;

pub fn start(queries: mpsc::WeakSender<Query>) -> io::Result<watch::Receiver<Findings>> {
    let (publish, findings) = watch::channel(Findings::default());
    let snapshot = move || {
        let (sender, snapshot) = oneshot::channel();
        queries.upgrade()?.blocking_send(Query::Snapshot(sender)).ok()?;
        snapshot.blocking_recv().ok()
    };
    thread::Builder::new().name("survey".into()).spawn(move || {
        let mut last = HashMap::new();
        // Long enough for the runtime to have listed its containers.
        thread::sleep(Duration::from_secs(2));
        while let Some(snapshot) = snapshot() {
            let pause = PACE.after(|| drop(publish.send_replace(survey(&snapshot, &mut last))));
            drop(snapshot);
            thread::sleep(pause);
        }
    })?;
    Ok(findings)
}

fn survey(snapshot: &Snapshot, last: &mut HashMap<ContainerId, Reading>) -> Findings {
    let (mut earlier, probe) = (std::mem::take(last), snapshot.probe.as_deref());
    let mut cases = Vec::new();
    for placed in &snapshot.containers {
        let before = earlier.remove(placed.id());
        let compare = |now: &Reading| before.as_ref().map(|before| Window::between(before, now));
        let mut now = Reading::take(placed, probe, Depth::Container);
        let busy = now
            .as_ref()
            .and_then(compare)
            .is_some_and(|window| window.used() + window.waiting() >= BUSY);
        if busy || before.is_none() || placed.resolved.settings.profile.is_some() {
            now = Reading::take(placed, probe, Depth::Threads);
        }
        // A busy container is judged once its threads have been read twice.
        let window =
            now.as_ref().and_then(compare).filter(|window| !busy || window.threads.is_some());
        cases.push((placed, window));
        last.extend(now.map(|now| (placed.id().clone(), now)));
    }
    let results = examine(&cases, &snapshot.topology);
    let findings = cases
        .iter()
        .zip(results)
        .map(|((placed, _), (findings, _))| (placed.id().clone(), findings));
    Arc::new(findings.collect())
}

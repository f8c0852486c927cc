//! The scheduler's thread: load it, keep its maps current, fall back when it goes, load it again.

use std::{
    mem::{self, MaybeUninit},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use super::{
    SharedMaps, Update,
    bpf::{Loaded, TooManyEntities},
    cgroup_scan::CgroupScanner,
    fallback::Fallback,
    kernel,
    retry::{Failures, Outage, Retry},
    takeover::Signals,
};
use crate::{
    model::{text::printable, topology::Topology},
    policy::{enforcement::Enforcement, entities},
    state::{Event, Health, NodeHandle, SchedulerState},
    sys::{cgroup, hwloc::online_cpus},
};

/// How often the thread looks for an ejection when nothing else wakes it.
const TICK: Duration = Duration::from_millis(500);
/// How soon the fallback notices that the kubelet has written a weight again.
const FALLBACK_PERIOD: Duration = Duration::from_secs(2);
/// Another scheduler may only be restarting, and must then find the kernel free.
const AFTER_OTHER_SCHEDULER: Retry = Retry::WhenFreeFor(Duration::from_secs(30));
const AFTER_TOO_MANY_ENTITIES: Retry = Retry::After(Duration::from_secs(60));
/// How long an earlier process may take to detach, or the topology to catch up with hotplug, before
/// the status says `fallback`.
const SETTLING: Duration = Duration::from_secs(10);

/// The plugin is stopping.
struct Stopped;

/// Keeps either the scheduler or the fallback in force.
pub struct Supervisor {
    topology: Arc<Topology>,
    updates: Receiver<Update>,
    /// The latest update, unless it asks for nothing to be enforced.
    enforcement: Option<Enforcement>,
    only_observes: bool,
    /// The scheduler is not even loaded until there is something to enforce.
    defers_load: bool,
    /// Dropping these tells their receivers that the latest update is in force.
    waiters: Vec<oneshot::Sender<()>>,
    fallback: Fallback,
    /// This is there until the earlier process has been told to detach its scheduler.
    takeover: Option<Signals>,
    failures: Failures,
    unsettled_since: Option<Instant>,
    health: Health,
    node: NodeHandle,
    maps: watch::Sender<Option<Arc<SharedMaps>>>,
}

impl Supervisor {
    /// Changes of `health` go to `node`, and the running scheduler's maps to `maps`.
    pub fn new(
        topology: Arc<Topology>,
        updates: Receiver<Update>,
        fallback: Fallback,
        health: Health,
        node: NodeHandle,
        maps: watch::Sender<Option<Arc<SharedMaps>>>,
    ) -> Self {
        Self {
            topology,
            updates,
            enforcement: None,
            only_observes: false,
            defers_load: false,
            waiters: Vec::new(),
            fallback,
            takeover: None,
            failures: Failures::default(),
            unsettled_since: None,
            health,
            node,
            maps,
        }
    }

    /// Runs until the sender of updates is dropped, and then leaves nothing in force.
    pub fn run(mut self, takeover: Option<Signals>, defers_load: bool) {
        (self.takeover, self.defers_load) = (takeover, defers_load);
        if self.takeover.is_none() {
            self.fallback.undo_inherited();
        }
        let mut last_logged = String::new();
        while let Ok(outage) = self.attempt() {
            self.maps.send_replace(None);
            if let Some(takeover) = self.takeover.take() {
                takeover.failed(&outage.reason);
            }
            if outage.reason != last_logged && outage.state != SchedulerState::Starting {
                warn!(
                    "going on with cpusets and cgroup weights, without the scheduler: {}",
                    printable(&outage.reason)
                );
            }
            self.report(outage.state, &outage.reason);
            if self.fall_back(outage.retry).is_err() {
                break;
            }
            let may_repeat = outage.state == SchedulerState::Fallback;
            last_logged = if may_repeat { outage.reason } else { String::new() };
        }
        self.fallback.undo();
    }

    fn attempt(&mut self) -> Result<Outage, Stopped> {
        if let Some(outage) = self.obstacle() {
            return Ok(outage);
        }
        // A running scheduler is replaced only by one that has been shown to load.
        if mem::take(&mut self.defers_load) && kernel::holder().is_none() {
            return self.await_something_to_enforce();
        }
        // Unwinding detaches the scheduler, so a bug here counts as one more ejection.
        catch_unwind(AssertUnwindSafe(|| self.schedule()))
            .unwrap_or_else(|_| Ok(self.after_ejection("an internal error".into(), false)))
    }

    fn await_something_to_enforce(&mut self) -> Result<Outage, Stopped> {
        self.takeover = None;
        while self.enforcement.is_none() {
            self.receive()?;
            self.report_idleness();
        }
        Ok(Outage::before_next_load())
    }

    /// Says why a scheduler that could run is not attached.
    fn report_idleness(&mut self) {
        match self.only_observes {
            true => self.report(SchedulerState::Off, "the mode is observe"),
            false => self.report(SchedulerState::Starting, "waiting for the runtime"),
        }
    }

    fn report(&mut self, state: SchedulerState, reason: &str) {
        if (self.health.state, self.health.reason.as_str()) != (state, reason) {
            (self.health.state, self.health.reason) = (state, reason.to_owned());
            self.node.send(Event::Scheduler(self.health.clone()));
        }
    }

    /// Waits for an update, for a tick at most, and returns whether it asks for anything new. Most
    /// of the runtime's events change nothing here.
    fn receive(&mut self) -> Result<bool, Stopped> {
        self.waiters.clear();
        let first = match self.updates.recv_timeout(TICK) {
            Ok(update) => update,
            Err(RecvTimeoutError::Timeout) => return Ok(false),
            Err(RecvTimeoutError::Disconnected) => return Err(Stopped),
        };
        // An update shows that the run folder is this process's, which in a takeover comes late.
        self.fallback.undo_inherited();
        let mut is_new = false;
        for (next, waiter) in [first].into_iter().chain(self.updates.try_iter()) {
            self.topology = next.topology.clone();
            self.only_observes = next.only_observes;
            let next = (next.has_container_list && !next.only_observes).then_some(next);
            is_new |= next != self.enforcement;
            self.enforcement = next;
            self.waiters.push(waiter);
        }
        Ok(is_new)
    }

    /// Returns why it is no use loading the scheduler now, if there is a reason.
    fn obstacle(&mut self) -> Option<Outage> {
        if let Err(reason) = kernel::check_support() {
            return Some(Outage::lasting(reason, Retry::Never));
        }
        let reason = match (kernel::holder(), online_cpus()) {
            (Some(name), _) if !["", "temper"].contains(&name.as_str()) => {
                let reason = format!("another sched_ext scheduler, {name}, is loaded");
                return Some(Outage::lasting(reason, AFTER_OTHER_SCHEDULER));
            }
            (Some(_), _) if self.takeover.is_none() => {
                "another temper's scheduler is loaded".to_owned()
            }
            (_, Some(online)) if online != *self.topology.cpus() => {
                format!("the topology has CPUs {}, but {online} are online", self.topology.cpus())
            }
            _ => {
                self.unsettled_since = None;
                return None;
            }
        };
        let lasts = self.unsettled_since.get_or_insert_with(Instant::now).elapsed() > SETTLING;
        let state = if lasts { SchedulerState::Fallback } else { self.health.state };
        Some(Outage { state, reason, retry: Retry::After(TICK) })
    }

    /// Enforces cgroup weights until it is time to try the scheduler again.
    fn fall_back(&mut self, retry: Retry) -> Result<(), Stopped> {
        let mut since = Instant::now();
        let mut enforced_at: Option<Instant> = None;
        let delay = match retry {
            Retry::Never => Duration::MAX,
            Retry::After(delay) | Retry::WhenFreeFor(delay) => delay,
        };
        while since.elapsed() < delay {
            if enforced_at.is_none_or(|at| at.elapsed() > FALLBACK_PERIOD) {
                match &self.enforcement {
                    Some(enforcement) => self.fallback.enforce(enforcement),
                    None => self.fallback.undo(),
                }
                enforced_at = Some(Instant::now());
            }
            if self.receive()? {
                enforced_at = None;
            }
            if matches!(retry, Retry::WhenFreeFor(_)) && kernel::holder().is_some() {
                since = Instant::now();
            }
        }
        Ok(())
    }

    /// Loads the scheduler and runs it for as long as it lasts.
    fn schedule(&mut self) -> Result<Outage, Stopped> {
        let (sequence, topology) = (kernel::hotplug_sequence(), self.topology.clone());
        let mut storage = MaybeUninit::uninit();
        let mut loaded = match Loaded::load(&mut storage, &topology, sequence) {
            Ok(loaded) => loaded,
            Err(error) => return Ok(self.failures.load_failed(&error)),
        };
        self.failures.loaded();
        self.takeover.iter_mut().for_each(Signals::loaded);
        let mut scanner = CgroupScanner::new(Path::new(cgroup::ROOT));
        let mut next_to_log = 1;
        loop {
            let changed = self.receive()?;
            let failed = loaded.failed_allocations();
            if failed >= next_to_log {
                warn!(
                    "the kernel refused the scheduler memory {failed} times; it asks again each time"
                );
                next_to_log = failed.saturating_mul(10);
            }
            if let Some(ejection) = loaded.ejection() {
                return Ok(self.after_ejection(ejection.reason, ejection.asks_for_restart));
            }
            if self.topology.cores() != topology.cores()
                || (!loaded.is_attached() && online_cpus().as_ref() != Some(topology.cpus()))
            {
                return Ok(Outage::brief("the online CPUs have changed".into(), Duration::ZERO));
            }
            let Some(enforcement) = &self.enforcement else {
                if loaded.is_attached() {
                    // Returning detaches it. The next load then waits here, ready to attach.
                    return Ok(Outage::before_next_load());
                }
                self.takeover.take_if(|_| self.only_observes);
                self.report_idleness();
                continue;
            };
            // A runtime can report a start before it has made the cgroup.
            let may_find_more =
                !self.waiters.is_empty() && scanner.lacks_any(&enforcement.containers);
            if scanner.walk_if_due(&enforcement.containers) || changed || may_find_more {
                let scan = scanner.find_containers(&enforcement.containers);
                let applied = loaded.apply(entities::build(enforcement, scan));
                let result = applied.and_then(|()| self.attach(&mut loaded));
                if let Some(outage) = self.outage_after(result, &loaded) {
                    return Ok(outage);
                }
                self.maps.send_replace(Some(loaded.shared_maps().into()));
            }
        }
    }

    fn attach(&mut self, loaded: &mut Loaded) -> anyhow::Result<()> {
        if loaded.is_attached() {
            return Ok(());
        }
        if let Some(takeover) = self.takeover.take() {
            takeover.make_room();
        }
        loaded.attach()?;
        // The kernel reports a failed start only through the exit record.
        if loaded.ejection().is_none() {
            self.fallback.undo();
            self.health.loads += 1;
            // A container that starts once the status says `running` must wait for the maps.
            self.maps.send_replace(Some(loaded.shared_maps().into()));
            self.report(SchedulerState::Running, "");
            info!("the scheduler is running");
        }
        Ok(())
    }

    /// Judges the result of updating the maps and attaching. An ejection explains any error best.
    fn outage_after(&mut self, result: anyhow::Result<()>, loaded: &Loaded) -> Option<Outage> {
        if let Some(ejection) = loaded.ejection() {
            return Some(self.after_ejection(ejection.reason, ejection.asks_for_restart));
        }
        let error = result.err()?;
        Some(if error.is::<TooManyEntities>() {
            Outage::lasting(error.to_string(), AFTER_TOO_MANY_ENTITIES)
        } else if !loaded.is_attached() {
            let reason = format!("the scheduler cannot be attached: {error:#}");
            Outage::lasting(reason, AFTER_OTHER_SCHEDULER)
        } else {
            self.after_ejection(format!("{error:#}"), false)
        })
    }

    fn after_ejection(&mut self, reason: String, asks_for_restart: bool) -> Outage {
        self.health.ejections += 1;
        self.health.last_ejection.clone_from(&reason);
        self.node.send(Event::Scheduler(self.health.clone()));
        let reason = format!("it was ejected ({reason})");
        match asks_for_restart {
            true => Outage::brief(reason, TICK),
            false => self.failures.ejected(reason, Instant::now()),
        }
    }
}

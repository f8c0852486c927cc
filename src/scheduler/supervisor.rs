//! Keeping something in force: load the scheduler, watch it, fall back when it goes, load it again.

use std::{
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use super::{
    Health, Order, Policy, Probe, State,
    bpf::{Loaded, TooManyGroups},
    fallback::Fallback,
    kernel,
    survey::Survey,
    tree_watch::TreeWatch,
};
use crate::{
    model::{text::printable, topology::Topology},
    policy::groups,
    sys::{cgroup, hwloc::online_cpus},
};

const TICK: Duration = Duration::from_millis(250);
/// How soon the fallback notices that the kubelet has written a weight again.
const FALLBACK_PERIOD: Duration = Duration::from_secs(2);
/// This many ejections within the window end the reloading.
const MAX_EJECTIONS: usize = 5;
const EJECTION_WINDOW: Duration = Duration::from_secs(600);
/// Another scheduler that is only restarting must find the kernel free.
const COURTESY: Duration = Duration::from_secs(30);
/// For a predecessor to detach, or the topology to catch up with hotplug.
const SETTLING: Duration = Duration::from_secs(10);

/// The plugin is stopping.
struct Stopped;

/// Why the scheduler is not running, and when to try again.
struct Setback {
    state: State,
    reason: String,
    retry_after: Option<Duration>,
}

impl Setback {
    fn lasting(reason: String, retry_after: Option<Duration>) -> Self {
        Self { state: State::Fallback, reason, retry_after }
    }

    fn passing(reason: String, retry_after: Duration) -> Self {
        Self { state: State::Recovering, reason, retry_after: Some(retry_after) }
    }
}

pub struct Supervisor {
    topology: Arc<Topology>,
    orders: Receiver<Order>,
    /// The latest, while it asks for enforcement.
    policy: Option<Policy>,
    is_observing: bool,
    /// Dropped, which answers them, once the policy is in force.
    waiters: Vec<oneshot::Sender<()>>,
    fallback: Fallback,
    recent_ejections: Vec<Instant>,
    unsettled_since: Option<Instant>,
    health: watch::Sender<Health>,
    probe: watch::Sender<Option<Arc<Probe>>>,
}

impl Supervisor {
    pub fn new(
        topology: Arc<Topology>,
        orders: Receiver<Order>,
        run_dir: Option<PathBuf>,
        health: watch::Sender<Health>,
        probe: watch::Sender<Option<Arc<Probe>>>,
    ) -> Self {
        let fallback = Fallback::new(Path::new(cgroup::ROOT), run_dir);
        Self {
            topology,
            orders,
            policy: None,
            is_observing: false,
            waiters: Vec::new(),
            fallback,
            recent_ejections: Vec::new(),
            unsettled_since: None,
            health,
            probe,
        }
    }

    pub fn run(mut self) {
        // A predecessor may have been killed in the fallback.
        self.fallback.undo();
        let mut last_logged = String::new();
        while let Ok(setback) = self.attempt() {
            self.probe.send_replace(None);
            if setback.reason != last_logged && setback.state != State::Starting {
                warn!(
                    "going on with cpusets and cgroup weights, without the scheduler: {}",
                    printable(&setback.reason)
                );
            }
            self.report(setback.state, &setback.reason);
            if self.fall_back(setback.retry_after).is_err() {
                break;
            }
            last_logged =
                if setback.state == State::Fallback { setback.reason } else { String::new() };
        }
        self.fallback.undo();
    }

    fn attempt(&mut self) -> Result<Setback, Stopped> {
        if let Some(setback) = self.obstacle() {
            return Ok(setback);
        }
        // Unwinding detaches the scheduler, so a bug here is one more ejection.
        catch_unwind(AssertUnwindSafe(|| self.schedule()))
            .unwrap_or_else(|_| Ok(self.after_ejection("an internal error".into(), false)))
    }

    fn report(&self, state: State, reason: &str) {
        self.health.send_if_modified(|health| {
            let changed = (health.state, health.reason.as_str()) != (state, reason);
            (health.state, health.reason) = (state, reason.to_owned());
            changed
        });
    }

    /// Waits a tick at most, and says whether a new policy came.
    fn receive(&mut self) -> Result<bool, Stopped> {
        self.waiters.clear();
        let first = match self.orders.recv_timeout(TICK) {
            Ok(order) => order,
            Err(RecvTimeoutError::Timeout) => return Ok(false),
            Err(RecvTimeoutError::Disconnected) => return Err(Stopped),
        };
        for (policy, waiter) in [first].into_iter().chain(self.orders.try_iter()) {
            self.topology = policy.topology.clone();
            self.is_observing = policy.observing;
            self.policy = policy.enforce.then_some(policy);
            self.waiters.push(waiter);
        }
        Ok(true)
    }

    fn obstacle(&mut self) -> Option<Setback> {
        if let Err(reason) = kernel::check_support() {
            return Some(Setback::lasting(reason, None));
        }
        let reason = match (kernel::holder(), online_cpus()) {
            (Some(name), _) if !["", "temper"].contains(&name.as_str()) => {
                return Some(Setback::lasting(
                    format!("another sched_ext scheduler, {name}, is loaded"),
                    Some(COURTESY),
                ));
            }
            (Some(_), _) => "another temper's scheduler is loaded".to_owned(),
            (None, Some(online)) if online != *self.topology.cpus() => {
                format!("the topology has CPUs {}, but {online} are online", self.topology.cpus())
            }
            _ => {
                self.unsettled_since = None;
                return None;
            }
        };
        let lasting = self.unsettled_since.get_or_insert_with(Instant::now).elapsed() > SETTLING;
        let state = if lasting { State::Fallback } else { self.health.borrow().state };
        Some(Setback { state, reason, retry_after: Some(TICK) })
    }

    fn fall_back(&mut self, retry_after: Option<Duration>) -> Result<(), Stopped> {
        let mut since = Instant::now();
        let mut enforced: Option<Instant> = None;
        while retry_after.is_none_or(|delay| since.elapsed() < delay) {
            if enforced.is_none_or(|at| at.elapsed() > FALLBACK_PERIOD) {
                match &self.policy {
                    Some(policy) => self.fallback.enforce(policy),
                    None => self.fallback.undo(),
                }
                enforced = Some(Instant::now());
            }
            if self.receive()? {
                enforced = None;
            }
            if retry_after == Some(COURTESY) && kernel::holder().is_some() {
                since = Instant::now();
            }
        }
        Ok(())
    }

    /// Runs the scheduler for as long as it lasts.
    fn schedule(&mut self) -> Result<Setback, Stopped> {
        let (sequence, topology) = (kernel::hotplug_sequence(), self.topology.clone());
        let mut storage = MaybeUninit::uninit();
        let mut loaded = match Loaded::load(&mut storage, &topology, sequence) {
            Ok(loaded) => loaded,
            Err(error) => {
                return Ok(Setback::lasting(
                    format!("the scheduler cannot be loaded: {error:#}"),
                    None,
                ));
            }
        };
        let root = Path::new(cgroup::ROOT);
        let mut survey = Survey::default();
        let mut watch = TreeWatch::new();
        loop {
            let changed = self.receive()?;
            if let Some(ejection) = loaded.ejection() {
                return Ok(self.after_ejection(ejection.reason, ejection.asks_for_restart));
            }
            if self.topology.cores() != topology.cores()
                || (!loaded.is_attached() && online_cpus().as_ref() != Some(topology.cpus()))
            {
                return Ok(Setback::passing("the online CPUs have changed".into(), Duration::ZERO));
            }
            let Some(policy) = &self.policy else {
                if loaded.is_attached() {
                    return Ok(Setback {
                        state: State::Starting,
                        reason: String::new(),
                        retry_after: Some(Duration::ZERO),
                    });
                }
                let (state, reason) = match self.is_observing {
                    true => (State::Off, "the mode is observe"),
                    false => (State::Starting, "waiting for the runtime"),
                };
                self.report(state, reason);
                continue;
            };

            let walk = watch.calls_for_walk();
            if walk {
                survey.walk(root, &policy.containers, &watch);
            }
            if walk || changed {
                survey.find_containers(root, &policy.containers);
                let result = loaded
                    .apply(groups::build(policy, &survey))
                    .and_then(|()| self.attach(&mut loaded));
                match (result, loaded.ejection()) {
                    (_, Some(ejection)) => {
                        return Ok(self.after_ejection(ejection.reason, ejection.asks_for_restart));
                    }
                    (Ok(()), None) => drop(self.probe.send_replace(Some(loaded.probe().into()))),
                    (Err(error), None) if error.is::<TooManyGroups>() => {
                        return Ok(Setback::lasting(error.to_string(), Some(2 * COURTESY)));
                    }
                    (Err(error), None) if !loaded.is_attached() => {
                        return Ok(Setback::lasting(
                            format!("the scheduler cannot be attached: {error:#}"),
                            Some(COURTESY),
                        ));
                    }
                    (Err(error), None) => {
                        return Ok(self.after_ejection(format!("{error:#}"), false));
                    }
                }
            }
        }
    }

    fn attach(&mut self, loaded: &mut Loaded) -> anyhow::Result<()> {
        if loaded.is_attached() {
            return Ok(());
        }
        loaded.attach()?;
        // The kernel reports a failed start only through the exit record.
        if loaded.ejection().is_none() {
            self.fallback.undo();
            self.health.send_modify(|health| health.loads += 1);
            self.report(State::Running, "");
            info!("the scheduler is running");
        }
        Ok(())
    }

    fn after_ejection(&mut self, reason: String, asks_for_restart: bool) -> Setback {
        self.health.send_modify(|health| {
            health.ejections += 1;
            health.last_ejection.clone_from(&reason);
        });
        let reason = format!("it was ejected ({reason})");
        if asks_for_restart {
            return Setback::passing(reason, TICK);
        }
        self.recent_ejections.retain(|at| at.elapsed() < EJECTION_WINDOW);
        self.recent_ejections.push(Instant::now());
        match self.recent_ejections.len() {
            MAX_EJECTIONS.. => Setback::lasting(
                format!(
                    "{reason}, {MAX_EJECTIONS} times in 10 minutes; restart temper to try again"
                ),
                None,
            ),
            count => Setback::passing(reason, TICK * (1 << count)),
        }
    }
}

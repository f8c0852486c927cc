//! The task that owns the roster. It feeds it events, config and topology, and passes the results on.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::bail;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    time::{MissedTickBehavior, interval},
};
use tracing::{error, info, warn};

use super::{
    roster::Roster,
    run_dir::RunDir,
    state_file::Saved,
    watcher::{self, Change},
};
use crate::{
    cgroup,
    config::Config,
    input::Fault,
    nri::{self, Endpoint, Event, NodeLink, Reply},
    observe::{self, Status},
    scheduler::{Applied, Demand, Scheduler},
    stored::Stored,
    text::printable,
    topology::Source,
};

/// How long updates wait for a reply to ride on, before a reconnection fetches one.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Options {
    pub config: Option<PathBuf>,
    pub endpoint: Endpoint,
    pub topology: Source,
    pub scheduler: Demand,
    pub run_dir: PathBuf,
}

struct Daemon {
    roster: Roster,
    scheduler: Scheduler,
    run_dir: Option<RunDir>,
    runtime: String,
    /// Why the runtime is not synchronized, unless it is.
    not_ready: Option<String>,
    config_error: Option<String>,
    resync: watch::Sender<()>,
    was_waiting: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let topology = Arc::new(options.topology.load()?);
    let config_path = Config::locate(options.config);
    let mut changes = watcher::watch(config_path.clone(), options.topology, topology.clone())?;
    let config = Config::load(config_path.as_deref(), &topology)?;
    let run_dir = RunDir::open(&options.run_dir)?;
    let folder = run_dir.as_ref().map(|run_dir| run_dir.path.clone());
    let scheduler = Scheduler::start(options.scheduler, topology.clone(), folder.clone())?;
    let mut scheduler_changes = scheduler.subscribe();
    let saved = folder.as_deref().map(Saved::load).unwrap_or_default();
    let mut queries = observe::serve(folder.as_deref());

    let (events, mut received) = mpsc::channel(1);
    let (resync, resync_receiver) = watch::channel(());
    let mut runtime =
        tokio::spawn(nri::serve(options.endpoint, NodeLink { events, resync: resync_receiver }));
    let mut daemon = Daemon {
        roster: Roster::new(topology, config, scheduler.health().is_expected(), saved),
        scheduler,
        run_dir,
        runtime: String::new(),
        not_ready: Some("connecting to the runtime".into()),
        config_error: None,
        resync,
        was_waiting: false,
    };
    let mut ticks = interval(PATIENCE);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let result = loop {
        tokio::select! {
            Some((event, reply)) = received.recv() => {
                if let Err(error) = daemon.answer(event, reply).await {
                    break Err(error);
                }
            }
            Some(change) = changes.recv() => daemon.apply(change),
            Some(query) = queries.recv() => drop(query.send(daemon.status())),
            Ok(()) = scheduler_changes.changed() => {
                if let Err(error) = daemon.follow_scheduler(options.scheduler) {
                    break Err(error);
                }
            }
            _ = ticks.tick() => daemon.resync_if_waiting(),
            ended = &mut runtime => break ended.map_err(Into::into).flatten(),
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
        }
    };
    runtime.abort();
    daemon.scheduler.stop();
    if let Some(run_dir) = daemon.run_dir {
        observe::remove_socket(&run_dir.path);
        run_dir.close();
    }
    result
}

impl Daemon {
    async fn answer(
        &mut self,
        mut event: Event,
        reply: oneshot::Sender<Reply>,
    ) -> anyhow::Result<()> {
        match &mut event {
            Event::Connected { runtime, config } => return self.connected(runtime, config),
            Event::Disconnected { reason } => {
                self.not_ready = Some(std::mem::take(reason));
                return Ok(());
            }
            Event::Synchronize(listed) if self.not_ready.is_some() => {
                self.not_ready = None;
                info!(
                    "synchronized with {}: {} containers",
                    printable(&self.runtime),
                    listed.len()
                );
            }
            Event::Started(sighting) => {
                let folder =
                    sighting.cgroup.as_ref().map(|path| Path::new(cgroup::ROOT).join(path));
                if let Some(actual) = folder.and_then(|folder| cgroup::cpuset(&folder)) {
                    sighting.cpus = actual;
                }
            }
            _ => {}
        }
        let about_to_run = matches!(event, Event::Starting(_));
        let now = Instant::now();
        let answer = self.guarded(|roster| roster.handle(event, now));
        let registered = self.publish();
        if about_to_run {
            registered.wait().await;
        }
        if reply.send(answer).is_err() {
            self.roster.handle(Event::Missed, now);
        }
        Ok(())
    }

    /// A bug in placement must neither fail a container nor end the plugin.
    fn guarded<T: Default>(&mut self, change: impl FnOnce(&mut Roster) -> T) -> T {
        catch_unwind(AssertUnwindSafe(|| change(&mut self.roster))).unwrap_or_else(|_| {
            error!("an internal error; containers go ahead unchanged");
            self.roster.handle(Event::Missed, Instant::now());
            T::default()
        })
    }

    /// A runtime that launches the plugin hands it the text of its config.
    fn connected(&mut self, runtime: &str, config: &str) -> anyhow::Result<()> {
        runtime.clone_into(&mut self.runtime);
        if !config.trim().is_empty() {
            let parsed = crate::input::read(config.as_bytes())
                .and_then(|text| Config::parse(&text, self.roster.topology()));
            self.roster.set_config(parsed.map_err(|fault: Fault| {
                fault.within("the plugin's file in the runtime's conf.d")
            })?);
        }
        Ok(())
    }

    fn publish(&self) -> Applied {
        if let Some(run_dir) = self.run_dir.as_ref().filter(|_| self.roster.has_synchronized()) {
            run_dir.save(self.roster.saved());
        }
        self.scheduler.apply(|| self.roster.policy())
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Config(Ok(config)) => {
                info!("read the changed config");
                self.config_error = None;
                self.guarded(|roster| roster.set_config(config));
            }
            Change::Config(Err(error)) => {
                warn!("keeping the last good config: {}", printable(&error.to_string()));
                self.config_error = Some(error.to_string());
            }
            Change::Topology(topology) => {
                info!("the online CPUs are {}", topology.cpus());
                self.guarded(|roster| roster.set_topology(topology));
            }
        }
        self.publish();
    }

    fn follow_scheduler(&mut self, demand: Demand) -> anyhow::Result<()> {
        let health = self.scheduler.health();
        if demand == Demand::Required && health.never_loaded_and_cannot() {
            bail!("--scheduler is required, but {}", health.reason);
        }
        self.guarded(|roster| roster.set_scheduler_runs(health.is_expected()));
        self.publish();
        Ok(())
    }

    fn resync_if_waiting(&mut self) {
        let waiting = self.not_ready.is_none() && self.roster.needs_sync(Instant::now());
        if waiting && self.was_waiting {
            self.resync.send_replace(());
        }
        self.was_waiting = waiting && !self.was_waiting;
    }

    fn status(&self) -> Status {
        let mut plan = self.roster.report();
        let counters = self.scheduler.counters();
        for container in &mut plan.containers {
            container.counters = container.id.as_ref().and_then(|id| counters.get(id)).copied();
        }
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            ready: self.not_ready.is_none(),
            runtime: self.runtime.clone(),
            problems: self.not_ready.iter().chain(&self.config_error).cloned().collect(),
            mode: self.roster.config().mode,
            scheduler: self.scheduler.health(),
            topology: (**self.roster.topology()).clone(),
            plan,
        }
    }
}

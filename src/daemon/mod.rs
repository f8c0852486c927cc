//! The task that owns the roster. It feeds it events, config and topology, and passes the results on.

mod admin;
pub mod arranger;
pub mod courier;
mod leaving;
pub mod log;
mod run_dir;
mod settings;
mod watcher;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
    time::Instant,
};

use anyhow::bail;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    task::{JoinSet, yield_now},
    time::{MissedTickBehavior, interval},
};
use tracing::{error, info, warn};

use self::{
    arranger::Arranger,
    courier::{Backlog, Courier, Errand, Write},
    run_dir::RunDir,
    watcher::{Change, Switches},
};
use crate::{
    api::Server,
    config::{Config, Mode, profile::Catalog},
    kube::{self, Cluster},
    model::text::printable,
    nri::{self, Endpoint, Event, NodeLink, Reply, RuntimeContainer},
    scheduler::{Applied, Scheduler, SchedulerMode, State},
    state::{
        Roster,
        audit::{self, Readings},
        state_file::Saved,
    },
    sys::{cgroup, host, hwloc::Source, stored::Stored},
};

pub struct Options {
    pub config: Option<PathBuf>,
    pub profiles: PathBuf,
    pub endpoint: Endpoint,
    pub topology: Source,
    pub scheduler: SchedulerMode,
    pub run_dir: PathBuf,
    pub cluster: Option<kube::Options>,
    /// Undo what an earlier process left, and end.
    pub lets_go: bool,
}

impl Options {
    pub fn only_to_let_go() -> Self {
        Self {
            config: Some("/dev/null".into()),
            profiles: PathBuf::new(),
            endpoint: Endpoint::Socket(host::NRI_SOCKET.into()),
            topology: Source::ThisMachine,
            scheduler: SchedulerMode::Auto,
            run_dir: host::RUN_DIR.into(),
            cluster: None,
            lets_go: true,
        }
    }
}

struct Daemon {
    roster: Roster,
    scheduler: Scheduler,
    arranger: Arranger,
    server: Server,
    cluster: Option<Cluster>,
    /// Since when it has been giving the node back.
    leaving: Option<Instant>,
    run_dir: Option<RunDir>,
    runtime: String,
    /// Why the runtime is not synchronized, unless it is.
    not_ready: Option<String>,
    /// By what they are about.
    problems: BTreeMap<&'static str, String>,
    resync: watch::Sender<()>,
    courier: Courier,
    may_write_cgroups: bool,
    writing: JoinSet<Vec<Write>>,
    answered: Instant,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let topology = Arc::new(options.topology.load()?);
    let config_path = Config::locate(options.config);
    let mut changes = watcher::watch(
        config_path.clone(),
        options.profiles.clone(),
        options.run_dir.clone(),
        options.topology,
        topology.clone(),
    )?;
    let config = Config {
        profiles: if options.lets_go {
            Catalog::default()
        } else {
            Catalog::load(&options.profiles)?
        }
        .into(),
        ..Config::load(config_path.as_deref(), &topology)?
    };
    let run_dir = RunDir::open(&options.run_dir)?;
    let folder = run_dir.as_ref().map(|run_dir| run_dir.path.clone());
    let scheduler = Scheduler::start(options.scheduler, topology.clone(), folder.clone())?;
    let mut scheduler_changes = scheduler.subscribe();
    let saved = folder.as_deref().map(Saved::load).unwrap_or_default();
    let (server, mut queries) = Server::start(folder.as_deref())?;
    let cluster = match options.cluster {
        Some(cluster) => Some(Cluster::join(cluster, server.api.clone()).await?),
        None => None,
    };
    let mut view = cluster
        .as_ref()
        .map_or_else(|| watch::channel(Default::default()).1, |cluster| cluster.view.clone());

    let (events, mut received) = mpsc::channel(1);
    let (resync, resync_receiver) = watch::channel(());
    let mut runtime =
        tokio::spawn(nri::serve(options.endpoint, NodeLink { events, resync: resync_receiver }));
    let mut daemon = Daemon {
        roster: Roster::new(topology, config, scheduler.health().is_expected(), saved),
        arranger: Arranger::start(scheduler.probe().clone())?,
        server,
        cluster,
        leaving: options.lets_go.then(Instant::now),
        scheduler,
        run_dir,
        runtime: String::new(),
        not_ready: Some("connecting to the runtime".into()),
        problems: BTreeMap::new(),
        resync,
        courier: Courier::default(),
        may_write_cgroups: options.scheduler != SchedulerMode::Off,
        writing: JoinSet::new(),
        answered: Instant::now(),
    };
    daemon.follow_cluster();
    daemon.apply(Change::Switches(Switches::read(&options.run_dir)));
    let mut ticks = interval(courier::PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut audit_ticks, mut audits) = (interval(audit::PERIOD), JoinSet::new());
    audit_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);

    let result = loop {
        tokio::select! {
            Some((event, reply)) = received.recv() => {
                if let Err(error) = daemon.answer(event, reply).await {
                    break Err(error);
                }
            }
            Some(change) = changes.recv() => daemon.apply(change),
            Some(query) = queries.recv() => daemon.serve(query).await,
            Ok(()) = scheduler_changes.changed() => {
                if let Err(error) = daemon.follow_scheduler(options.scheduler) {
                    break Err(error);
                }
            }
            Ok(()) = view.changed() => {
                daemon.follow_cluster();
                daemon.publish();
            }
            _ = ticks.tick() => {
                if options.lets_go && let Some(result) = daemon.has_left() {
                    break result;
                }
                daemon.tick();
            }
            _ = audit_ticks.tick(), if audits.is_empty() && daemon.not_ready.is_none() => {
                let containers = daemon.roster.to_audit();
                audits.spawn_blocking(|| audit::read(containers));
            }
            Some(readings) = audits.join_next() => daemon.audit(readings.unwrap_or_default()),
            Some(written) = daemon.writing.join_next() => {
                let written = written.unwrap_or_default();
                daemon.courier.note_success(&written);
                daemon.roster.note_written(written);
            }
            ended = &mut runtime => break ended.map_err(Into::into).flatten(),
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
        }
    };
    runtime.abort();
    daemon.scheduler.stop();
    drop(daemon.server);
    if let Some(run_dir) = daemon.run_dir {
        run_dir.close();
    }
    result
}

fn read_actual_cpuset(sighting: &mut RuntimeContainer) {
    sighting.actual =
        sighting.cgroup.as_ref().and_then(|path| cgroup::cpuset(&cgroup::folder(path)));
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
            Event::Synchronize(listed) => {
                listed.iter_mut().for_each(read_actual_cpuset);
                if self.not_ready.take().is_some() {
                    let runtime = printable(&self.runtime);
                    info!("synchronized with {runtime}: {} containers", listed.len());
                }
            }
            Event::Create(sighting) => {
                if let Some(cluster) = &self.cluster {
                    cluster.look_up(&sighting.container.pod).await;
                    self.follow_cluster();
                }
            }
            Event::Started(sighting) => read_actual_cpuset(sighting),
            _ => {}
        }
        let about_to_run = matches!(event, Event::Starting(_));
        let now = Instant::now();
        self.answered = now;
        let answer = self.guarded(|roster| roster.handle(event, now));
        if about_to_run {
            self.publish().wait().await;
        }
        if reply.send(answer).is_err() {
            self.roster.handle(Event::Missed, now);
        }
        if !about_to_run {
            // The reply leaves first: what follows grows with the number of containers.
            yield_now().await;
            self.publish();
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

    /// Logs a problem when it is new, and shows it in the status while it lasts.
    fn note(&mut self, topic: &'static str, problem: Option<String>) {
        let Some(problem) = problem else {
            self.problems.remove(topic);
            return;
        };
        if self.problems.get(topic) != Some(&problem) {
            warn!("{}", printable(&problem));
            self.problems.insert(topic, problem);
        }
    }

    fn publish(&mut self) -> Applied {
        self.cluster.iter().for_each(Cluster::tell);
        self.arranger.order(self.roster.arrangements());
        if let Some(run_dir) = self.run_dir.as_ref().filter(|_| self.roster.has_synchronized()) {
            run_dir.save(self.roster.saved());
        }
        self.scheduler.apply(|| self.roster.policy())
    }

    fn audit(&mut self, readings: Readings) {
        if self.guarded(|roster| roster.audit(readings)) {
            self.publish();
        }
        let problem = self.roster.contested().map(|container| {
            format!("the cpuset of {container} does not stay as it is set, so it is left alone for now; if another program manages cpusets, set mode: tiers")
        });
        self.note("audit", problem);
    }

    fn is_settled(&self) -> bool {
        let lingers = self.roster.regime().mode == Mode::Observe
            && self.scheduler.health().state == State::Running;
        self.not_ready.is_none() && self.backlog().is_empty() && !lingers
    }

    /// A plugin that is leaving will get no next reply in which to mend the runtime's specs.
    fn backlog(&self) -> Backlog {
        let now = Instant::now();
        let mut backlog =
            if self.may_write_cgroups { self.roster.backlog(now) } else { Backlog::default() };
        if !self.may_write_cgroups || self.leaving.is_some() {
            backlog.needs_sync = self.roster.needs_sync(now);
        }
        backlog
    }

    fn follow_scheduler(&mut self, demand: SchedulerMode) -> anyhow::Result<()> {
        let health = self.scheduler.health();
        if demand == SchedulerMode::Required && health.never_loaded_and_cannot() {
            bail!("--scheduler is required, but {}", health.reason);
        }
        self.guarded(|roster| roster.set_scheduler_runs(health.is_expected()));
        self.publish();
        Ok(())
    }

    fn tick(&mut self) {
        let address = self.roster.config().metrics_address;
        let failure = self.server.listen_on(address).err().zip(address);
        self.note(
            "metrics",
            failure.map(|(error, address)| format!("cannot serve metrics on {address}: {error}")),
        );
        if self.guarded(|roster| roster.end_lapsed_trials(Instant::now())) {
            self.publish();
        }
        if self.not_ready.is_some() || !self.writing.is_empty() {
            return;
        }
        match self.courier.next(self.backlog(), self.answered, Instant::now()) {
            Errand::Wait => {}
            Errand::Write(writes) => drop(self.writing.spawn_blocking(|| courier::write(writes))),
            Errand::Reconnect => {
                info!("reconnecting, for a fresh list of containers");
                self.resync.send_replace(());
            }
        }
    }
}

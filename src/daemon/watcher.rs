//! Noticing a changed config, profile, CPU or driver, on a thread of its own.
//!
//! It polls: a ConfigMap changes by swapping links, and sysfs does not report hotplug to inotify.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use tokio::sync::mpsc;
use tracing::warn;

use crate::{
    config::{
        Config,
        input::{self, BadInput},
        profile::{Catalog, files_in},
    },
    model::topology::Topology,
    sys::{
        devices::drivers_fingerprint,
        host,
        hwloc::{Source, online_cpus},
    },
};

const PERIOD: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_millis(300);
const PERIODS_BETWEEN_DRIVER_CHECKS: usize = 10;

pub enum Change {
    Config(Result<Config, BadInput>),
    Profiles(Result<Catalog, BadInput>),
    Topology(Arc<Topology>),
    Switches(Switches),
}

/// What the node's own files ask for.
#[derive(Clone, Copy, PartialEq)]
pub struct Switches {
    pub safe_mode: bool,
    pub kubelet_is_static: bool,
}

impl Switches {
    pub fn read(run_dir: &Path) -> Self {
        Self {
            safe_mode: host::safe_mode_marker(run_dir).exists(),
            kubelet_is_static: host::kubelet_cpu_policy(Path::new("/"))
                .is_some_and(|name| name == "static"),
        }
    }
}

struct Watched<T> {
    read: Box<dyn Fn() -> T + Send>,
    in_force: T,
}

impl<T: PartialEq> Watched<T> {
    fn new(read: impl Fn() -> T + Send + 'static) -> Self {
        Self { in_force: read(), read: Box::new(read) }
    }

    /// Takes two equal readings: a file that is being saved is briefly empty, which is valid.
    fn has_changed(&mut self) -> bool {
        let first = (self.read)();
        if first == self.in_force {
            return false;
        }
        thread::sleep(SETTLING);
        let settled = (self.read)() == first;
        if settled {
            self.in_force = first;
        }
        settled
    }
}

/// Call before first reading the files, so that no change falls in between.
pub fn watch(
    config: Option<PathBuf>,
    profiles: PathBuf,
    run_dir: PathBuf,
    source: Source,
    mut topology: Arc<Topology>,
) -> io::Result<mpsc::Receiver<Change>> {
    let (sender, changes) = mpsc::channel(4);
    let config = config.filter(|path| path.is_file());
    let (path, folder) = (config.clone(), profiles.clone());
    let mut config_text = Watched::new(move || input::read_file(path.as_deref()?).ok());
    let mut profile_texts = Watched::new(move || {
        let files = files_in(&folder).unwrap_or_default().into_iter();
        files.map(|file| (input::read_file(&file).ok(), file)).collect::<Vec<_>>()
    });
    let mut drivers = Watched::new(drivers_fingerprint);
    let mut switches = Watched::new(move || Switches::read(&run_dir));
    let mut online = online_cpus();

    thread::Builder::new().name("watcher".into()).spawn(move || {
        let send = |change| drop(sender.blocking_send(change));
        for turn in (0..PERIODS_BETWEEN_DRIVER_CHECKS).cycle().take_while(|_| !sender.is_closed()) {
            thread::sleep(PERIOD);
            if switches.has_changed() {
                send(Change::Switches(switches.in_force));
            }
            // First, since a new rule may name a new profile.
            if profile_texts.has_changed() {
                send(Change::Profiles(Catalog::load(&profiles)));
            }
            if config_text.has_changed() {
                send(Change::Config(Config::load(config.as_deref(), &topology)));
            }

            let now = online_cpus();
            if source == Source::ThisMachine
                && (now != online || (turn == 0 && drivers.has_changed()))
            {
                match source.load() {
                    Ok(loaded) => {
                        topology = Arc::new(loaded);
                        // A CPU that changed during the scan makes for another.
                        online = now.filter(|now| Some(now) == online_cpus().as_ref());
                        send(Change::Topology(topology.clone()));
                    }
                    Err(error) => warn!("the machine has changed, but {error:#}"),
                }
            }
        }
    })?;
    Ok(changes)
}

//! Noticing a changed config file or a CPU going on or off line, on a thread of its own.
//!
//! It polls: a ConfigMap changes by swapping links, and sysfs does not report hotplug to inotify.

use std::{io, path::PathBuf, sync::Arc, thread, time::Duration};

use tokio::sync::mpsc;
use tracing::warn;

use crate::{
    config::Config,
    input::{self, BadInput},
    topology::{Source, Topology, online_cpus},
};

const PERIOD: Duration = Duration::from_millis(500);

pub enum Change {
    Config(Result<Config, BadInput>),
    Topology(Arc<Topology>),
}

/// Call before first reading the config, so that no change falls in between.
pub fn watch(
    config: Option<PathBuf>,
    source: Source,
    mut topology: Arc<Topology>,
) -> io::Result<mpsc::Receiver<Change>> {
    let (sender, changes) = mpsc::channel(4);
    let config = config.filter(|path| path.is_file());
    let path = config.clone();
    let read = move || input::read_file(path.as_deref()?).ok();
    let mut in_force = read();
    let mut last_seen = in_force.clone();
    let mut online = online_cpus();

    thread::Builder::new().name("watcher".into()).spawn(move || {
        while !sender.is_closed() {
            thread::sleep(PERIOD);
            // Two equal readings, because a file that is being saved is briefly empty, and an
            // empty config is a valid one.
            let text = read();
            if text == last_seen && text != in_force {
                in_force.clone_from(&text);
                let _ = sender
                    .blocking_send(Change::Config(Config::load(config.as_deref(), &topology)));
            }
            last_seen = text;

            let now = online_cpus();
            if source == Source::ThisMachine && now != online {
                match source.load() {
                    Ok(loaded) => {
                        topology = Arc::new(loaded);
                        // A CPU that changed during the scan makes for another.
                        online = now.filter(|now| Some(now) == online_cpus().as_ref());
                        let _ = sender.blocking_send(Change::Topology(topology.clone()));
                    }
                    Err(error) => warn!("the online CPUs have changed, but {error:#}"),
                }
            }
        }
    })?;
    Ok(changes)
}
